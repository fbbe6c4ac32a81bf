// What an engine is given: a warp's share of a stage, and for each packing, a reader of A operands.
#pragma once

#include <cuda_bf16.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/ptx/warp.cuh"
#include "format/packings.h"
#include "plan/task.h"

namespace moesaic::gpu {

constexpr int kVectorBytes = 16;
constexpr int kOctetSums = 4;  // A lane's accumulators for eight tokens.
constexpr int kStepBytes = kTokenAtomBytes / kAtomSteps;

template <class Weights>
constexpr ptx::Operand kOperandOf = Weights::kPacking == Packing::kFp8ForFp8 ? ptx::Operand::kE4m3
                                    : Weights::kPacking == Packing::kFp16    ? ptx::Operand::kFp16
                                                                             : ptx::Operand::kBf16;

// Where 16-byte vector `vector_idx` of a row's 128 bytes lies. The swizzle is the one that wgmma and
// the copy engine use, and it spares ldmatrix and the loader their bank conflicts too.
constexpr int swizzled_offset(int row, int vector_idx) {
  return row * kTokenAtomBytes + (vector_idx ^ (row & (kOctetTokens - 1))) * kVectorBytes;
}

// The warp multiplies atoms first_atom, first_atom + k_split, ... below end_atom.
template <class Weights>
struct StageOperands {
  using Atom = typename Weights::Atom;

  const std::byte* tokens;
  const std::byte* token_scales;
  const AtomScales* atom_scales;  // These two are of the warp's strip.
  const Atom* weights;
  int num_strips;
  int first_atom, end_atom;
  StageShape shape;
  int lane;

  [[nodiscard]] __device__ const Atom& atom(int atom_idx) const {
    return weights[atom_idx * (is_row_major(Weights::kPacking) ? num_strips : 1)];
  }

  // sums += one atom's sums, times their FP32 scales.
  template <int kOctets>
  __device__ void add_scaled(float* sums, const float* atom_sums, int atom_idx) const {
    const AtomScales rows = atom_scales[atom_idx * num_strips];
    const auto* scales = reinterpret_cast<const float2*>(token_scales + atom_idx * shape.scale_atom_bytes());
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet, sums += kOctetSums, atom_sums += kOctetSums) {
      const float2 columns =
          kOperandOf<Weights> == ptx::Operand::kE4m3 ? scales[4 * octet + (lane & 3)] : float2{1, 1};
      sums[0] = fmaf(atom_sums[0] * columns.x, rows.even, sums[0]);
      sums[1] = fmaf(atom_sums[1] * columns.y, rows.even, sums[1]);
      sums[2] = fmaf(atom_sums[2] * columns.x, rows.odd, sums[2]);
      sums[3] = fmaf(atom_sums[3] * columns.y, rows.odd, sums[3]);
    }
  }
};

// One lane's share of an atom. fragment(step) is that step's A operand, exact but for kDecodeFactor.
// This is the reader of codes that decode to BF16.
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
    const Fragment codes = Weights::unpack_codes(words);
    const __nv_bfloat162 scales = as_bf16(Weights::unpack_scales(scales_, step));
    const __nv_bfloat162 even = __low2bfloat162(scales), odd = __high2bfloat162(scales);
    return {scaled(codes[0], even), scaled(codes[1], odd), scaled(codes[2], even), scaled(codes[3], odd)};
  }

 private:
  static __device__ __nv_bfloat162 as_bf16(uint32_t bits) {
    return __builtin_bit_cast(__nv_bfloat162_raw, bits);
  }
  static __device__ uint32_t scaled(uint32_t pair, const __nv_bfloat162& scale) {
    return __builtin_bit_cast(uint32_t, __nv_bfloat162_raw(__hmul2(as_bf16(pair), scale)));
  }

  std::array<LaneWords, Weights::kStepWords> codes_;
  typename Weights::LaneScales scales_;
};

template <>
class LaneWeights<Fp8ForFp8> {
 public:
  __device__ LaneWeights(const Fp8ForFp8::Atom& atom, int lane) : atom_(atom), lane_(lane) {}
  [[nodiscard]] __device__ Fragment fragment(int step) const {
    const LaneWords words = atom_.codes[step][lane_];
    return {words[0], words[1], words[2], words[3]};
  }

 private:
  const Fp8ForFp8::Atom& atom_;
  int lane_;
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
