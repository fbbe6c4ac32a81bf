// How a tile of a GEMM lies in shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/integers.h"
#include "format/layout.h"
#include "format/packings.h"
#include "plan/engines.h"

namespace moesaic {

// Which of an atom's words of scales is a row's. Scale bytes are interleaved, so that one load serves two
// octets.
constexpr int scale_slot(Operand operand, int row) {
  return has_scale_bytes(operand) ? (row & ~15) | (row & 7) << 1 | (row >> 3 & 1) : row;
}

// A stage holds `atoms` atoms' worth of K. Narrow tiles get more of K, so every stage is about as full.
//
//   tokens        [atom][row][token_bytes()], swizzled
//   weights       [strip][atom], or [atom][strip] if they are row-major or named by a descriptor
//   atom scales   [atom][strip]
//   token scales  [atom][scale_slot()]
struct StageShape {
  int strips, token_rows;  // That it has room for.
  int atoms;
  int k_split;        // Part p of the warps takes atoms p, p + k_split, and so on.
  int split_row = 0;  // Or, unless this is zero, a second part takes the rows from here on.

  [[nodiscard]] constexpr int token_atom_bytes(Operand operand) const {
    return token_rows * token_bytes(operand);
  }
  [[nodiscard]] constexpr int scale_atom_bytes(Operand operand) const {
    const int row_multiple = (has_scale_bytes(operand) ? 2 : 1) * kOctetTokens;
    return has_scales(operand) ? round_up(token_rows, row_multiple) * int{sizeof(float)} : 0;
  }
  [[nodiscard]] constexpr int weights_offset(const TileRules& rules) const {
    return atoms * token_atom_bytes(rules.operand);
  }
  [[nodiscard]] constexpr int atom_scales_offset(const TileRules& rules) const {
    return weights_offset(rules) + atoms * strips * rules.atom_bytes;
  }
  [[nodiscard]] constexpr int token_scales_offset(const TileRules& rules) const {
    return atom_scales_offset(rules) +
           (has_atom_scales(rules.packing) ? atoms * strips * int{sizeof(AtomScales)} : 0);
  }
  // At the end, so that what is read beyond a ragged tile lies within its stage.
  [[nodiscard]] constexpr int slack_bytes(const TileRules& rules) const {
    if (rules.read_strips == 0) return 0;
    return (round_up(strips, rules.read_strips) - strips) * rules.atom_bytes + kLineBytes;
  }
  [[nodiscard]] constexpr int bytes(const TileRules& rules) const {
    return token_scales_offset(rules) + atoms * scale_atom_bytes(rules.operand) + slack_bytes(rules);
  }
};

struct TileSize {
  int num_strips, num_tokens, num_atoms;
};

constexpr int token_rows_for(const TileRules& rules, int num_tokens) {
  if (rules.has_tokens_as_rows) return round_up(num_tokens, kWarpgroupTokens);
  return num_tokens < kOctetTokens ? std::max(num_tokens, rules.min_token_rows)
                                   : rules.loop_octets(ceil_div(num_tokens, kOctetTokens)) * kOctetTokens;
}

// If one stage were to hold all of it.
constexpr int bytes_of(const TileRules& rules, TileSize tile) {
  const StageShape shape{.strips = tile.num_strips,
                         .token_rows = token_rows_for(rules, tile.num_tokens),
                         .atoms = tile.num_atoms,
                         .k_split = 1};
  return shape.bytes(rules);
}

// A strip's atoms come by one copy. Four of any size are whole cache lines, which is worth up to 10% on an
// H100.
constexpr int kLineAtoms = 4;

// `shares_k` is whether spare warps may.
constexpr StageShape stage_shape(const TileRules& rules, TileSize tile, int stage_bytes,
                                 bool shares_k = false) {
  const int token_rows = token_rows_for(rules, tile.num_tokens);
  const StageShape one_atom{.strips = tile.num_strips, .token_rows = token_rows, .atoms = 1, .k_split = 1};
  if (rules.has_tokens_as_rows && tile.num_strips == kMaxTileStrips) return one_atom;
  const int slack = one_atom.slack_bytes(rules);
  const int most = std::min(quotient(stage_bytes - slack, one_atom.bytes(rules) - slack), tile.num_atoms);
  // Parts of K must be added up afterwards, which takes longer the more tokens there are.
  const bool splits_tokens =
      rules.splits_tokens && 2 * tile.num_strips <= rules.math_warps && 2 * token_rows > rules.warp_tokens;
  const bool splits_k =
      shares_k && (rules.splits_k_by_warpgroups
                       ? token_rows <= kMaxWarpgroupSplitTokens && 2 * tile.num_strips <= rules.math_warps
                       : rules.splits_k && !splits_tokens);
  const int k_split =
      splits_k ? std::min(quotient(rules.math_warps, rules.strip_warps(tile.num_strips)), most) : 1;
  const bool fills_lines = rules.atom_bytes % kLineBytes != 0 && k_split <= 2 && most >= kLineAtoms;
  const int multiple = fills_lines ? kLineAtoms : k_split;
  return {.strips = tile.num_strips,
          .token_rows = token_rows,
          .atoms = most == tile.num_atoms || multiple == 1 ? most : quotient(most, multiple) * multiple,
          .k_split = k_split,
          .split_row = splits_tokens ? round_up(token_rows / 2, 2 * kOctetTokens) : 0};
}

}  // namespace moesaic
