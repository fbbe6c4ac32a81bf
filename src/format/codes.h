// FP4 and FP8 codes, stored so that masks and shifts make pairs of BF16 numbers of them.
//
// A code whose sign is put at bit 15 of a BF16 number, and whose exponent at the low end of that number's,
// is its value x 2^-kCodeShift, subnormals included. Multiplying by the block's scale undoes the shift.
#pragma once

#include <array>
#include <cstdint>

#include "format/layout.h"
#include "format/row_of_atom.h"

namespace moesaic {

constexpr uint32_t rotate_right(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

struct alignas(16) LaneWords : std::array<uint32_t, 4> {};  // Aligned, so that it is a single load.

// Word w of a lane is atom_codes[w / 4][lane][w % 4]: a warp's loads then have no bank conflicts.
template <int kStepWords>
using LaneWordsOfAtom = std::array<std::array<LaneWords, kWarpLanes>, kStepWords>;

struct E2m1Codes {
  static constexpr int kBitsPerCode = 4;
  static constexpr int kCodeShift = 126;
  static constexpr int kStepWords = 1;  // Step s is words s x kStepWords and on.
  using StepWords = std::array<uint32_t, kStepWords>;
  using AtomCodes = LaneWordsOfAtom<kStepWords>;

  static constexpr uint32_t code_as_bf16(uint32_t code) { return (code & 8) << 12 | (code & 7) << 6; }

  // Each half of a word holds four codes (capitals are signs), and nine operations sort them out:
  //   bit  15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
  //         A  d  D  c  c  c  B  a  a  a  d  d  C  b  b  b     C belongs to the other half's c.
  static constexpr StepWords pack_codes(const Fragment& pairs) {
    return {pairs[0] | pairs[1] >> 6 | rotate_right(pairs[2], 28) | (pairs[3] & ~kTopMagnitudeBits) >> 2 |
            (pairs[3] & kTopMagnitudeBits) << 6};
  }
  static constexpr Fragment unpack_codes(const StepWords& words) {
    const uint32_t word = words[0];
    return {word & kCodeBits, word << 6 & kCodeBits, rotate_right(word, 4) & kCodeBits,
            (word << 2 & (kCodeBits ^ kTopMagnitudeBits)) | (word >> 6 & kTopMagnitudeBits)};
  }

  static constexpr uint32_t kCodeBits = 0x81C081C0, kTopMagnitudeBits = 0x01000100;
};

struct E4m3Codes {
  static constexpr int kBitsPerCode = 8;
  static constexpr int kCodeShift = 120;
  static constexpr int kStepWords = 2;
  using StepWords = std::array<uint32_t, kStepWords>;
  using AtomCodes = LaneWordsOfAtom<kStepWords>;

  // The code is not NaN: packing refuses those.
  static constexpr uint32_t code_as_bf16(uint32_t code) { return (code & 0x80) << 8 | (code & 0x7F) << 4; }

  // Each half of a word holds two codes, the even row's a and the odd row's b, in five operations:
  //   bit  15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
  //         A  b  b  b  B  a  a  a  a  a  a  a  b  b  b  b
  static constexpr StepWords pack_codes(const Fragment& pairs) {
    const auto word = [](uint32_t a, uint32_t b) { return a | (b & ~kTopBits) >> 4 | (b & kTopBits) << 4; };
    return {word(pairs[0], pairs[1]), word(pairs[2], pairs[3])};
  }
  static constexpr Fragment unpack_codes(const StepWords& words) {
    const auto b = [](uint32_t word) {
      return (word << 4 & (kCodeBits ^ kTopBits)) | (word >> 4 & kTopBits);
    };
    return {words[0] & kCodeBits, b(words[0]), words[1] & kCodeBits, b(words[1])};
  }

  static constexpr uint32_t kCodeBits = 0x87F087F0, kTopBits = 0x07000700;
};

// ORs in a row's codes, but for the steps that are to stay zero.
template <class Codes>
constexpr void add_codes(const RowOfAtom& row, typename Codes::AtomCodes& atom_codes,
                         std::array<bool, kAtomSteps> is_zero = {}) {
  for (int lane = row.first_lane(); lane < row.first_lane() + RowOfAtom::kLanes; ++lane) {
    for (int step = 0; step < kAtomSteps; ++step) {
      if (is_zero[step]) continue;
      const auto pair = [&](int reg) {
        const auto [low, high] = row.code_pair<Codes::kBitsPerCode>(atom_position(lane, step, reg, 0).k);
        return Codes::code_as_bf16(low) | Codes::code_as_bf16(high) << 16;
      };
      const auto words = Codes::pack_codes(row.is_odd() ? Fragment{0, pair(1), 0, pair(3)}
                                                        : Fragment{pair(0), 0, pair(2), 0});
      for (int idx = 0; idx < Codes::kStepWords; ++idx) {
        const int word_idx = step * Codes::kStepWords + idx;
        atom_codes[word_idx / 4][lane][word_idx % 4] |= words[idx];
      }
    }
  }
}

}  // namespace moesaic
