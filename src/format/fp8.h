// FP8 with floating-point scales: by 128 x 128 block, by channel, or by tensor.
//
// Such a scale times a code is not exact in BF16, so each atom's products are summed apart, and the sum is
// scaled in FP32. An atom never crosses a block. The scales of channels and tensors are applied once, at
// the end, and their AtomScales are 1.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "format/codes.h"
#include "format/layout.h"
#include "format/long_sums.h"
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

// For FP8 tokens, on the FP8 tensor cores. An atom has 128 of K, as 16 lines: the even rows and then the odd
// ones, with the 128-byte swizzle. A descriptor can name that, and ldmatrix reads it as fragments.
struct Fp8ForFp8 {
  static constexpr Packing kPacking = Packing::kFp8ForFp8;
  static constexpr PackingTraits kTraits{
      .operand = Operand::kE4m3, .takes_rounded_inputs = true, .has_atom_scales = true, .layout_version = 2};
  static constexpr float kDecodeFactor = 1;
  static constexpr int kBlockStrips = 128 / kStripRows;
  struct alignas(16) Atom {
    std::array<uint8_t, std::size_t{kStripRows} * kFp8AtomK> codes;
  };

  static constexpr int offset_of(int row, int k) {
    return swizzled_offset(row % 2 * (kStripRows / 2) + row / 2, k / kVectorBytes) + k % kVectorBytes;
  }

  static constexpr void pack(const RowOfAtom& row, Atom& atom) {
    for (int k = 0; k < kFp8AtomK; k += 4) {
      const auto low = row.code_pair<8>(k), high = row.code_pair<8>(k + 2);
      *static_cast<uint32_t*>(static_cast<void*>(&atom.codes[offset_of(row.idx(), k)])) =
          low[0] | low[1] << 8 | high[0] << 16 | high[1] << 24;
    }
  }

  // A matrix is irregular unless each run of kBlockStrips shares its scales. That happens where a linear
  // layer's part starts inside a block. It needs second sums if it has such scales at all, or if a row leans
  // to one sign.
  static constexpr void finish_row(const PackedGemm& gemm, int row) {
    const int strip_idx = row / kStripRows;
    const auto scale = [&](int strip, int atom_idx) {
      return row % 2 == 0 ? gemm.atom_scales(strip, atom_idx).even : gemm.atom_scales(strip, atom_idx).odd;
    };
    GemmScales& header = gemm.header();
    SignBalance balance;
    bool needs_second_sums = gemm.layout.k > kMaxSummedK;
    for (int atom_idx = 0; atom_idx < gemm.layout.num_atoms; ++atom_idx) {
      const float own = scale(strip_idx, atom_idx);
      if (own != scale(strip_idx / kBlockStrips * kBlockStrips, atom_idx)) header.is_irregular = true;
      needs_second_sums |= own != 1;
      const uint8_t* line = &gemm.atom<Atom>(strip_idx, atom_idx)
                                 .codes[offset_of(row % kStripRows, 0) / kLineBytes * kLineBytes];
      for (int idx = 0; !needs_second_sums && idx < kFp8AtomK; ++idx) balance.add(e4m3_value(line[idx]));
    }
    if ((needs_second_sums || balance.leans(gemm.layout.k)) && !header.needs_second_sums)
      header.needs_second_sums = true;
  }
};

}  // namespace moesaic
