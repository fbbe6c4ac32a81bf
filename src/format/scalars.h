// The values of the small floating-point types.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace moesaic {

// s ee m: 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives.
constexpr float e2m1_value(uint32_t code) {
  const uint32_t exponent = code >> 1 & 3, mantissa = code & 1;
  const uint32_t halves = exponent == 0 ? mantissa : (2 + mantissa) << (exponent - 1);
  return static_cast<float>(halves) * ((code & 8) != 0 ? -0.5F : 0.5F);
}

// s eeee mmm: 2^-9 to 448, with no infinity.
constexpr float e4m3_value(uint32_t code) {
  if ((code & 0x7F) == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  const uint32_t exponent = code >> 3 & 15, mantissa = code & 7;
  const uint32_t steps = exponent == 0 ? mantissa : (8 + mantissa) << (exponent - 1);
  return static_cast<float>(steps) * ((code & 0x80) != 0 ? -0x1p-9F : 0x1p-9F);
}

}  // namespace moesaic
