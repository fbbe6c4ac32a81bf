// Vectors as wide as the instruction set that the including file is compiled for.
//
// Whatever uses them lives in a namespace named after that set, so that no two sets share a symbol.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512BF16__)
#define MOESAIC_CPU_TARGET avx512_bf16
#define MOESAIC_CPU_LANES 16
#elif defined(__AVX512BW__)
#define MOESAIC_CPU_TARGET avx512
#define MOESAIC_CPU_LANES 16
#elif defined(__AVX2__)
#define MOESAIC_CPU_TARGET avx2
#define MOESAIC_CPU_LANES 8
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define MOESAIC_CPU_TARGET neon_bf16
#define MOESAIC_CPU_LANES 4
#else
#define MOESAIC_CPU_TARGET baseline
#define MOESAIC_CPU_LANES 4
#endif

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

constexpr int kLanes = MOESAIC_CPU_LANES;

#if defined(__AVX512BW__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kShufflesBytes = true;
#else
constexpr bool kShufflesBytes = false;  // The compiler would move them one by one.
#endif

using Floats [[gnu::vector_size(kLanes * 4)]] = float;
using Words [[gnu::vector_size(kLanes * 4)]] = uint32_t;
using SignedWords [[gnu::vector_size(kLanes * 4)]] = int32_t;
using Halves [[gnu::vector_size(kLanes * 4)]] = uint16_t;
using SignedHalves [[gnu::vector_size(kLanes * 4)]] = int16_t;
using Bytes [[gnu::vector_size(kLanes * 4)]] = uint8_t;
using DoubleWords [[gnu::vector_size(kLanes * 4)]] = uint64_t;
using FourWords [[gnu::vector_size(16)]] = uint32_t;

template <class Value>
Value load(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// Words i to i + 3 come from address_of(i).
template <int kCount = kLanes>
auto load_in_fours(const auto& address_of, int first = 0) {
  if constexpr (kCount == 4) {
    return load<FourWords>(address_of(first));
  } else {
    const auto low = load_in_fours<kCount / 2>(address_of, first);
    const auto high = load_in_fours<kCount / 2>(address_of, first + kCount / 2);
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return __builtin_shufflevector(low, high, kLane...);
    }(std::make_integer_sequence<int, kCount>{});
  }
}

template <class To, class From>
To bits_as(From vector) {
  return reinterpret_cast<To>(vector);
}

// The two BF16 numbers in each word.
inline Floats low_bf16(Words words) { return bits_as<Floats>(words << 16); }
inline Floats high_bf16(Words words) { return bits_as<Floats>(words & 0xFFFF0000); }

// Copies of the top bit come in from the left.
inline Halves shift_right_signed(Halves halves, int bits) {
  return bits_as<Halves>(bits_as<SignedHalves>(halves) >> bits);
}

// The guards are under 2^15.
inline Halves zero_where_zero(Halves values, Halves guards) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  return bits_as<Halves>(_mm256_sign_epi16(bits_as<__m256i>(values), bits_as<__m256i>(guards)));
#else
  return guards == 0 ? Halves{} : values;
#endif
}

// function(indices), for indices under 16. Where one instruction can, it looks them up in a table of the
// function's values, which the compiler works out.
Bytes look_up(Bytes indices, const auto& function) {
  [[maybe_unused]] const auto all = constants<Bytes>([](int byte) -> uint8_t { return byte % 16; });
#if defined(__AVX512BW__)
  return bits_as<Bytes>(_mm512_shuffle_epi8(bits_as<__m512i>(function(all)), bits_as<__m512i>(indices)));
#elif defined(__AVX2__)
  return bits_as<Bytes>(_mm256_shuffle_epi8(bits_as<__m256i>(function(all)), bits_as<__m256i>(indices)));
#elif defined(__aarch64__)
  return vqtbl1q_u8(function(all), indices);
#else
  return function(indices);
#endif
}

template <class Vector>
Vector minimum(Vector first, Vector second) {
  return first < second ? first : second;
}

// Lane i of the result is lane kSource(i) of `first` followed by `second`.
template <int (*kSource)(int), class Vector>
Vector shuffle(Vector first, Vector second) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(first, second, kSource(kLane)...);
  }(std::make_integer_sequence<int, sizeof(Vector) / sizeof(first[0])>{});
}

// Lane i is value(i), which the compiler works out.
template <class Vector>
Vector constants(const auto& value) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Vector{value(kLane)...};
  }(std::make_integer_sequence<int, sizeof(Vector) / sizeof(Vector{}[0])>{});
}

template <int (*kSource)(int)>
Words shuffle_bytes(Words words) {
  return bits_as<Words>(shuffle<kSource>(bits_as<Bytes>(words), Bytes{}));
}

// Every other lane, from lane kStart on.
template <int kStart>
constexpr int alternate_lanes(int lane) {
  return 2 * lane + kStart;
}
// Every other group of four lanes, from group kStart on.
template <int kStart>
constexpr int alternate_groups(int lane) {
  return (lane / 4 * 2 + kStart) * 4 + lane % 4;
}
// The first eight lanes of `first`, and any further ones of `second`.
constexpr int eight_of_first(int lane) { return lane < 8 ? lane : lane + kLanes; }
// In each group of four lanes: first[0], second[0], first[1], second[1].
constexpr int interleave_low(int lane) { return lane / 4 * 4 + lane % 4 / 2 + lane % 2 * kLanes; }
// In each group of four lanes: first[kStart], first[kStart + kStride], and the same of second.
template <int kStart, int kStride>
constexpr int two_of_each(int lane) {
  return lane / 4 * 4 + kStart + lane % 2 * kStride + lane % 4 / 2 * kLanes;
}

constexpr int next_byte_of_word(int byte) { return byte / 4 * 4 + (byte + 1) % 4; }
inline Words rotate_right_by_a_byte(Words words) {
  if (kShufflesBytes) return shuffle_bytes<next_byte_of_word>(words);
  return words >> 8 | words << 24;
}

// Lane i of the result is the sum of the lanes of vectors[i], added as a balanced tree.
template <int kCount = kLanes>
Floats sum_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    // Shuffles within a group of four lanes are the cheap ones, so each group is added up first.
    constexpr auto kEven = kCount <= 4 ? two_of_each<0, 2> : alternate_groups<0>;
    constexpr auto kOdd = kCount <= 4 ? two_of_each<1, 2> : alternate_groups<1>;
    const Floats first = sum_each<kCount / 2>(vectors), second = sum_each<kCount / 2>(vectors + kCount / 2);
    return shuffle<kEven>(first, second) + shuffle<kOdd>(first, second);
  }
}

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
