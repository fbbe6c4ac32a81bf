// Pairs of BF16 numbers in a word, the first in the low half.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

namespace moesaic::gpu {

__device__ inline uint32_t round_to_bf16(float low, float high) {
  return __builtin_bit_cast(uint32_t, __nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
}

__device__ inline float2 widen_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

}  // namespace moesaic::gpu
