// Narrow numbers as FP32, a vector at a time.
//
// The GPU moves a code into a BF16 number, where the smallest are subnormal. Intel's cores multiply those
// very slowly, and Zen 3 somewhat so. Here a table first makes them normal, for the two codes of a word at
// once.
#pragma once

#include <bit>
#include <cstdint>

#include "cpu/vectors.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

// One half of each word, shifted left by kShift within its 16 bits, as a BF16 number.
template <int kShift>
Floats shifted_bf16(Halves halves, int half) {
  if (half == 0) return bits_as<Floats>(bits_as<Words>(halves) << (16 + kShift));
  return bits_as<Floats>(halves * bits_as<Halves>(Words{} + (0x10000U << kShift)));  // It also masks.
}

constexpr int kE2m1Shift = 124;  // Codes come out as their value x 2^-this.

// Of codes that have their sign at bit 9 or 11 and their magnitude at bits 2 to 0, with no other bit set.
//   value       0  0.5  1  1.5  2  3   4   6
//   magnitude   0   1   2   3   4  5   6   7
//   normal      0   4   6   7   8  9  10  11
// The sign's byte goes through the same table. Its 2 or 8 becomes 6 or 10, of which the shift keeps bit 1.
inline Floats e2m1_values(Halves codes, int half) {
  const auto normal = [](Bytes code) {  // The least of four lines, of which the last is for the 8.
    const Bytes twice = code + code;
    return minimum(minimum(twice + twice, twice + 2), minimum(code + 4, 26 - twice));
  };
  return shifted_bf16<6>(bits_as<Halves>(look_up(bits_as<Bytes>(codes), normal)), half);
}

constexpr int kE4m3Shift = 117;  // The shift that takes the fewest instructions.

// Of codes that have their sign at bit 11 and their magnitude at bits 6 to 0, with no other bit set. They
// come out as their value x 2^-kShift in BF16, but four bits too far to the right.
//   magnitude   0   1   2   3   4   5   6   7   8 and more
//   normal      0   8  16  20  24  26  28  30   magnitude + 24      the value x 2^-117
template <int kShift>
Halves normal_e4m3(Halves codes) {
  constexpr int kBias = (kE4m3Shift - kShift) << 3;
  constexpr uint8_t kHighBias = kBias >> 8, kLowBias = kBias & 0xFF;
  static_assert(kBias >= 0 && kLowBias + 24 <= 0xFF);
  const auto addend = [](Bytes code) {  // The 8 stands for all that are normal already.
    const Bytes twice = code + code, fourfold = twice + twice;
    const Bytes normal = minimum(minimum(fourfold + fourfold, fourfold + 8), twice + 16);
    return code == 0 ? Bytes{} + kHighBias : normal - code + kLowBias;
  };
  // The high bytes are zero, and so fetch the bias's high byte. A code of zero must not keep that.
  const Bytes small = minimum(bits_as<Bytes>(codes), bits_as<Bytes>(Halves{} + 8));
  const Halves normal = codes + bits_as<Halves>(look_up(small, addend));
  return kHighBias == 0 ? normal : zero_where_zero(normal, bits_as<Halves>(small));
}
template <int kShift>
Floats e4m3_values(Halves codes, int half) {
  return shifted_bf16<4>(normal_e4m3<kShift>(codes), half);
}

// Of words that hold four E4M3 codes as they are.
template <int kShift>
Floats e4m3_byte_values(Words words, int byte_idx) {
  const auto halves = bits_as<Halves>(words);
  return e4m3_values<kShift>(shift_right_signed(byte_idx % 2 == 0 ? halves << 8 : halves, 8) & 0x087F,
                             byte_idx / 2);
}

// Of floats whose exponent and mantissa are where FP32 has them, with no other bit set. They come out as
// their value x 2^kGain. Rebiasing gives a subnormal a leading 1 and half its size, which the second
// candidate puts right. That candidate is the smaller one only for subnormals.
template <int kExponentBits, int kGain = 0>
Floats widen(Words magnitudes) {
  constexpr uint32_t kRebias = (128U + kGain - (1U << (kExponentBits - 1))) << 23;
  constexpr auto kLeastNormal = std::bit_cast<float>(kRebias + (1U << 23));
  const auto rebiased = bits_as<Floats>(magnitudes + kRebias);
  return minimum(rebiased, 2 * rebiased - kLeastNormal);
}

// Of unsigned codes that have no other bit set.
inline Floats integer_values(Words codes, Words zeros) {
  return __builtin_convertvector(bits_as<SignedWords>(codes - zeros), Floats);
}

// Of the kLanes numbers at an address.
inline Floats fp16_values(const void* address) {
#if defined(__AVX512BW__)
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(address));  // GCC 12 warns inside the unmasked one.
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(address));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(address));
#else
  const auto halves = bits_as<Halves>(DoubleWords{load<uint64_t>(address)});
  const auto codes = bits_as<Words>(__builtin_shufflevector(Halves{}, halves, 0, 8, 1, 9, 2, 10, 3, 11));
  const auto is_special = bits_as<Words>((codes & 0x7C000000) == 0x7C000000);
  const auto magnitudes = bits_as<Words>(widen<5>(codes >> 3 & 0x0FFFE000));
  return bits_as<Floats>(magnitudes | (is_special & 0x7F800000) | (codes & 0x80000000));
#endif
}

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
