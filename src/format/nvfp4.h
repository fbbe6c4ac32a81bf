// NVFP4: E2M1 codes, an E4M3 scale for every 16 weights along K, and an FP32 scale for the matrix.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "format/layout.h"
#include "format/scalars.h"

namespace moesaic {

struct Nvfp4 {
  static constexpr int kWeightsPerScale = 16;

  // The definition of the format, less the global scale. Tests hold packing and decoding to it.
  static constexpr float value(uint32_t code, uint32_t scale) { return e2m1_value(code) * e4m3_value(scale); }

  // A word of codes for each step, and of scales for every two. Aligned, each is a single load.
  struct alignas(16) LaneCodes : std::array<uint32_t, kAtomSteps> {};
  struct alignas(8) LaneScales : std::array<uint32_t, kAtomSteps / 2> {};
  struct alignas(16) Atom {
    std::array<LaneCodes, kWarpLanes> codes;
    std::array<LaneScales, kStripRows / 2> scales;  // The four lanes that hold two rows share theirs.
  };

  // Codes decode to their value x 2^-126, and scales to theirs x 2^119. The product is exact in BF16,
  // and too small by this factor.
  static constexpr float kDecodeFactor = 0x1p7F;

  // A code with its sign at BF16 bit 15 and its magnitude at bits 8..6 is its value x 2^-126.
  static constexpr uint32_t code_as_bf16(uint32_t code) { return (code & 8) << 12 | (code & 7) << 6; }

  // Each half of a word holds four codes (capitals are signs), and nine operations sort them out:
  //   bit  15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
  //         A  d  D  c  c  c  B  a  a  a  d  d  C  b  b  b     C belongs to the other half's c.
  static constexpr uint32_t pack_codes(const Fragment& pairs) {
    return pairs[0] | pairs[1] >> 6 | rotate_right(pairs[2], 28) | (pairs[3] & ~kTopMagnitudeBits) >> 2 |
           (pairs[3] & kTopMagnitudeBits) << 6;
  }
  static constexpr Fragment unpack_codes(uint32_t word) {
    return {word & kCodeBits, word << 6 & kCodeBits, rotate_right(word, 4) & kCodeBits,
            (word << 2 & (kCodeBits ^ kTopMagnitudeBits)) | (word >> 6 & kTopMagnitudeBits)};
  }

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
  // The even row's scale in the low half, and the odd row's in the high half.
  static constexpr uint32_t unpack_scales(uint32_t word, int step) {
    return and_or(step % 2 == 0 ? word : rotate_right(word, 8), kScaleBits, 0x70007000);
  }

 private:
  static constexpr uint32_t kCodeBits = 0x81C081C0, kTopMagnitudeBits = 0x01000100, kScaleBits = 0x0FF00FF0;

  static constexpr uint32_t rotate_right(uint32_t word, int bits) {
    return word >> bits | word << (32 - bits);
  }
};
static_assert(sizeof(Nvfp4::Atom) == kStripRows * kAtomK * 9 / 16, "Packing adds no byte.");

}  // namespace moesaic
