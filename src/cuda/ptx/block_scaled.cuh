// The instructions that SM120 has and Hopper lacks. The emulated build replaces these, and nothing else.
#pragma once

#include <cuda_fp4.h>

#include <array>
#include <cstdint>
#include <type_traits>

#include "common/build_info.h"
#include "cuda/ptx/warp.cuh"
#include "format/scaled_mma.h"

#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH__ / 100 == 12
#define MOESAIC_HAS_SCALED_MMA 1
#include <cute/arch/mma_sm120.hpp>
#else
#define MOESAIC_HAS_SCALED_MMA 0
#endif

namespace moesaic::ptx {

constexpr bool kRunsScaledMma = MOESAIC_HAS_SCALED_MMA != 0 || build::kEmulatesBlockScaled;

template <Packing kForm>
__device__ __noinline__ MmaSums emulate_scaled_mma(MmaSums sums, MmaRegisters own) {
  using Words = std::array<uint32_t, sizeof(own) / 4>;
  static_assert(sizeof(Words) ==
                sizeof(own));  // nvcc 12.8 casts only to a type that is already instantiated.
  return scaled_mma_sums(kForm, lane_idx(), sums, [&](int lane) {
    auto words = __builtin_bit_cast(Words, own);
    for (uint32_t& word : words) word = __shfl_sync(kAllLanes, word, lane);
    return __builtin_bit_cast(MmaRegisters, words);
  });
}

// sums[0..3] += a (16 rows) times b (8 columns), over 32 bytes of K: see format/scaled_mma.h.
template <Packing kForm>
__device__ void scaled_mma(float* sums, const MmaRegisters& own) {
#if MOESAIC_HAS_SCALED_MMA
  using Fp4 = cute::float_e2m1_t;
  using Fp8 = cute::float_e4m3_t;
  constexpr bool kIsNvfp4 = kForm == Packing::kNvfp4ForFp4;
  using Weight = std::conditional_t<kForm == Packing::kMxfp8ForFp8, Fp8, Fp4>;
  using Scale = std::conditional_t<kIsNvfp4, cute::float_ue4m3_t, cute::float_ue8m0_t>;
  using Instruction = std::conditional_t<
      register_elements(kForm) == 8,
      cute::SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<Fp4, Fp4, float, Scale, kIsNvfp4 ? 16 : 32>,
      cute::SM120::BLOCKSCALED::SM120_16x8x32_TN_VS<Weight, Fp8, float, Scale, 32>>;
  using Scales = std::remove_extent_t<typename Instruction::SFARegisters>;
  const auto& [a, b, a_scales, b_scales] = own;
  Instruction::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3], b[0], b[1], sums[0], sums[1],
                   sums[2], sums[3], static_cast<Scales>(a_scales), static_cast<Scales>(b_scales));
#else
  const MmaSums results = emulate_scaled_mma<kForm>({sums[0], sums[1], sums[2], sums[3]}, own);
  sums[0] = results[0], sums[1] = results[1], sums[2] = results[2], sums[3] = results[3];
#endif
}

// The nearest codes, saturating, with the first in the lowest bits.
__device__ inline uint32_t fp4_codes(const std::array<float, 8>& values) {
#if __CUDA_ARCH__ >= 1000
  const auto four = [&](int i) -> uint32_t {
    return __nv_fp4x4_e2m1(float4{values[i], values[i + 1], values[i + 2], values[i + 3]}).__x;
  };
  return four(0) | four(4) << 16;
#else
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) codes |= e2m1_code(values[i]) << 4 * i;
  return codes;
#endif
}

}  // namespace moesaic::ptx
