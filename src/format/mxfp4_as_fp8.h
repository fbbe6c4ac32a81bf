// MXFP4 for FP8 tokens: codes times their scales become E4M3, for the FP8 tensor cores.
//
// E4M3 holds every code times 2^-5 to 2^6 exactly. So packing moves each row's scales into that range, and
// leaves the power of two that it took out in the row's FP32 scale. Where a row's scales span more, its
// matrix is irregular: kernels then multiply the bare codes, and scale each block's sums in FP32.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "format/codes.h"
#include "format/layout.h"
#include "format/long_sums.h"
#include "format/policy.h"
#include "format/scalars.h"

namespace moesaic {

struct E2m1AsE4m3 {
  static constexpr int kWeightsPerScale = 32;  // A step's K.
  static constexpr int kLeastByte = 127 - 5, kMostByte = 127 + 6;
  static constexpr float kDecodeFactor = 1;

  // Word 2s + p of codes[h] has step 2h + s of the lane's row p. Of that step, lane 4g + t holds the weights
  // 4t to 4t + 3 (a to d) and those 16 further on (e to h). Capitals are signs:
  //   nibble   7     6     5     4     3     2     1     0
  //            Dhhh  Hggg  Cfff  Geee  Bddd  Fccc  Abbb  Eaaa
  struct alignas(8) PairScales : std::array<std::array<uint8_t, kAtomSteps>, 2> {};  // UE8M0, [row][step].
  struct alignas(16) Atom {
    LaneWordsOfAtom<2> codes;
    std::array<PairScales, kStripRows / 2> scales;
  };

  static constexpr uint32_t pack_code(uint32_t code, int idx) {
    return (code & 7) << 4 * idx | (code >> 3) << (idx % 4 * 8 + (idx < 4 ? 7 : 3));
  }
  static constexpr uint32_t unpack_code(uint32_t word, int idx) {
    return (word >> 4 * idx & 7) | (word >> (idx % 4 * 8 + (idx < 4 ? 7 : 3)) & 1) << 3;
  }

  // The E4M3 bytes of a word's weights: a to d, and e to h. Its magnitudes index a table of eight bytes, in
  // which the scale has been added to each exponent. `scale_byte` is in the range, or the codes are zeros.
  static constexpr std::array<uint32_t, 2> as_e4m3(uint32_t word, uint32_t scale_byte) {
    const uint32_t low = (scale_byte - kLeastByte) * 0x08080800 + 0x14100800;
    const uint32_t high = (scale_byte - kLeastByte) * 0x08080808 + 0x24201C18;
    const uint32_t magnitudes = word & 0x77777777;
    return {and_or(word, 0x80808080, pick_bytes(low, high, magnitudes)),
            and_or(word << 4, 0x80808080, pick_bytes(low, high, magnitudes >> 16))};
  }

  static constexpr BareStep bare_step(const Atom& atom, int lane, int step) {
    const auto row = [&](int parity) {
      return as_e4m3(atom.codes[step / 2][lane][step % 2 * 2 + parity], 127);
    };
    const auto scale = [&](int parity) { return ue8m0_value(atom.scales[lane / 4][parity][step]); };
    const auto even = row(0), odd = row(1);
    return {{even[0], odd[0], even[1], odd[1]}, scale(0), scale(1)};
  }

  static constexpr void pack(const RowOfAtom& row, Atom& atom) {
    for (int step = 0; step < kAtomSteps && row.has(step * kWeightsPerScale); ++step) {
      atom.scales[row.pair_idx()][row.idx() % 2][step] =
          static_cast<uint8_t>(row.scale_byte(step * kWeightsPerScale));
      for (int lane = row.first_lane(); lane < row.first_lane() + RowOfAtom::kLanes; ++lane) {
        uint32_t word = 0;
        for (int idx = 0; idx < 8; idx += 2) {
          const auto [low, high] = row.code_pair<4>(atom_position<4>(lane, step, idx / 4 * 2, idx % 4).k);
          word |= pack_code(low, idx) | pack_code(high, idx + 1);
        }
        atom.codes[step / 2][lane][step % 2 * 2 + row.idx() % 2] = word;
      }
    }
  }

 protected:
  // Calls visit(its scale's byte, its four words) for each block of a row.
  template <class Visitor>
  static constexpr void for_each_block(const PackedGemm& gemm, int row, Visitor visit) {
    const int pair_idx = row % kStripRows / 2, lane = pair_idx * RowOfAtom::kLanes;
    for (int atom_idx = 0; atom_idx < gemm.layout.num_atoms; ++atom_idx) {
      Atom& atom = gemm.atom<Atom>(row / kStripRows, atom_idx);
      for (int step = 0; step < kAtomSteps; ++step) {
        const auto word = [&](int t) { return atom.codes[step / 2][lane + t][step % 2 * 2 + row % 2]; };
        visit(atom.scales[pair_idx][row % 2][step], Fragment{word(0), word(1), word(2), word(3)});
      }
    }
  }

  // Returns whether the row's scales are now all in the range. Blocks of zeros do not count.
  static constexpr bool move_scales(const PackedGemm& gemm, int row) {
    const auto is_zero = [](const Fragment& words) {
      return ((words[0] | words[1] | words[2] | words[3]) & 0x77777777) == 0;
    };
    int least = 254, most = 0;
    for_each_block(gemm, row, [&](int byte, const Fragment& words) {
      if (!is_zero(words)) least = std::min(least, byte), most = std::max(most, byte);
    });
    // No byte may leave UE8M0, and the row's scale must be a normal number.
    const int shift = std::max({std::min(most - kMostByte, least - 1), most - 254, -126});
    for_each_block(gemm, row, [&](uint8_t& byte, const Fragment& words) {
      byte = static_cast<uint8_t>(is_zero(words) ? kMostByte : byte - shift);
    });
    gemm.at<float>(gemm.layout.row_scales_offset)[row] = two_to_the(shift);
    return least - shift >= kLeastByte && most - shift <= kMostByte;
  }

  static constexpr bool leans_to_one_sign(const PackedGemm& gemm, int row) {
    SignBalance balance;
    for_each_block(gemm, row, [&](int byte, const Fragment& words) {
      for (int idx = 0; idx < kWeightsPerScale; ++idx)
        balance.add(e2m1_value(unpack_code(words[idx / 8], idx % 8)) * two_to_the(byte - 127));
    });
    return balance.leans(gemm.layout.k);
  }
};

// Under kMxfp4AsFp8, each atom's products are summed apart, and take their tokens' scales in FP32. Under
// kMxfp4AsFp8ByRow a token has one scale, and the tensor cores sum all of K.
template <Packing kPackingName>
struct Mxfp4As : E2m1AsE4m3 {
  static constexpr Packing kPacking = kPackingName;
  static constexpr PackingTraits kTraits{.operand = Operand::kE4m3,
                                         .takes_rounded_inputs = true,
                                         .has_row_scales = true,
                                         .sums_all_of_k = kPacking == Packing::kMxfp4AsFp8ByRow,
                                         .decodes_to_fp8 = true,
                                         .layout_version = 2};

  static constexpr void finish_row(const PackedGemm& gemm, int row) {
    if (!move_scales(gemm, row) || (kTraits.sums_all_of_k && leans_to_one_sign(gemm, row)))
      gemm.header().is_irregular = true;
  }
};

using Mxfp4AsFp8 = Mxfp4As<Packing::kMxfp4AsFp8>;
using Mxfp4AsFp8ByRow = Mxfp4As<Packing::kMxfp4AsFp8ByRow>;

}  // namespace moesaic
