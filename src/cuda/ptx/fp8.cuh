// Conversions to E4M3 and back. SM80 and SM86 have no such instruction, and cuda_fp8.h's stand-ins are far
// longer than these.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "cuda/ptx/chip.cuh"
#include "format/scalars.h"

namespace moesaic::ptx {

constexpr bool kConvertsFp8 = kInstructionSet >= 89;

// Saturates.
__device__ inline uint32_t round_to_fp8(float low, float high = 0) {
  return kConvertsFp8 ? __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3)
                      : e4m3_code(low) | e4m3_code(high) << 8;
}

// The two lowest bytes, as FP16 numbers.
__device__ inline __half2_raw widen_fp8_pair(uint32_t codes) {
  if constexpr (kConvertsFp8) return __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
  // A bit below the top of its half, a magnitude is its value x 2^-8. Only NaN's carries into the bit above.
  const uint32_t tops = __byte_perm(codes, 0, 0x1404), magnitudes = tops >> 1 & 0x3F803F80;
  const uint32_t small = (tops & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  return __hmul2(__builtin_bit_cast(__half2_raw, small), __float2half2_rn(0x1p8F));
}

__device__ inline float widen_fp8(uint32_t code) { return __low2float(widen_fp8_pair(code)); }

}  // namespace moesaic::ptx
