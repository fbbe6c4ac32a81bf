// NVFP4, MXFP4 and MXFP8 for rounded inputs: codes and scales as SM120's block-scaled MMAs take them.
//
// An atom is two *halves* of 32 weights along K. Of each half, lane 4g + t holds the weights 8t to 8t + 7
// of rows 2g and 2g + 1. The other engines decode those same eight to BF16, and the order of K within a
// half is whatever falls out. Tokens that meet these weights are stored to match: see dealt_column().
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "format/codes.h"
#include "format/layout.h"
#include "format/policy.h"
#include "moesaic/formats.h"

namespace moesaic {

constexpr int kHalfK = kAtomK / 2;

// Eight neighbouring numbers are dealt out, like cards, to as many words as they fill: one for FP4, two
// for FP8, and four for BF16. Word w of lane t is word 4w + t of the half. This is where number k lands.
constexpr int dealt_column(int k, int num_words) {
  const int word = k % num_words * 4 + k % kHalfK / 8;
  return k / kHalfK * kHalfK + word * (8 / num_words) + k % 8 / num_words;
}

// Word 2h + p of a lane has half h of its row p.
struct DealtE2m1 {
  static constexpr int kCodeShift = E2m1Codes::kCodeShift;
  static constexpr int kRowWords = 1;  // For a lane's eight weights.
  using AtomCodes = LaneWordsOfAtom<kRowWords>;
  using LaneCodes = std::array<LaneWords, kRowWords>;

  // Weights j and j + 4 of the eight, as BF16 numbers too small by 2^kCodeShift. The product puts one
  // copy of each code where its sign belongs, and another where its magnitude does.
  static constexpr uint32_t pair(const LaneCodes& codes, int half, int parity, int j) {
    const uint32_t word = codes[0][2 * half + parity] >> j / 2 * 8;
    return (j % 2 == 0 ? (word & 0x000F000F) * 0x1040 : (word & 0x00F000F0) * 0x104) & E2m1Codes::kCodeBits;
  }
};

// Word 2e + p of a lane's half has the even (e = 0) or the odd weights of its row p.
struct DealtE4m3 {
  static constexpr int kCodeShift = E4m3Codes::kCodeShift;
  static constexpr int kRowWords = 2;
  using AtomCodes = LaneWordsOfAtom<kRowWords>;
  using LaneCodes = std::array<LaneWords, kRowWords>;

  static constexpr uint32_t pair(const LaneCodes& codes, int half, int parity, int j) {
    const uint32_t word = codes[half][j % 2 * 2 + parity] << (j < 2 ? 8 : 0);
    return (word & 0x80008000) | (word >> 4 & 0x07F007F0);
  }
};

template <class Codes, Packing kPackingName, Format kFormatName, InputFormat kInputName, Operand kOperand>
struct BlockScaled : Codes {
  static constexpr Packing kPacking = kPackingName;
  static constexpr PackingTraits kTraits{.block_scaled_operand = kOperand, .takes_rounded_inputs = true};
  static constexpr Format kFormat = kFormatName;
  static constexpr InputFormat kInputFormat = kInputName;
  static constexpr int kWeightsPerScale = kFormat == Format::kNvfp4 ? 16 : 32;
  static constexpr int kRowScales = kAtomK / kWeightsPerScale;

  // NVFP4's scales are the checkpoint's bytes. MX's are those less the matrix's share, as in format/mx.h,
  // and from 0 to kMaxScaleByte.
  static constexpr int kMaxScaleByte = 254 - Codes::kCodeShift;
  using RowScaleBits = std::conditional_t<kRowScales == 4, uint32_t, uint16_t>;
  struct alignas(kRowScales) RowScales : std::array<uint8_t, kRowScales> {};
  struct alignas(16) Atom {
    typename Codes::AtomCodes codes;
    std::array<RowScales, kStripRows> scales;
  };

  // A lane's share of an atom, as the block-scaled MMAs take it: one fragment beside FP4 tokens, and one
  // for each half beside FP8 ones. Of four lanes, only the first two have their scales read.
  struct MmaOperands {
    std::array<Fragment, 2> codes;
    uint32_t scales;
  };
  static constexpr MmaOperands mma_operands(const Atom& atom, int lane) {
    const uint32_t scales = std::bit_cast<RowScaleBits>(atom.scales[lane / 4 * 2 + lane % 2]);
    const LaneWords first = atom.codes.front()[lane], second = atom.codes.back()[lane];
    if constexpr (kPacking == Packing::kMxfp4ForFp8) {
      const auto spread = [](uint32_t even_row, uint32_t odd_row) {  // A code to a byte, in its bits 5 to 2.
        constexpr uint32_t kBits = 0x3C3C3C3C;
        return Fragment{even_row << 2 & kBits, odd_row << 2 & kBits, even_row >> 2 & kBits,
                        odd_row >> 2 & kBits};
      };
      return {{spread(first[0], first[1]), spread(first[2], first[3])}, scales};
    }
    return {{first, second}, scales};
  }

  // Of weights decoded to BF16, as in format/nvfp4.h. The block-scaled MMAs need none.
  static constexpr float kDecodeFactor = kFormat == Format::kNvfp4 ? 0x1p7F : 1;

  // The checks leave only blocks of zeros above the range of an MX byte, and below it only weights too small
  // for BF16. Those would grow under the least scale that can be stored, so their block stays zero.
  static constexpr void pack(const RowOfAtom& row, Atom& atom) {
    for (int first_k = 0; first_k < kAtomK && row.has(first_k); first_k += kWeightsPerScale) {
      const int byte = kFormat == Format::kNvfp4 ? row.scale_byte(first_k) & 0x7F
                                                 : std::min(row.scale_byte(first_k), int{kMaxScaleByte});
      if (byte < 0) continue;
      atom.scales[row.idx()][first_k / kWeightsPerScale] = static_cast<uint8_t>(byte);
      for (int k = first_k; k < first_k + kWeightsPerScale; k += 8) deal_eight(row, k, atom.codes);
    }
  }

 private:
  // Gives the eight weights from `first_k` on to their lane.
  static constexpr void deal_eight(const RowOfAtom& row, int first_k, typename Codes::AtomCodes& atom_codes) {
    const int half = first_k / kHalfK, lane = row.first_lane() + first_k % kHalfK / 8, parity = row.idx() % 2;
    uint32_t evens = 0, odds = 0;  // A code in each byte.
    for (int idx = 0; idx < 4; ++idx) {
      const auto [even, odd] = row.code_pair<4 * Codes::kRowWords>(first_k + 2 * idx);
      evens |= even << 8 * idx;
      odds |= odd << 8 * idx;
    }
    if constexpr (Codes::kRowWords == 1) {
      atom_codes[0][lane][2 * half + parity] = evens | odds << 4;
    } else {
      atom_codes[half][lane][parity] = evens;
      atom_codes[half][lane][2 + parity] = odds;
    }
  }
};

using Nvfp4ForFp4 =
    BlockScaled<DealtE2m1, Packing::kNvfp4ForFp4, Format::kNvfp4, InputFormat::kNvfp4, Operand::kNvfp4>;
using Mxfp4ForFp4 =
    BlockScaled<DealtE2m1, Packing::kMxfp4ForFp4, Format::kMxfp4, InputFormat::kMxfp4, Operand::kMxfp4>;
using Mxfp4ForFp8 =
    BlockScaled<DealtE2m1, Packing::kMxfp4ForFp8, Format::kMxfp4, InputFormat::kMxfp8, Operand::kMxfp8>;
using Mxfp8ForFp8 =
    BlockScaled<DealtE4m3, Packing::kMxfp8ForFp8, Format::kMxfp8, InputFormat::kMxfp8, Operand::kMxfp8>;

}  // namespace moesaic
