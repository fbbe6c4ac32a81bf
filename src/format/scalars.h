// The small floating-point types. Encoders round to nearest, ties to even, as CUDA's conversions do.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace moesaic {

constexpr float kE2m1Max = 6.0F;
constexpr float kE4m3Max = 448.0F;
constexpr float kE4m3Min = 0x1p-9F;

constexpr uint32_t magnitude_bits(float value) { return std::bit_cast<uint32_t>(value) & 0x7FFFFFFF; }
constexpr float magnitude(float value) { return std::bit_cast<float>(magnitude_bits(value)); }
constexpr uint32_t sign_bit(float value) { return std::bit_cast<uint32_t>(value) >> 31; }
constexpr bool is_finite(float value) { return magnitude_bits(value) < 0x7F800000; }
constexpr bool is_nan(float value) { return magnitude_bits(value) > 0x7F800000; }

// For an exponent from -126 to 127.
constexpr float two_to_the(int exponent) { return std::bit_cast<float>((exponent + 127) << 23); }

// s ee m: 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives.
constexpr float e2m1_value(uint32_t code) {
  const uint32_t halves =
      0xC8643210 >> (code & 7) * 4 & 15;  // A table of nibbles: random codes defeat a branch.
  return std::bit_cast<float>((code & 8) << 28 | magnitude_bits(static_cast<float>(halves) * 0.5F));
}

// Saturates, and NaN gives 6. The code is the number of midpoints passed, and a tie passes those that lie
// below an even code. Comparing bits, not floats, lets a compiler vectorise this.
constexpr uint32_t e2m1_code(float value) {
  const auto size = static_cast<int32_t>(magnitude_bits(value));
  const auto bits = [](float midpoint) { return std::bit_cast<int32_t>(midpoint); };
  const int code = int{size > bits(0.25F)} + int{size >= bits(0.75F)} + int{size > bits(1.25F)} +
                   int{size >= bits(1.75F)} + int{size > bits(2.5F)} + int{size >= bits(3.5F)} +
                   int{size > bits(5.0F)};
  return (is_nan(value) ? 0 : sign_bit(value) << 3) | code;
}

constexpr bool is_e4m3_nan(uint32_t code) { return (code & 0x7F) == 0x7F; }

// s eeee mmm: 2^-9 to 448, with no infinity.
constexpr float e4m3_value(uint32_t code) {
  if (is_e4m3_nan(code)) return std::numeric_limits<float>::quiet_NaN();
  const uint32_t exponent = code >> 3 & 15, mantissa = code & 7;
  const uint32_t steps = exponent == 0 ? mantissa : (8 + mantissa) << (exponent - 1);
  return static_cast<float>(steps) * ((code & 0x80) != 0 ? -0x1p-9F : 0x1p-9F);
}

// Rounds away the lowest `dropped` bits of a float. A carry out of the mantissa raises the exponent.
constexpr uint32_t round_off(uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// Saturates.
constexpr uint32_t e4m3_code(float value) {
  if (is_nan(value)) return 0x7F;
  const float size = magnitude(value) < kE4m3Max ? magnitude(value) : kE4m3Max;
  // Floats near 2^14 are 2^-9 apart, as the subnormals are, so adding it does the rounding.
  const uint32_t code = size < 0x1p-6F ? magnitude_bits(size + 0x1p14F) - magnitude_bits(0x1p14F)
                                       : round_off(magnitude_bits(size), 20) - ((127 - 7) << 3);
  return sign_bit(value) << 7 | code;
}

// Counted up from -middle_code. Saturates, and NaN gives the least. Floats near 1.5 x 2^23 are 1 apart, so
// adding that does the rounding.
constexpr uint32_t integer_code(float value, int middle_code) {
  const auto least = static_cast<float>(-middle_code), most = static_cast<float>(middle_code - 1);
  const float above_least = value > least ? value : least;
  return magnitude_bits((above_least < most ? above_least : most) + 0x1.8p23F) - magnitude_bits(0x1.8p23F) +
         middle_code;
}

constexpr float bf16_value(uint32_t code) { return std::bit_cast<float>(code << 16); }

// Overflows to infinity.
constexpr uint16_t bf16_code(float value) {
  return is_nan(value) ? 0x7FFF : static_cast<uint16_t>(round_off(std::bit_cast<uint32_t>(value), 16));
}

constexpr float fp16_value(uint32_t code) {
  const uint32_t exponent = code >> 10 & 31, mantissa = code & 0x3FF;
  const uint32_t wide_exponent = exponent == 31 ? 255 : exponent + (127 - 15);
  const float size = exponent == 0 ? static_cast<float>(mantissa) * 0x1p-24F
                                   : std::bit_cast<float>(wide_exponent << 23 | mantissa << 13);
  return (code & 0x8000) != 0 ? -size : size;
}

}  // namespace moesaic
