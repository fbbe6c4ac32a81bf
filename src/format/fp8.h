// FP8 with floating-point scales: by 128 x 128 block, by channel, or by tensor.
//
// Such a scale times a code is not exact in BF16, so each atom's products are summed apart, and the sum is
// scaled in FP32. An atom never crosses a block. The scales of channels and tensors are applied once, at
// the end, and their AtomScales are 1.
#pragma once

#include <cstdint>

#include "format/codes.h"
#include "format/layout.h"
#include "format/policy.h"

namespace moesaic {

// For 16-bit tokens.
struct Fp8 : E4m3Codes {
  static constexpr Packing kPacking = Packing::kFp8;
  static constexpr PackingTraits kTraits{.has_atom_scales = true};
  static constexpr float kDecodeFactor = 1;
  struct alignas(16) Atom {
    AtomCodes codes;
  };

  // All that a code is multiplied by in BF16 is 2^kCodeShift, which takes no storing.
  struct LaneScales {};
  static constexpr uint32_t unpack_scales(LaneScales /*none*/, int /*step*/) {
    return (127 + kCodeShift) * 0x00800080;
  }

  static constexpr void pack(const RowOfAtom& row, Atom& atom) { add_codes<E4m3Codes>(row, atom.codes); }
};

// For FP8 tokens, on the FP8 tensor cores. An atom has 128 of K, and its codes are as they were:
// byte i of codes[step][lane][reg] is the one at atom_position<4>(lane, step, reg, i).
struct Fp8ForFp8 {
  static constexpr Packing kPacking = Packing::kFp8ForFp8;
  static constexpr PackingTraits kTraits{
      .operand = Operand::kE4m3, .takes_rounded_inputs = true, .has_atom_scales = true};
  static constexpr float kDecodeFactor = 1;
  struct alignas(16) Atom {
    LaneWordsOfAtom<kAtomSteps> codes;
  };

  static constexpr void pack(const RowOfAtom& row, Atom& atom) {
    for (int lane = row.first_lane(); lane < row.first_lane() + RowOfAtom::kLanes; ++lane) {
      for (int step = 0; step < kAtomSteps; ++step) {
        for (int reg = row.is_odd() ? 1 : 0; reg < 4; reg += 2) {
          const int k = atom_position<4>(lane, step, reg, 0).k;
          const auto low = row.code_pair<8>(k), high = row.code_pair<8>(k + 2);
          atom.codes[step][lane][reg] = low[0] | low[1] << 8 | high[0] << 16 | high[1] << 24;
        }
      }
    }
  }
};

}  // namespace moesaic
