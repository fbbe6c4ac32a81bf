// NVFP4: E2M1 codes, an E4M3 scale for every 16 weights along K, and an FP32 scale for the matrix.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "format/codes.h"
#include "format/layout.h"
#include "format/policy.h"
#include "format/scalars.h"

namespace moesaic {

struct Nvfp4 : E2m1Codes {
  static constexpr Packing kPacking = Packing::kNvfp4;
  static constexpr PackingTraits kTraits{};
  static constexpr int kWeightsPerScale = 16;

  // The definition of the format, less the global scale. Tests hold packing and decoding to it.
  static constexpr float value(uint32_t code, uint32_t scale) { return e2m1_value(code) * e4m3_value(scale); }

  struct alignas(8) LaneScales : std::array<uint32_t, kAtomSteps / 2> {};  // A word for every two steps.
  struct alignas(16) Atom {
    AtomCodes codes;
    std::array<LaneScales, kStripRows / 2> scales;  // The four lanes that hold two rows share theirs.
  };

  // Scales decode to their value x 2^119. The product with a code is exact in BF16, and too small by this.
  static constexpr float kDecodeFactor = 0x1p7F;

  // As a BF16 number, scale x 2^119 is 0111 eeeee mmm 0000 for every positive E4M3 value, subnormals
  // included, so the middle byte is all that is stored. Zero has no such form: its block is stored
  // with zero codes. A word holds the even and odd rows' scales for two steps, the second rotated:
  //   bit   31..28  27..20  19..12  11..4  3..0
  //         odd'    odd     even'   even   odd'
  static constexpr uint32_t pack_scales(uint32_t even_scale, uint32_t odd_scale, int step) {
    const auto bits = [](uint32_t scale) {
      return std::bit_cast<uint32_t>(e4m3_value(scale) * 0x1p119F) >> 16;
    };
    const uint32_t pair = (bits(even_scale) | bits(odd_scale) << 16) & kScaleBits;
    return step % 2 == 0 ? pair : rotate_right(pair, 24);
  }
  // As BF16 numbers: the even row's scale in the low half, and the odd row's in the high half.
  static constexpr uint32_t unpack_scales(const LaneScales& words, int step) {
    const uint32_t word = words[step / 2];
    return and_or(step % 2 == 0 ? word : rotate_right(word, 8), kScaleBits, 0x70007000);
  }

  static constexpr void pack(const RowOfAtom& row, Atom& atom) {
    std::array<bool, kAtomSteps> is_zero{};
    for (int step = 0; step < kAtomSteps; ++step) {
      const uint32_t scale = row.has(step * kStepK) ? row.scale_byte(step * kStepK) & 0x7F : 0;
      is_zero[step] = scale == 0;
      atom.scales[row.pair_idx()][step / 2] |=
          pack_scales(row.is_odd() ? 0 : scale, row.is_odd() ? scale : 0, step);
    }
    add_codes<E2m1Codes>(row, atom.codes, is_zero);
  }

  static constexpr uint32_t kScaleBits = 0x0FF00FF0;
};
static_assert(sizeof(Nvfp4::Atom) == kStripRows * kAtomK * 9 / 16, "Packing adds no byte.");

}  // namespace moesaic
