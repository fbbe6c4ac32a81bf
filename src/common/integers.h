// Integer helpers. Like every constexpr function here, they serve host and device alike.
#pragma once

#include <cstdint>
#include <type_traits>

namespace moesaic {

template <class Int>
constexpr Int ceil_div(Int value, std::type_identity_t<Int> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
constexpr Int round_up(Int value, std::type_identity_t<Int> multiple) {
  return ceil_div(value, multiple) * multiple;
}

#ifdef __CUDACC__
__device__ inline int approximate_quotient(int value, int divisor) {
  float reciprocal = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(static_cast<float>(divisor)));
  return static_cast<int>((static_cast<float>(value) + 0.5F) * reciprocal);
}
__device__ inline uint32_t lop3_and_or(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}
__device__ inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t indices) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(indices));
  return low;
}
__device__ inline uint32_t vabsdiff4(uint32_t first, uint32_t second) {
  asm("vabsdiff4.u32.u32.u32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(0));
  return first;
}
#endif

// (word & mask) | bits. Given two constants, a GPU's compiler would make two instructions of it.
constexpr uint32_t and_or(uint32_t word, uint32_t mask, uint32_t bits) {
#ifdef __CUDA_ARCH__
  if (!__builtin_is_constant_evaluated()) return lop3_and_or(word, mask, bits);
#endif
  return (word & mask) | bits;
}

// Four of eight bytes, by the four lowest nibbles of `indices`, which are under 8.
constexpr uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t indices) {
#ifdef __CUDA_ARCH__
  if (!__builtin_is_constant_evaluated()) return prmt(low, high, indices);
#endif
  uint32_t picked = 0;
  for (int idx = 0; idx < 4; ++idx)
    picked |= ((uint64_t{high} << 32 | low) >> (indices >> 4 * idx & 7) * 8 & 0xFF) << 8 * idx;
  return picked;
}

// |first - second|, byte by byte.
constexpr uint32_t byte_distances(uint32_t first, uint32_t second) {
#ifdef __CUDA_ARCH__
  if (!__builtin_is_constant_evaluated()) return vabsdiff4(first, second);
#endif
  uint32_t distances = 0;
  for (int bit = 0; bit < 32; bit += 8) {
    const uint32_t a = first >> bit & 0xFF, b = second >> bit & 0xFF;
    distances |= (a < b ? b - a : a - b) << bit;
  }
  return distances;
}

// value / divisor, for a value from 0 to kMaxQuotientValue. A GPU has no integer divider, and a chain
// of divisions stands between routing and the first load. In floats each takes half as long, and the
// added half keeps the result further from a whole number than the division's error of 2 ulp.
constexpr int kMaxQuotientValue = (1 << 21) - 1;
constexpr int quotient(int value, int divisor) {
#ifdef __CUDA_ARCH__
  if (!__builtin_is_constant_evaluated()) return approximate_quotient(value, divisor);
#endif
  return value / divisor;
}

}  // namespace moesaic
