// What a warp, or a warpgroup, does as one.
#pragma once

#include <array>
#include <cstdint>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>
#include <type_traits>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/fp8.cuh"
#include "format/layout.h"
#include "format/operand.h"

namespace moesaic::ptx {

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// Read anew each time. Otherwise the compiler lifts all that any task derives from it out of the loop
// over tasks, and then has too few registers for the main loop.
__device__ inline int thread_idx() {
  int idx = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(idx));
  __builtin_assume(idx >= 0);
  return idx;
}

__device__ inline int lane_idx() { return thread_idx() % kWarpLanes; }

// Lane 0's value. This also tells the compiler that the value is the same in every lane.
template <class Value>
__device__ Value uniform(Value value) {
  return static_cast<Value>(__shfl_sync(kAllLanes, static_cast<int>(value), 0));
}

__device__ inline int warp_idx() { return uniform(thread_idx() / kWarpLanes); }

// True in one lane. Unlike a test of lane_idx(), this lets the compiler see that only one goes on.
__device__ inline bool elect_one() {
  if constexpr (kIsBeforeHopper) return lane_idx() == 0;
  uint32_t is_elected = 0;
  asm volatile(
      "{ .reg .pred elected;\n"
      "  elect.sync _|elected, 0xFFFFFFFF;\n"
      "  selp.u32 %0, 1, 0, elected; }"
      : "=r"(is_elected));
  return is_elected != 0;
}

// Four 8 x 8 matrices of 16-bit numbers. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ inline Fragment load_matrices(uint32_t row_address) {
  Fragment matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(row_address)
               : "memory");
  return matrices;
}
__device__ inline Fragment load_matrices(const void* row) { return load_matrices(shared_address(row)); }

// The first two of them.
__device__ inline Fragment load_two_matrices(const void* row) {
  Fragment matrices{};
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(matrices[0]), "=r"(matrices[1])
               : "r"(shared_address(row))
               : "memory");
  return matrices;
}

// Lane 4g + t holds columns 2t and 2t + 1 of row g, before and after.
__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  uint32_t transposed = 0;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
  return transposed;
}

template <Operand kOperand, class ForBf16, class ForFp16, class ForE4m3>
using ByOperand = std::conditional_t<kOperand == Operand::kBf16, ForBf16,
                                     std::conditional_t<kOperand == Operand::kFp16, ForFp16, ForE4m3>>;

// sums[0..3] += a (16 rows) times b (8 columns), over 32 bytes of K.
template <Operand kOperand>
__device__ void mma(float* sums, const Fragment& a, uint32_t b_low, uint32_t b_high) {
  if constexpr (kOperand == Operand::kE4m3 && !kHasFp8Mma) {
    // From Hopper on ptxas would also go through FP16, but with an addition for every sum, and with more
    // registers than a math warp has.
#pragma unroll
    for (int shift = 0; shift < 32; shift += 16) {
      const auto pair = [shift](uint32_t codes) {
        return __builtin_bit_cast(uint32_t, widen_fp8_pair(codes >> shift));
      };
      mma<Operand::kFp16>(sums, {pair(a[0]), pair(a[1]), pair(a[2]), pair(a[3])}, pair(b_low), pair(b_high));
    }
  } else {
    using Instruction = ByOperand<kOperand, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                  cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM89_16x8x32_F32E4M3E4M3F32_TN>;
    Instruction::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3], b_low, b_high, sums[0],
                     sums[1], sums[2], sums[3]);
  }
}

__device__ inline float round_to_tf32(float value) {
  uint32_t bits = 0;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// The same over 8 of K. It reads only the bits that TF32 has.
__device__ inline void mma_tf32(float* sums, const std::array<float, 4>& a, float b_low, float b_high) {
  cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(sums[0], sums[1], sums[2], sums[3], __float_as_uint(a[0]),
                                           __float_as_uint(a[1]), __float_as_uint(a[2]),
                                           __float_as_uint(a[3]), __float_as_uint(b_low),
                                           __float_as_uint(b_high), sums[0], sums[1], sums[2], sums[3]);
}

template <int kNumRegisters>
__device__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kNumRegisters));
}

template <int kNumRegisters>
__device__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kNumRegisters));
}

}  // namespace moesaic::ptx
