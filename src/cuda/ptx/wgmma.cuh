// Hopper's warpgroup MMA, with B in shared memory, and A there too or in registers.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // Every N that is a multiple of 8.

#include <cstdint>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "common/build_info.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/warp.cuh"
#include "format/layout.h"

namespace moesaic::ptx {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kRunsWgmma = build::kEmulatedFamily == 0;
#else
constexpr bool kRunsWgmma = false;
#endif

// Names an operand of 128-byte rows, one after another, with the 128-byte swizzle.
class SwizzledRows {
 public:
  __device__ explicit SwizzledRows(const void* rows) : address_(shared_address(rows) >> 4) {}
  __device__ void advance(int bytes) { address_ += bytes >> 4; }

  //   bits  63..62       45..32                        13..0
  //         1: swizzle   from 8 rows to the next / 16  address / 16
  [[nodiscard]] __device__ uint64_t descriptor(int row_offset_bytes) const {
    return uint64_t{1} << 62 | uint64_t{1024 >> 4} << 32 | (address_ + (row_offset_bytes >> 4));
  }

 private:
  uint32_t address_;
};

// Starts sums[0 .. kN / 2) += a (64 rows) times b (kN columns), over 32 bytes of K. Or just =.
template <Operand kOperand, int kN>
__device__ void wgmma(float* sums, const Fragment& a, uint64_t b_descriptor, bool adds = true) {
  using Element = ByOperand<kOperand, cute::bfloat16_t, cute::half_t, cute::float_e4m3_t>;
  using Shape = cute::Shape<cute::_64, cute::Int<kN>, cute::Int<32 / sizeof(Element)>>;
  using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
  [&]<int... kIdx>(std::integer_sequence<int, kIdx...>) {
    Instruction::fma(a[0], a[1], a[2], a[3], b_descriptor, sums[kIdx]...,
                     adds ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kN / 2>{});
}

// The same for E4M3, with A in shared memory.
template <int kN>
__device__ void wgmma(float* sums, uint64_t a_descriptor, uint64_t b_descriptor, bool adds) {
  using Element = cute::float_e4m3_t;
  using Shape = cute::Shape<cute::_64, cute::Int<kN>, cute::_32>;
  using Instruction = decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape>());
  [&]<int... kIdx>(std::integer_sequence<int, kIdx...>) {
    Instruction::fma(a_descriptor, b_descriptor, sums[kIdx]...,
                     adds ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kN / 2>{});
}

// Keeps the compiler from moving work on these registers past a wgmma fence or wait.
template <int kCount, class Register>
__device__ void pin_registers(Register* registers) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

__device__ inline void wgmma_fence() { cute::warpgroup_arrive(); }
__device__ inline void wgmma_commit() { cute::warpgroup_commit_batch(); }
template <int kStillRunning>
__device__ void wgmma_wait() {
  cute::warpgroup_wait<kStillRunning>();
}

}  // namespace moesaic::ptx
