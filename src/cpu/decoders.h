// A decoder for each packing. It turns a slice of a pair of rows into FP32, a vector of words at a time:
//
//   weights(first_word, row, column)   of the pair's row 0 or 1, in the kLanes words from `first_word` on
//
// The shifts and masks find what the packing's unpack_codes and unpack_scales do, and put it where
// cpu/codes.h takes it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "cpu/codes.h"
#include "cpu/strip.h"
#include "cpu/vectors.h"
#include "format/packings.h"
#include "format/scalars.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

// A pair of rows belongs to four of a warp's lanes, whose words are consecutive.
inline Words pair_words(const std::array<LaneWords, kWarpLanes>& lanes, int pair_idx, int first_word) {
  return load<Words>(&lanes[pair_idx * 4 + first_word / 4]);
}

// Codes a, b, c and d of E2m1Codes, as e2m1_values() takes them.
inline Halves unpack_e2m1(Words words, int reg) {
  const auto halves = bits_as<Halves>(words);
  switch (reg) {
    case 0: return halves >> 6 & 0x0207;
    case 1: return halves & 0x0207;
    case 2: return bits_as<Halves>(rotate_right_by_a_byte(words)) >> 2 & 0x0207;
    default: return (halves >> 4 & 0x0203) | (halves >> 12 & 0x0004);
  }
}

// Codes a and b of E4m3Codes, as normal_e4m3() takes them.
inline Halves unpack_e4m3(Words words, int row) {
  const auto halves = bits_as<Halves>(words);
  return row == 0 ? halves >> 4 & 0x087F : (halves & 0x080F) | (halves >> 8 & 0x0070);
}

template <int kShift>
Floats e4m3_atom_values(const E4m3Codes::AtomCodes& codes, int pair_idx, int first_word, int row,
                        int column) {
  return e4m3_values<kShift>(unpack_e4m3(pair_words(codes[column / 2], pair_idx, first_word), row),
                             column % 2);
}

// Where the words of two rows alternate: of each four lanes, two from `first` and then two from `second`.
inline Words words_of_row(Words first, Words second, int row) {
  // x86 has this shuffle only for floats.
  const auto a = bits_as<Floats>(first), b = bits_as<Floats>(second);
  return bits_as<Words>(row == 0 ? shuffle<two_of_each<0, 2>>(a, b) : shuffle<two_of_each<1, 2>>(a, b));
}

// Likewise, of each four words: the row's even bytes and then its odd ones, each in both bytes of a half.
template <int kRow>
constexpr int twice_of_row(int byte) {
  const int word = byte / 4 % 4;
  return byte / 16 * 16 + (word % 2 * 2 + kRow) * 4 + (byte & 2) + word / 2;
}
template <int kRow>
Halves bytes_of_row_twice(Words words) {
  if (kShufflesBytes) return bits_as<Halves>(shuffle_bytes<twice_of_row<kRow>>(words));
  return (bits_as<Halves>(words_of_row(words, words >> 8, kRow)) & 0xFF) * 0x101;
}

// Gives each four words the scales of steps 0 to 3. A stored word serves kWordSteps steps, and the second
// half of them take it rotated right by a byte.
template <int kWordSteps>
constexpr int byte_of_step(int byte) {
  const int step = byte / 4 % kAtomSteps, rotation = step % kWordSteps / (kWordSteps / 2);
  return byte / 16 * 16 + step / kWordSteps * 4 + (byte + rotation) % 4;
}
template <int kWordSteps>
Words scales_by_step(Words words) {
  if (kShufflesBytes) return shuffle_bytes<byte_of_step<kWordSteps>>(words);
  constexpr auto kSource = kWordSteps == 2 ? interleave_low : two_of_each<0, 1>;
  return shuffle<kSource>(words, rotate_right_by_a_byte(words));
}

// Consecutive words of FP4 codes belong to steps 0 to 3, so one vector of scales serves all of a row's.
template <class Weights>
class Fp4Decoder {
 public:
  Fp4Decoder(const typename Weights::Atom& atom, int pair_idx) : atom_(atom), pair_idx_(pair_idx) {
    const Words scales = unpack_scales(atom.scales[pair_idx]);
    scales_[0] = low_bf16(scales);
    scales_[1] = high_bf16(scales);
  }

  [[nodiscard]] Floats weights(int first_word, int row, int column) const {
    const Words words = pair_words(atom_.codes[0], pair_idx_, first_word);
    return e2m1_values(unpack_e2m1(words, column / 2 * 2 + row), column % 2) * scales_[row];
  }

 private:
  // Stored scales undo a larger shift than our codes have. This is the difference, in a BF16 number.
  static constexpr uint16_t kExcess = (Weights::kCodeShift - kE2m1Shift) << 7;

  static Words unpack_scales(const Nvfp4::LaneScales& scales) {
    const auto words = bits_as<Words>(DoubleWords{} + load<uint64_t>(&scales));
    return (scales_by_step<2>(words) & Nvfp4::kScaleBits) + (0x7000 - kExcess) * 0x00010001;
  }
  // Padding may have an exponent of zero, which stays so.
  static Words unpack_scales(Mxfp4::LaneScales scales) {
    const Halves by_step = bits_as<Halves>(scales_by_step<4>(Words{} + scales)) & 0x7F80;
    return bits_as<Words>(by_step - minimum(by_step, Halves{} + kExcess));
  }

  const typename Weights::Atom& atom_;
  int pair_idx_;
  Floats scales_[2];
};

class Mxfp8Decoder {
 public:
  Mxfp8Decoder(const Mxfp8::Atom& atom, int pair_idx) : atom_(atom), pair_idx_(pair_idx) {}

  // Two columns make a block, which is two steps. The stored scale undoes a larger shift than ours.
  [[nodiscard]] Floats weights(int first_word, int row, int column) const {
    constexpr float kExcess = two_to_the(kE4m3Shift - Mxfp8::kCodeShift);
    const uint32_t scales = Mxfp8::unpack_scales(atom_.scales[pair_idx_], /*step=*/column);
    return e4m3_atom_values<kE4m3Shift>(atom_.codes, pair_idx_, first_word, row, column) *
           (bf16_value(scales >> (16 * row)) * kExcess);
  }

 private:
  const Mxfp8::Atom& atom_;
  int pair_idx_;
};

class Fp8Decoder {
 public:
  Fp8Decoder(const Fp8::Atom& atom, AtomScales scales, int pair_idx)
      : atom_(atom), scales_(scales), pair_idx_(pair_idx) {}

  [[nodiscard]] Floats weights(int first_word, int row, int column) const {
    return e4m3_atom_values<0>(atom_.codes, pair_idx_, first_word, row, column) *
           (row == 0 ? scales_.even : scales_.odd);
  }

 private:
  const Fp8::Atom& atom_;
  AtomScales scales_;
  int pair_idx_;
};

// An atom is two slices. A word has four codes of one row, and the swizzle moves four words at a time.
class Fp8ForFp8Decoder {
 public:
  Fp8ForFp8Decoder(const Fp8ForFp8::Atom& atom, AtomScales scales, int pair_idx, int slice_idx)
      : atom_(atom), scales_(scales), pair_idx_(pair_idx), first_k_(slice_idx * kSliceK) {}

  [[nodiscard]] Floats weights(int first_word, int row, int column) const {
    const Words words = load_in_fours([&](int word) {
      return &atom_.codes[Fp8ForFp8::offset_of(2 * pair_idx_ + row, first_k_ + 4 * (first_word + word))];
    });
    return e4m3_byte_values<0>(words, column) * (row == 0 ? scales_.even : scales_.odd);
  }

 private:
  const Fp8ForFp8::Atom& atom_;
  AtomScales scales_;
  unsigned pair_idx_, first_k_;
};

// An atom is two slices of two steps. Each four words of a row come from one of a warp's lanes: a to d of
// both steps, and then e to h of both.
class Mxfp4AsFp8Decoder {
 public:
  Mxfp4AsFp8Decoder(const E2m1AsE4m3::Atom& atom, int pair_idx, int slice_idx)
      : codes_(atom.codes[slice_idx]), pair_idx_(pair_idx) {
    for (int row = 0; row < 2; ++row) {
      const uint8_t* bytes = &atom.scales[pair_idx][row][2 * slice_idx];
      scales_[row] =
          shuffle<interleave_low>(Floats{} + ue8m0_value(bytes[0]), Floats{} + ue8m0_value(bytes[1]));
    }
  }

  [[nodiscard]] Floats weights(int first_word, int row, int column) const {
    const Words words = pair_words(codes_, pair_idx_, first_word);
    const Words magnitudes = words_of_row(words, words >> 16, row) >> 4 * column & 0x007;
    const Words signs = words_of_row(words, words << 4, row) << (24 - 8 * column) >> 20 & 0x800;
    return e2m1_values(bits_as<Halves>(magnitudes | signs), 0) * two_to_the(kE2m1Shift) * scales_[row];
  }

 private:
  const std::array<LaneWords, kWarpLanes>& codes_;
  int pair_idx_;
  Floats scales_[2];
};

// Integers' stored scales are for subnormal codes. This is the difference, in two BF16 numbers.
constexpr uint32_t kIntegerScaleExcess = (133 << 7) * 0x00010001;

// Consecutive words of four-bit codes belong to steps 0 to 3. Two columns of eight-bit ones make a group.
template <class Weights>
class IntegerDecoder {
 public:
  IntegerDecoder(const typename Weights::Atom& atom, int pair_idx) : atom_(atom), pair_idx_(pair_idx) {}

  [[nodiscard]] Floats weights(int first_word, int row, int column) const {
    constexpr int kBits = Weights::kBitsPerCode;
    const auto of_words = [&](auto unpack) {
      const auto of_step = [&](int step) { return Words{} + unpack(atom_.scales[pair_idx_], step); };
      if constexpr (kBits == 8 || Weights::kAtomGroups == 1) return of_step(column);
      return shuffle<two_of_each<0, 1>>(of_step(0), of_step(2));
    };
    const Words scales = of_words(Weights::unpack_scales) - kIntegerScaleExcess;
    const Words zeros = of_words(Weights::unpack_zeros) >> 16 * row & 0xFF;
    const int bit = (column / 2 * 2 + row) * kBits;
    const Words words = pair_words(atom_.codes[bit / 16], pair_idx_, first_word);
    return integer_values(words >> (column % 2 * 16 + bit % 16) & ((1 << kBits) - 1), zeros) *
           (row == 0 ? low_bf16(scales) : high_bf16(scales));
  }

 private:
  const typename Weights::Atom& atom_;
  int pair_idx_;
};

// Its words lie as those of Mxfp4AsFp8Decoder do.
class Int4AsFp8Decoder {
 public:
  Int4AsFp8Decoder(const Int4AsFp8::Atom& atom, int pair_idx, int slice_idx)
      : codes_(atom.codes[slice_idx]), pair_idx_(pair_idx) {
    const Int4AsFp8::Groups& groups = atom.groups[pair_idx];
    const int step = 2 * slice_idx;
    for (int row = 0; row < 2; ++row) {
      zeros_[row] =
          shuffle<interleave_low>(Words{} + groups.zero(row, step), Words{} + groups.zero(row, step + 1));
      scales_[row] = kE4m3Min * shuffle<interleave_low>(Floats{} + groups.scale(row, step),
                                                        Floats{} + groups.scale(row, step + 1));
    }
  }

  [[nodiscard]] Floats weights(int first_word, int row, int column) const {
    const Words words = pair_words(codes_, pair_idx_, first_word);
    return integer_values(words_of_row(words, words >> 4, row) >> 8 * column & 15, zeros_[row]) *
           scales_[row];
  }

 private:
  const std::array<LaneWords, kWarpLanes>& codes_;
  int pair_idx_;
  Words zeros_[2];
  Floats scales_[2];
};

// For the packings of format/block_scaled.h. Each four words of a row come from one of a warp's lanes:
//
//   word of the four    0        1        2        3
//   FP4   half          0        1        0        1
//         weights       0 4 1 5  0 4 1 5  2 6 3 7  2 6 3 7     of the lane's eight, by column
//   FP8   half          0        0        1        1
//         weights       0 2 4 6  1 3 5 7  0 2 4 6  1 3 5 7
template <class Weights>
class DealtDecoder {
 public:
  DealtDecoder(const typename Weights::Atom& atom, int pair_idx)
      : atom_(atom), pair_idx_(pair_idx), scale_bytes_(load<ScaleBytes>(&atom.scales[2 * pair_idx])) {}

  [[nodiscard]] Floats weights(int first_word, int row, int column) const {
    return codes(first_word, row, column) * scales(first_word, row);
  }

 private:
  static constexpr bool kIsFp4 = Weights::kRowWords == 1;
  // Codes decode to their value x 2^-kShift, and scales undo that. Both are then normal.
  static constexpr int kShift = kIsFp4 ? kE2m1Shift : kE4m3Shift;
  using ScaleBytes = std::conditional_t<Weights::kRowScales == 4, uint64_t, uint32_t>;  // Of both rows.

  [[nodiscard]] Floats codes(int first_word, int row, int column) const {
    const Words first = pair_words(atom_.codes[0], pair_idx_, first_word);
    if constexpr (kIsFp4) {
      // Of a byte's two copies, the low one gives a code's magnitude, and the high one its sign.
      const Halves copies = row == 0 ? bytes_of_row_twice<0>(first) : bytes_of_row_twice<1>(first);
      return e2m1_values(copies >> (column / 2 * 4) & 0x0807, column % 2);
    } else {
      const Words second = pair_words(atom_.codes[1], pair_idx_, first_word);
      return e4m3_byte_values<kShift>(words_of_row(first, second, row), column);
    }
  }

  [[nodiscard]] Floats scales(int first_word, int row) const {
    if constexpr (Weights::kFormat == Format::kNvfp4) {
      // Four lanes take both halves of both rows. Words 0 to 7 have a half's first block, and 8 to 15 its
      // second.
      constexpr int kGain = kShift - std::countr_zero(static_cast<uint32_t>(Weights::kDecodeFactor));
      const auto rows = bits_as<Words>(DoubleWords{} + scale_bytes_);
      const Words halves = shuffle<interleave_low>(rows, rows >> 16);
      const Words fields =
          first_word < 8 ? shuffle<eight_of_first>(halves << 20, halves << 12) : halves << 12;
      const Floats both = widen<4, kGain>(fields & 0x07F00000);
      return row == 0 ? shuffle<two_of_each<0, 1>>(both, both) : shuffle<two_of_each<2, 1>>(both, both);
    } else {
      const Words first = Words{} + scale_bytes_, second = first >> 8;
      const Words bytes =
          kIsFp4 ? shuffle<interleave_low>(first, second) : shuffle<two_of_each<0, 1>>(first, second);
      const Words both = ((bytes & 0x00FF00FF) + kShift * 0x00010001) << 7;
      return row == 0 ? low_bf16(both) : high_bf16(both);
    }
  }

  const typename Weights::Atom& atom_;
  int pair_idx_;
  ScaleBytes scale_bytes_;
};

template <Packing kPacking>
class RowDecoder {
 public:
  RowDecoder(const std::byte* even, const std::byte* odd) : rows_{even, odd} {}

  [[nodiscard]] Floats weights(int first_word, int row, int column) const {
    if constexpr (kPacking == Packing::kBf16) {
      const auto words = load<Words>(rows_[row] + (column / 2 * kSliceWords + first_word) * sizeof(uint32_t));
      return column % 2 == 0 ? low_bf16(words) : high_bf16(words);
    } else {
      return fp16_values(rows_[row] + (column * kSliceWords + first_word) * sizeof(uint16_t));
    }
  }

 private:
  const std::byte* rows_[2];
};

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
