// INT4 and INT8: unsigned codes, with a scale and a zero point for each group along K. A weight is
// (code - zero) x scale.
//
// The least floating-point numbers are evenly spaced: a byte is the BF16 number byte x 2^-133, and a nibble
// the E4M3 number nibble x 2^-9. So a mask decodes a code, and taking the zero point from it is exact.
//
// An atom holds the scales and zero points of its own K, so a longer group's are repeated.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "common/integers.h"
#include "format/codes.h"
#include "format/layout.h"
#include "format/policy.h"
#include "format/scalars.h"

namespace moesaic {

// A group as it is packed. Its scale has no sign, and only the low five bits of a float's exponent. Packing
// has taken the exponent of the matrix's largest scale out of them all, and left it in GemmScales.
template <int kCodeBits, int kMantissaBits = 7>
class IntegerGroup {
 public:
  // The group of weight k, or the last one if the row has ended.
  constexpr IntegerGroup(const RowOfAtom& row, int k) : row_(row) {
    const int place = std::min(k, row.length() - 1);
    const float scale = row.scale(place);
    const int bits = static_cast<int>(round_off(magnitude_bits(scale), 23 - kMantissaBits)) -
                     ((127 - kMaxScaleSpan) << kMantissaBits);
    if (bits < 0) return;
    is_kept_ = true, scale_bits_ = bits;
    flip_ = scale < 0 ? (1 << kCodeBits) - 1 : 0;  // Counting both from the top negates their difference.
    zero_ = row.zero(place) ^ flip_;
  }

  [[nodiscard]] constexpr bool is_kept() const { return is_kept_; }
  [[nodiscard]] constexpr bool is_flipped() const { return flip_ != 0; }
  [[nodiscard]] constexpr uint32_t scale_bits() const { return scale_bits_; }
  [[nodiscard]] constexpr uint32_t zero() const { return zero_; }

  // Of weights k and k + 1, for an even k. Padding is the zero point, and so is all of a group that is too
  // small to keep.
  [[nodiscard]] constexpr std::array<uint32_t, 2> code_pair(int k) const {
    const auto [low, high] = row_.code_pair<kCodeBits>(k);
    return {is_kept_ && row_.has(k) ? low ^ flip_ : zero_,
            is_kept_ && row_.has(k + 1) ? high ^ flip_ : zero_};
  }

 private:
  static constexpr int kMaxScaleSpan = 30;  // With 31, the largest would decode to infinity.

  const RowOfAtom& row_;
  bool is_kept_ = false;
  uint32_t scale_bits_ = 0, zero_ = 0, flip_ = 0;
};

// What the packings for BF16 operands share. Codes and zero points decode to their value x 2^-133, and scales
// to theirs x 2^127.
template <int kCodeBits, int kGroup>
struct IntegersAsBf16 {
  static constexpr int kBitsPerCode = kCodeBits;
  static constexpr int kAtomGroups = kAtomK / kGroup, kGroupSteps = kGroup / kStepK;
  static constexpr PackingTraits kTraits{.least_group = kGroup};
  static constexpr float kDecodeFactor = 0x1p6F;
  static constexpr uint32_t kScaleExponents = 0x70007000;

  // Each half of a word has one code of each of four registers, or of two, in order.
  static constexpr int kStepWords = kCodeBits / 4;
  using StepWords = std::array<uint32_t, kStepWords>;
  using AtomCodes = LaneWordsOfAtom<kStepWords>;

 protected:
  static constexpr void add_group_codes(const RowOfAtom& row, const IntegerGroup<kCodeBits>& group,
                                        int group_idx, AtomCodes& atom_codes) {
    for (int step = group_idx * kGroupSteps; step < (group_idx + 1) * kGroupSteps; ++step) {
      for (int lane = row.first_lane(); lane < row.first_lane() + RowOfAtom::kLanes; ++lane) {
        for (int reg = row.idx() % 2; reg < 4; reg += 2) {
          const auto [low, high] = group.code_pair(atom_position(lane, step, reg, 0).k);
          const int bit = reg * kCodeBits, word_idx = step * kStepWords + bit / 16;
          atom_codes[word_idx / 4][lane][word_idx % 4] |= (low | high << 16) << bit % 16;
        }
      }
    }
  }
};

template <int kGroup, Packing kPackingName>
struct Int4By : IntegersAsBf16<4, kGroup> {
  using Base = IntegersAsBf16<4, kGroup>;
  static constexpr Packing kPacking = kPackingName;

  // A word for each group, with the even row's in its low half, and the odd row's in its high half:
  //   bit  15..12  11..7     6..0
  //        zero    exponent  mantissa
  struct alignas(4 * Base::kAtomGroups) LaneScales : std::array<uint32_t, Base::kAtomGroups> {};
  struct alignas(16) Atom {
    typename Base::AtomCodes codes;
    std::array<LaneScales, kStripRows / 2> scales;  // The four lanes that hold two rows share theirs.
  };

  // The odd row's codes are left a nibble higher, which saves two shifts. They are multiplied by this as the
  // zero point is taken from them.
  static constexpr float kOddCodeFactor = 0x1p-4F;
  static constexpr Fragment unpack_codes(const typename Base::StepWords& words) {
    const uint32_t word = words[0];
    return {word & 0x000F000F, word & 0x00F000F0, word >> 8 & 0x000F000F, word >> 8 & 0x00F000F0};
  }
  // As BF16 numbers: the even row's in the low half, and the odd row's in the high half.
  static constexpr uint32_t unpack_scales(const LaneScales& words, int step) {
    return and_or(words[step / Base::kGroupSteps], 0x0FFF0FFF, Base::kScaleExponents);
  }
  static constexpr uint32_t unpack_zeros(const LaneScales& words, int step) {
    return words[step / Base::kGroupSteps] >> 12 & 0x000F000F;
  }

  // `half` is the bit at which the row's half of a word starts.
  static constexpr void add_group_scale(const IntegerGroup<4>& group, int idx, int half, LaneScales& words) {
    words[idx] |= (group.zero() << 12 | group.scale_bits()) << half;
  }

  static constexpr void pack(const RowOfAtom& row, Atom& atom) {
    for (int idx = 0; idx < Base::kAtomGroups; ++idx) {
      const IntegerGroup<4> group(row, idx * kGroup);
      add_group_scale(group, idx, row.idx() % 2 * 16, atom.scales[row.pair_idx()]);
      Base::add_group_codes(row, group, idx, atom.codes);
    }
  }
};

// Decoding is bound by memory, and a second scale makes an atom 6% larger.
using Int4 = Int4By<64, Packing::kInt4>;
using Int4By32 = Int4By<32, Packing::kInt4By32>;

struct Int8 : IntegersAsBf16<8, 32> {
  static constexpr Packing kPacking = Packing::kInt8;

  struct LaneScales {
    std::array<uint32_t, kAtomGroups> scales;
    uint32_t zeros;  // Each half has a row's, group by group.
  };
  struct alignas(16) Atom {
    AtomCodes codes;
    std::array<LaneScales, kStripRows / 2> scales;
  };

  static constexpr float kOddCodeFactor = 1;
  static constexpr uint32_t byte_of_halves(uint32_t word, int idx) {
    return pick_bytes(word, 0, 0x4240 + idx * 0x0101);
  }
  static constexpr Fragment unpack_codes(const StepWords& words) {
    return {byte_of_halves(words[0], 0), byte_of_halves(words[0], 1), byte_of_halves(words[1], 0),
            byte_of_halves(words[1], 1)};
  }
  static constexpr uint32_t unpack_scales(const LaneScales& words, int step) {
    return words.scales[step / kGroupSteps];
  }
  static constexpr uint32_t unpack_zeros(const LaneScales& words, int step) {
    return byte_of_halves(words.zeros, step / kGroupSteps);
  }

  static constexpr void add_group_scale(const IntegerGroup<8>& group, int idx, int half, LaneScales& words) {
    words.scales[idx] |= (group.scale_bits() | (kScaleExponents & 0xFFFF)) << half;
    words.zeros |= group.zero() << (half + 8 * idx);
  }

  static constexpr void pack(const RowOfAtom& row, Atom& atom) {
    const int half = row.idx() % 2 * 16;
    for (int idx = 0; idx < kAtomGroups; ++idx) {
      const IntegerGroup<8> group(row, idx * kGroupSteps * kStepK);
      add_group_scale(group, idx, half, atom.scales[row.pair_idx()]);
      add_group_codes(row, group, idx, atom.codes);
    }
  }
};

// For FP8 tokens. A code less its zero point is exact in E4M3, and each atom's sums are scaled in FP32. Where
// a row has several groups in one atom, its matrix is irregular: kernels then scale each step's sums.
struct Int4AsFp8 {
  static constexpr Packing kPacking = Packing::kInt4AsFp8;
  static constexpr int kStepWeights = 2 * kStepK;
  static constexpr PackingTraits kTraits{.operand = Operand::kE4m3,
                                         .takes_rounded_inputs = true,
                                         .decodes_to_fp8 = true,
                                         .least_group = kStepWeights};
  static constexpr float kDecodeFactor = 0x1p10F;  // Codes come out x 2^-9, and scales x 2^-1.

  // Of a pair of rows. Each word has the even row's in its low half, and the odd row's in its high half.
  struct Groups {
    std::array<uint32_t, kAtomSteps> scales;  // With eleven bits of mantissa, which hold FP16's.
    uint32_t zeros;                           // A nibble for each step.

    [[nodiscard]] constexpr uint32_t zero(int parity, int step) const {
      return zeros >> (16 * parity + 4 * step) & 15;
    }
    [[nodiscard]] constexpr float scale(int parity, int step) const {
      return std::bit_cast<float>(
          and_or(parity == 0 ? scales[step] << 12 : scales[step] >> 4, 0x0FFFF000, 0x30000000));
    }
    [[nodiscard]] constexpr bool are_one() const {
      return scales[1] == scales[0] && scales[2] == scales[0] && scales[3] == scales[0] &&
             zeros == (zeros & 0x000F000F) * 0x1111;
    }
  };

  // Word 2s + p of codes[h] has step 2h + s of the lane's row p. Its low nibbles are one register's weights,
  // and its high nibbles those 16 further on.
  struct alignas(16) Atom {
    LaneWordsOfAtom<2> codes;
    std::array<Groups, kStripRows / 2> groups;
  };

  // The E4M3 bytes of a word's two registers. 127 + zero - code has its top bit set where the code is less.
  static constexpr std::array<uint32_t, 2> as_e4m3(uint32_t word, uint32_t zero) {
    const uint32_t zeros = zero * 0x01010101;
    const auto less_zeros = [&](uint32_t codes) {
      return and_or(zeros + 0x7F7F7F7F - codes, 0x80808080, byte_distances(codes, zeros));
    };
    return {less_zeros(word & 0x0F0F0F0F), less_zeros(word >> 4 & 0x0F0F0F0F)};
  }

  // Unless the matrix is irregular.
  static constexpr AtomScales atom_scales(const Atom& atom, int pair_idx) {
    return {atom.groups[pair_idx].scale(0, 0), atom.groups[pair_idx].scale(1, 0)};
  }

  static constexpr BareStep bare_step(const Atom& atom, int lane, int step) {
    const Groups& groups = atom.groups[lane / 4];
    const auto row = [&](int parity) {
      return as_e4m3(atom.codes[step / 2][lane][step % 2 * 2 + parity], groups.zero(parity, step));
    };
    const auto even = row(0), odd = row(1);
    return {{even[0], odd[0], even[1], odd[1]}, groups.scale(0, step), groups.scale(1, step)};
  }

  static constexpr void pack(const RowOfAtom& row, Atom& atom) {
    for (int step = 0; step < kAtomSteps; ++step) {
      const IntegerGroup<4, 11> group(row, step * kStepWeights);
      atom.groups[row.pair_idx()].scales[step] |= group.scale_bits() << row.idx() % 2 * 16;
      atom.groups[row.pair_idx()].zeros |= group.zero() << (row.idx() % 2 * 16 + 4 * step);
      for (int lane = row.first_lane(); lane < row.first_lane() + RowOfAtom::kLanes; ++lane) {
        uint32_t word = 0;
        for (int idx = 0; idx < 8; idx += 2) {
          const auto [low, high] = group.code_pair(atom_position<4>(lane, step, idx / 4 * 2, idx % 4).k);
          word |= (low | high << 8) << (idx % 4 * 8 + idx / 4 * 4);
        }
        atom.codes[step / 2][lane][step % 2 * 2 + row.idx() % 2] = word;
      }
    }
  }

  static constexpr void finish_row(const PackedGemm& gemm, int row) {
    if (row % 2 == 1) return;  // The even row has seen both.
    for (int atom_idx = 0; atom_idx < gemm.layout.num_atoms; ++atom_idx) {
      if (gemm.atom<Atom>(row / kStripRows, atom_idx).groups[row % kStripRows / 2].are_one()) continue;
      gemm.header().is_irregular = true;
      return;
    }
  }
};

}  // namespace moesaic
