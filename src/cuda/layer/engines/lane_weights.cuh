// For each packing, a reader of A operands for the engines that decode: mma and wgmma.
#pragma once

#include <cuda_bf16.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/layer/engines/operands.cuh"
#include "cuda/ptx/warp.cuh"
#include "format/packings.h"

namespace moesaic::gpu {

__device__ inline __nv_bfloat162 as_bf16(uint32_t bits) {
  return __builtin_bit_cast(__nv_bfloat162_raw, bits);
}

__device__ inline uint32_t as_word(const __nv_bfloat162& pair) {
  return __builtin_bit_cast(uint32_t, __nv_bfloat162_raw(pair));
}

// `scales` has the even row's in its low half, and the odd row's in its high half.
__device__ inline Fragment scaled(const Fragment& codes, const __nv_bfloat162& scales) {
  const auto times = [](uint32_t pair, const __nv_bfloat162& scale) {
    return as_word(__hmul2(as_bf16(pair), scale));
  };
  const __nv_bfloat162 even = __low2bfloat162(scales), odd = __high2bfloat162(scales);
  return {times(codes[0], even), times(codes[1], odd), times(codes[2], even), times(codes[3], odd)};
}

// Exact. `zeros` is like `scales`.
__device__ inline Fragment less_zeros(const Fragment& codes, uint32_t zeros, float odd_factor) {
  const auto plus = [](uint32_t pair, float factor, const __nv_bfloat162& term) {
    return as_word(__hfma2(as_bf16(pair), __float2bfloat162_rn(factor), term));
  };
  const __nv_bfloat162 negated = as_bf16(zeros | 0x80008000);
  const __nv_bfloat162 even = __low2bfloat162(negated), odd = __high2bfloat162(negated);
  return {plus(codes[0], 1, even), plus(codes[1], odd_factor, odd), plus(codes[2], 1, even),
          plus(codes[3], odd_factor, odd)};
}

template <class LaneReader>
__device__ std::array<Fragment, kAtomSteps> all_fragments(const LaneReader& weights) {
  return {weights.fragment(0), weights.fragment(1), weights.fragment(2), weights.fragment(3)};
}

// One lane's share of an atom. fragment(step) is that step's A operand, but for kDecodeFactor.
// This is the reader of codes that decode to BF16: floats exactly, and integers with one rounding.
template <class Weights>
class LaneWeights {
 public:
  __device__ LaneWeights(const typename Weights::Atom& atom, int lane) {
#pragma unroll
    for (int i = 0; i < Weights::kStepWords; ++i) codes_[i] = atom.codes[i][lane];
    if constexpr (!has_atom_scales(Weights::kPacking)) scales_ = atom.scales[lane >> 2];
  }

  [[nodiscard]] __device__ Fragment fragment(int step) const {
    typename Weights::StepWords words;
#pragma unroll
    for (int i = 0, word_idx = step * Weights::kStepWords; i < Weights::kStepWords; ++i, ++word_idx) {
      words[i] = codes_[word_idx / 4][word_idx % 4];
    }
    Fragment codes = Weights::unpack_codes(words);
    if constexpr (requires { Weights::unpack_zeros(scales_, step); })
      codes = less_zeros(codes, Weights::unpack_zeros(scales_, step), Weights::kOddCodeFactor);
    return scaled(codes, as_bf16(Weights::unpack_scales(scales_, step)));
  }

 private:
  std::array<LaneWords, Weights::kStepWords> codes_;
  typename Weights::LaneScales scales_;
};

// The same, from the layout of the block-scaled MMAs. All of a lane's weights in one half share a block.
template <class Weights>
  requires(is_block_scaled(Weights::kPacking))
class LaneWeights<Weights> {
 public:
  __device__ LaneWeights(const typename Weights::Atom& atom, int lane) {
#pragma unroll
    for (int i = 0; i < Weights::kRowWords; ++i) codes_[i] = atom.codes[i][lane];
    if constexpr (Weights::kFormat == Format::kNvfp4) {
      const uint2 rows = reinterpret_cast<const uint2*>(atom.scales.data())[lane >> 2];
      scale_bytes_ = __byte_perm(rows.x, rows.y, lane & 2 ? 0x7531 : 0x6420);
    } else {
      scale_bytes_ = reinterpret_cast<const uint32_t*>(atom.scales.data())[lane >> 2] +
                     Weights::kCodeShift * 0x01010101U;
    }
  }

  [[nodiscard]] __device__ Fragment fragment(int step) const {
    const int half = step / 2, j = step % 2 * 2;
    return scaled({Weights::pair(codes_, half, 0, j), Weights::pair(codes_, half, 1, j),
                   Weights::pair(codes_, half, 0, j + 1), Weights::pair(codes_, half, 1, j + 1)},
                  scales(half));
  }

 private:
  [[nodiscard]] __device__ __nv_bfloat162 scales(int half) const {
    if constexpr (Weights::kFormat == Format::kNvfp4) {
      // An E4M3 byte in this place is its value x 2^-120, subnormals included. Two products bring it to
      // 2^119.
      const uint32_t pair = (half == 0 ? scale_bytes_ << 4 : scale_bytes_ >> 4) & 0x07F007F0;
      return __hmul2(__hmul2(as_bf16(pair), __float2bfloat162_rn(0x1p120F)), __float2bfloat162_rn(0x1p119F));
    } else {
      return as_bf16((half == 0 ? scale_bytes_ << 7 : scale_bytes_ >> 1) & 0x7F807F80);
    }
  }

  typename Weights::LaneCodes codes_;
  uint32_t scale_bytes_;  // The even row's for each half, and then the odd row's.
};

// The four matrices of a fragment are the atom's two runs of eight lines, for each half of the step.
template <>
class LaneWeights<Fp8ForFp8> {
 public:
  __device__ LaneWeights(const Fp8ForFp8::Atom& atom, int lane)
      : address_(ptx::shared_address(atom.codes.data()) + swizzled_offset(lane & 15, lane >> 4)) {}
  [[nodiscard]] __device__ Fragment fragment(int step) const {
    return ptx::load_matrices(address_ ^ step * kStepBytes);
  }

 private:
  uint32_t address_;
};

template <Packing kPacking>
class LaneWeights<Mxfp4As<kPacking>> {
 public:
  __device__ LaneWeights(const E2m1AsE4m3::Atom& atom, int lane)
      : codes_{atom.codes[0][lane], atom.codes[1][lane]},
        scales_(reinterpret_cast<const uint2&>(atom.scales[lane >> 2])) {}

  // Unless the matrix is irregular.
  [[nodiscard]] __device__ Fragment fragment(int step) const {
    const auto row = [&](int parity, uint32_t scales) {
      return E2m1AsE4m3::as_e4m3(codes_[step / 2][step % 2 * 2 + parity],
                                 pick_bytes(scales, 0, 0x4440 + step));
    };
    const auto even = row(0, scales_.x), odd = row(1, scales_.y);
    return {even[0], odd[0], even[1], odd[1]};
  }

 private:
  std::array<LaneWords, 2> codes_;
  uint2 scales_;
};

template <>
class LaneWeights<Int4AsFp8> {
 public:
  __device__ LaneWeights(const Int4AsFp8::Atom& atom, int lane)
      : codes_{atom.codes[0][lane], atom.codes[1][lane]},
        zeros_{atom.groups[lane >> 2].zero(0, 0), atom.groups[lane >> 2].zero(1, 0)} {}

  // Unless the matrix is irregular.
  [[nodiscard]] __device__ Fragment fragment(int step) const {
    const auto row = [&](int parity) {
      return Int4AsFp8::as_e4m3(codes_[step / 2][step % 2 * 2 + parity], zeros_[parity]);
    };
    const auto even = row(0), odd = row(1);
    return {even[0], odd[0], even[1], odd[1]};
  }

 private:
  std::array<LaneWords, 2> codes_;
  std::array<uint32_t, 2> zeros_;
};

// The four matrices of a fragment are the even rows and the odd rows, for each half of the step.
template <Packing kPacking>
class LaneWeights<RowMajor<kPacking>> {
 public:
  __device__ LaneWeights(const typename RowMajor<kPacking>::Atom& atom, int lane)
      : rows_(reinterpret_cast<const std::byte*>(&atom)),
        offset_(swizzled_offset(2 * (lane & 7) + (lane >> 3 & 1), lane >> 4)) {}
  [[nodiscard]] __device__ Fragment fragment(int step) const {
    return ptx::load_matrices(rows_ + (offset_ ^ step * kStepBytes));
  }

 private:
  const std::byte* rows_;
  int offset_;
};

}  // namespace moesaic::gpu
