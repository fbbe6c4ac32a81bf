// Decoders for the instructions that multiply BF16. A row's slice is two columns of 16 words:
//
//   weights(first_word, row, column)   two BF16 numbers in each word, in the order of staged_bf16_index()
//   scale(row, idx)                    what BF16 cannot hold, for the sums: kScales of them in a row's slice
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "cpu/decoders.h"
#include "cpu/strip_reader.h"
#include "cpu/vectors.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

constexpr int kBf16Columns = kSliceColumns / 2;

// Of numbers that BF16 holds.
inline Words as_bf16_pairs(Floats low, Floats high) {
  return bits_as<Words>(low) >> 16 | (bits_as<Words>(high) & 0xFFFF0000);
}

template <class Fp32Decoder>
class NarrowedDecoder : Fp32Decoder {
 public:
  static constexpr int kScales = 0;
  using Fp32Decoder::Fp32Decoder;

  [[nodiscard]] Words weights(int first_word, int row, int column) const {
    return as_bf16_pairs(Fp32Decoder::weights(first_word, row, 2 * column),
                         Fp32Decoder::weights(first_word, row, 2 * column + 1));
  }
};

class Bf16RowDecoder {
 public:
  static constexpr int kScales = 0;
  Bf16RowDecoder(const std::byte* even, const std::byte* odd) : rows_{even, odd} {}

  [[nodiscard]] Words weights(int first_word, int row, int column) const {
    return load<Words>(rows_[row] + (column * kSliceWords + first_word) * sizeof(uint32_t));
  }

 private:
  const std::byte* rows_[2];
};

#ifdef __AVX512BW__

// Takes the low five bits of each index.
inline Words look_up_halves(Halves table, Halves indices) {
  return bits_as<Words>(_mm512_permutexvar_epi16(bits_as<__m512i>(indices), bits_as<__m512i>(table)));
}

// The bits of `ones` where the mask has ones, and the others of `zeros`.
inline Words select_bits(uint32_t mask, Words ones, Words zeros) {
  return bits_as<Words>(_mm512_ternarylogic_epi32(bits_as<__m512i>(ones), bits_as<__m512i>(zeros),
                                                  bits_as<__m512i>(Words{} + mask), 0xE4));
}

// Each four lanes have a step's scales: the even row's twice, and the odd row's twice. byte_of_step() says
// how they are stored.
template <int kWordSteps>
constexpr int byte_of_scale(int byte) {
  const int step = byte / 16, row = byte % 16 / 8;
  return step * 16 + byte_of_step<kWordSteps>(4 * step + 2 * row + byte % 2);
}

// Each magnitude's place in such lanes, once they have been multiplied by 4, 6, 4 and 6.
//   value       0  0.5  1  1.5  2  3  4  6
//   comes from  -   4   4   6   4  6  4  6
//   halved      -   3   2   2   1  1  0  0    times. The subtraction stops at zero.
template <int kRow>
constexpr int byte_of_largest(int byte) {
  const int magnitude = byte % 16 / 2, is_six = magnitude > 1 ? magnitude % 2 : 0;
  return byte / 16 * 16 + (2 * kRow + is_six) * 4 + 2 + byte % 2;
}

// Nothing multiplies BF16 numbers one by one. But a row's slice has four scales and eight magnitudes, whose
// products fill one vector, and each weight is looked up in that. Every magnitude is 4 or 6 over a power of
// two, so one FP32 multiplication makes both rows' tables.
template <class Weights>
class Fp4TableDecoder {
 public:
  static constexpr int kScales = 0;

  Fp4TableDecoder(const typename Weights::Atom& atom, int pair_idx)
      : codes_(pair_words(atom.codes[0], pair_idx, 0)) {
    const auto four_or_six = [](int lane) {
      return (lane % 2 == 0 ? 4 : 6) * two_to_the(-Weights::kCodeShift);
    };
    const Floats largest = unpack_scales(atom.scales[pair_idx]) * constants<Floats>(four_or_six);
    tables_[0] = table<0>(largest), tables_[1] = table<1>(largest);
  }

  // E2m1Codes draws these bits. Consecutive words belong to steps 0 to 3.
  [[nodiscard]] Words weights(int /*first_word*/, int row, int column) const {
    switch (2 * column + row) {
      case 0: return look_up_weights(tables_[row], codes_ >> 6, codes_);
      case 1: return look_up_weights(tables_[row], codes_, codes_ << 6);
      case 2: return look_up_weights(tables_[row], codes_ >> 10, codes_ >> 4 | codes_ << 28);
      default:
        return look_up_weights(tables_[row], select_bits(0x00030003, codes_ >> 4, codes_ >> 12), codes_ << 2);
    }
  }

 private:
  static Words look_up_weights(Halves table, Words magnitudes, Words signs) {
    const auto first_of_step = constants<Words>([](int word) { return word % kAtomSteps * 0x00080008U; });
    const Words indices = select_bits(0x00070007, magnitudes, first_of_step);
    return select_bits(0x80008000, signs, look_up_halves(table, bits_as<Halves>(indices)));
  }

  static Floats unpack_scales(const Nvfp4::LaneScales& scales) {
    const auto words = bits_as<Words>(DoubleWords{} + load<uint64_t>(&scales));
    return bits_as<Floats>(
        select_bits(0x0FF00000, shuffle_bytes<byte_of_scale<2>>(words), Words{} + 0x70000000));
  }
  static Floats unpack_scales(Mxfp4::LaneScales scales) {
    return bits_as<Floats>(shuffle_bytes<byte_of_scale<4>>(Words{} + scales) & 0x7F800000);
  }

  template <int kRow>
  static Halves table(Floats largest) {
    const auto halvings = constants<Halves>(
        [](int half) -> uint16_t { return half % 8 == 0 ? 0xFFFF : (3 - half % 8 / 2) << 7; });
    const Words entries = shuffle_bytes<byte_of_largest<kRow>>(bits_as<Words>(largest));
    return bits_as<Halves>(_mm512_subs_epu16(bits_as<__m512i>(entries), bits_as<__m512i>(halvings)));
  }

  Words codes_;
  Halves tables_[2];
};

template <class Weights>
using Fp4Bf16Decoder = Fp4TableDecoder<Weights>;

class Fp8CodeDecoder {
 public:
  static constexpr int kScales = 1;
  Fp8CodeDecoder(const Fp8::Atom& atom, AtomScales scales, int pair_idx)
      : atom_(atom), scales_(scales), pair_idx_(pair_idx) {}

  [[nodiscard]] Words weights(int first_word, int row, int column) const {
    const Words words = pair_words(atom_.codes[column], pair_idx_, first_word);
    return bits_as<Words>(normal_e4m3<0>(unpack_e4m3(words, row)) << 4);
  }
  [[nodiscard]] float scale(int row, int /*idx*/) const { return row == 0 ? scales_.even : scales_.odd; }

 private:
  const Fp8::Atom& atom_;
  AtomScales scales_;
  int pair_idx_;
};

// Its weights are code - zero.
template <class Weights>
class IntegerCodeDecoder {
 public:
  static constexpr int kScales = Weights::kAtomGroups;
  IntegerCodeDecoder(const typename Weights::Atom& atom, int pair_idx) : atom_(atom), pair_idx_(pair_idx) {}

  [[nodiscard]] Words weights(int first_word, int row, int column) const {
    const uint32_t zero = Weights::unpack_zeros(atom_.scales[pair_idx_], 2 * column) >> 16 * row & 0xFF;
    if constexpr (Weights::kBitsPerCode == 8) {
      const Words words = pair_words(atom_.codes[column], pair_idx_, first_word) >> 8 * row;
      return as_bf16_pairs(integer_values(words & 0xFF, Words{} + zero),
                           integer_values(words >> 16 & 0xFF, Words{} + zero));
    } else {
      const Words codes = words_of_column(pair_words(atom_.codes[0], pair_idx_, first_word), column);
      return look_up_halves(load<Halves>(&kDifferences[15 - zero]),
                            bits_as<Halves>(codes >> 4 * row & 0x000F000F));
    }
  }
  [[nodiscard]] float scale(int row, int idx) const {
    return bf16_value((Weights::unpack_scales(atom_.scales[pair_idx_], 2 * idx) - kIntegerScaleExcess) >>
                      16 * row);
  }

 private:
  // From -15 on, in BF16.
  static constexpr auto kDifferences = [] {
    std::array<uint16_t, 48> values{};
    for (int idx = 0; idx <= 30; ++idx) values[idx] = bf16_code(static_cast<float>(idx - 15));
    return values;
  }();

  static Words words_of_column(Words words, int column) {
    if constexpr (kScales == 1) return words >> 8 * column;
    return column == 0 ? shuffle<two_of_each<0, 1>>(words, words >> 8)
                       : shuffle<two_of_each<2, 1>>(words, words >> 8);
  }

  const typename Weights::Atom& atom_;
  int pair_idx_;
};

#else

template <class Weights>
using Fp4Bf16Decoder = NarrowedDecoder<Fp4Decoder<Weights>>;

#endif

// Calls visit.operator()<the packing's reader>(), for a packing that is_exact_in_bf16().
void with_exact_bf16_reader(Packing packing, const auto& visit) {
  if (packing == Packing::kNvfp4) visit.template operator()<AtomReader<Nvfp4, Fp4Bf16Decoder<Nvfp4>>>();
  if (packing == Packing::kMxfp4) visit.template operator()<AtomReader<Mxfp4, Fp4Bf16Decoder<Mxfp4>>>();
  if (packing == Packing::kMxfp8)
    visit.template operator()<AtomReader<Mxfp8, NarrowedDecoder<Mxfp8Decoder>>>();
  if (packing == Packing::kBf16) visit.template operator()<RowReader<Bf16RowDecoder>>();
}

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
