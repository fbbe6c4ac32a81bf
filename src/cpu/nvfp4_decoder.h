// Decodes NVFP4 atoms to FP32, a vector of words at a time.
#pragma once

#include "cpu/strip.h"
#include "cpu/vectors.h"
#include "format/nvfp4.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

// Reads one pair of an atom's rows. It is Nvfp4::unpack_codes and unpack_scales on vectors.
class Nvfp4Decoder {
 public:
  using Atom = Nvfp4::Atom;

  // Weights are exact, and too small by this factor.
  static constexpr float kDecodeFactor = Nvfp4::kDecodeFactor / 2;

  Nvfp4Decoder(const Atom& atom, int pair_idx) : codes_(&atom.codes[pair_idx * kPairWords / kAtomSteps]) {
    // Consecutive words of codes belong to steps 0 to 3, and the odd steps' scales are the rotated ones.
    const auto words = bits_as<Words>(DoubleWords{} + load<uint64_t>(&atom.scales[pair_idx]));
    const Words scales = (shuffle<interleave_low>(words, rotate_right(words, 8)) & 0x0FF00FF0) | 0x70007000;
    scales_[0] = low_bf16(scales);
    scales_[1] = high_bf16(scales);
  }

  // The weights of the pair's row 0 or 1 in one column of the kLanes words from `first_word` on.
  [[nodiscard]] Floats weights(int first_word, int row, int column) const {
    const Words codes =
        normalize(unpack(load<Words>(codes_ + first_word / kAtomSteps), column / 2 * 2 + row));
    return (column % 2 == 0 ? low_bf16(codes) : high_bf16(codes)) * scales_[row];
  }

 private:
  static constexpr uint32_t kCodeBits = 0x81C081C0, kMagnitudeBits = 0x01C001C0,
                            kTopMagnitudeBits = 0x01000100;

  static Words unpack(Words words, int reg) {
    switch (reg) {
      case 0: return words & kCodeBits;
      case 1: return words << 6 & kCodeBits;
      case 2: return rotate_right(words, 4) & kCodeBits;
      default: return (words << 2 & (kCodeBits ^ kTopMagnitudeBits)) | (words >> 6 & kTopMagnitudeBits);
    }
  }

  // The code for 0.5 unpacks to a subnormal, which an Intel core multiplies very slowly.
  // Doubling makes it normal, and on the bits that is adding min(magnitude, 0x80):
  //   value       0   0.5   1     1.5   ...  6
  //   unpacked    0   0x40  0x80  0xC0       0x1C0
  //   doubled     0   0x80  0x100 0x140      0x240
  static Words normalize(Words codes) {
    const auto magnitudes = bits_as<Halves>(codes & kMagnitudeBits);
    const Halves one = Halves{} + 0x80;
    return codes + bits_as<Words>(magnitudes > one ? one : magnitudes);
  }

  const Nvfp4::LaneCodes* codes_;
  Floats scales_[2];
};

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
