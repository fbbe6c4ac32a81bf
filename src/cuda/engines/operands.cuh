// What an engine is given: a warp's share of a stage, and weights that decode in registers.
#pragma once

#include <cuda_bf16.h>

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/warp.cuh"
#include "format/layout.h"
#include "plan/task.h"

namespace moesaic::gpu {

constexpr int kVectorBytes = 16;
constexpr int kOctetSums = 4;  // A lane's accumulators for eight tokens.

// Where 16-byte vector `vector_idx` of a token's 64 of K lies. The swizzle is the one that wgmma
// expects, and it spares ldmatrix and the loader their bank conflicts too.
constexpr int token_vector_offset(int row, int vector_idx) {
  return row * kTokenAtomBytes + (vector_idx ^ row % kOctetTokens) * kVectorBytes;
}

// The warp multiplies atoms first_atom, first_atom + k_split, ... below end_atom.
template <class Format>
struct StageOperands {
  const typename Format::Atom* weights;  // Of the warp's strip.
  const std::byte* tokens;
  int first_atom, end_atom;
  StageShape shape;
  int lane;
};

// One lane's share of an atom.
template <class Format>
class LaneWeights {
 public:
  __device__ LaneWeights(const typename Format::Atom& atom, int lane)
      : codes_(atom.codes[lane]), scales_(atom.scales[lane / 4]) {}

  // The A operand of a step, exact but for Format::kDecodeFactor.
  [[nodiscard]] __device__ Fragment decode(int step) const {
    const Fragment codes = Format::unpack_codes(codes_[step]);
    const __nv_bfloat162 scales = as_bf16(Format::unpack_scales(scales_[step / 2], step));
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

  typename Format::LaneCodes codes_;
  typename Format::LaneScales scales_;
};

}  // namespace moesaic::gpu
