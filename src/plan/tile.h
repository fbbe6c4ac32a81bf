// What each engine asks of a tile of a GEMM, and how such a tile lies in shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/integers.h"
#include "format/layout.h"
#include "format/packings.h"
#include "moesaic/plan.h"

namespace moesaic {

constexpr int kNumMathWarps = 16;  // Each works on one strip of a tile.
constexpr int kOctetTokens = 8;    // An MMA's N goes in steps of this.
constexpr int kVectorBytes = 16;
constexpr int kLineBytes = 128;  // Of the caches, and across all banks of shared memory.

// The type in which tokens meet the tensor cores. kE4m3 has a float of scale for each token and atom. Those
// after it have a word of scale bytes instead, which the MMA itself applies.
enum class Operand : uint8_t { kBf16, kFp16, kE4m3, kMxfp8, kMxfp4, kNvfp4 };

constexpr bool has_scales(Operand operand) { return operand >= Operand::kE4m3; }
constexpr bool has_scale_bytes(Operand operand) { return operand > Operand::kE4m3; }
constexpr int bits_of(Operand operand) {
  return operand >= Operand::kMxfp4 ? 4 : has_scales(operand) ? 8 : 16;
}

// One token's share of an atom's K.
constexpr int token_bytes(Operand operand) {
  return operand == Operand::kE4m3 ? kFp8AtomK : kAtomK * bits_of(operand) / 8;
}

// Where a vector of a row lies among others of `row_bytes`. For whole lines the swizzle is the one that wgmma
// and the copy engine use. At any length it spares ldmatrix and the loader their bank conflicts.
constexpr int swizzled_offset(int row, int vector_idx, int row_bytes = kLineBytes) {
  const unsigned row_offset = row * row_bytes;
  return static_cast<int>(row_offset +
                          (vector_idx ^ row_offset / kLineBytes % (row_bytes / kVectorBytes)) * kVectorBytes);
}

// Which of an atom's words of scales is a row's. Scale bytes are interleaved, so that one load serves two
// octets.
constexpr int scale_slot(Operand operand, int row) {
  return has_scale_bytes(operand) ? (row & ~15) | (row & 7) << 1 | (row >> 3 & 1) : row;
}

constexpr bool has_engine(Packing packing, Engine engine) {
  return engine != Engine::kBlockScaled || is_block_scaled(packing) || packing == Packing::kFp8ForFp8;
}

constexpr Operand operand_of(Engine engine, Packing packing) {
  if (packing == Packing::kFp8ForFp8) return Operand::kE4m3;
  if (engine != Engine::kBlockScaled) return packing == Packing::kFp16 ? Operand::kFp16 : Operand::kBf16;
  return packing == Packing::kNvfp4ForFp4   ? Operand::kNvfp4
         : packing == Packing::kMxfp4ForFp4 ? Operand::kMxfp4
                                            : Operand::kMxfp8;
}

struct TileRules {
  Packing packing;
  Operand operand;
  int atom_bytes;
  int warp_tokens;  // The most that a warp has accumulators for.
  int strip_multiple;
  int min_token_rows;  // The rows of tokens that a stage has room for, however few there are.
  bool splits_k;       // Whether warps that have no strip of their own may share another's K.
  bool splits_tokens;  // Or, two to a strip, its tokens.

  [[nodiscard]] constexpr int max_tokens() const { return (splits_tokens ? 2 : 1) * warp_tokens; }
};

constexpr int kFullTileTokens = 128;
constexpr int kFewestMaxTokens = 48;  // FP8's with mma: with more, SM120 would have room for only one stage.

// FP32 scales take a second set of accumulators, for an atom's own sums.
constexpr TileRules tile_rules(Engine engine, Packing packing) {
  const bool is_wgmma = engine == Engine::kWgmma;
  const int warp_tokens = is_wgmma ? (has_atom_scales(packing) ? 96 : kFullTileTokens)
                          : engine == Engine::kBlockScaled
                              ? (has_atom_scales(packing) ? 64 : kFullTileTokens)
                              : (packing == Packing::kFp8ForFp8 ? kFewestMaxTokens : 64);
  return {.packing = packing,
          .operand = operand_of(engine, packing),
          .atom_bytes = atom_shape(packing).bytes,
          .warp_tokens = warp_tokens,
          .strip_multiple = is_wgmma ? kWarpgroupStrips : 1,
          .min_token_rows = is_wgmma || is_row_major(packing) ? kOctetTokens : 1,  // Swizzles start aligned.
          .splits_k = !is_wgmma,
          .splits_tokens = engine == Engine::kBlockScaled};
}

// A stage holds `atoms` atoms' worth of K. Narrow tiles get more of K, so every stage is about as full.
//
//   tokens        [atom][row][token_bytes()], swizzled
//   weights       [strip][atom], or [atom][strip] if they are row-major
//   atom scales   [atom][strip]
//   token scales  [atom][scale_slot()]
struct StageShape {
  int token_rows;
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
  [[nodiscard]] constexpr int atom_scales_offset(const TileRules& rules, int num_strips) const {
    return weights_offset(rules) + atoms * num_strips * rules.atom_bytes;
  }
  [[nodiscard]] constexpr int token_scales_offset(const TileRules& rules, int num_strips) const {
    return atom_scales_offset(rules, num_strips) +
           (has_atom_scales(rules.packing) ? atoms * num_strips * int{sizeof(AtomScales)} : 0);
  }
  [[nodiscard]] constexpr int bytes(const TileRules& rules, int num_strips) const {
    return token_scales_offset(rules, num_strips) + atoms * scale_atom_bytes(rules.operand);
  }
};

struct TileSize {
  int num_strips, num_tokens, num_atoms;
};

constexpr int token_rows_for(const TileRules& rules, int num_tokens) {
  return num_tokens < kOctetTokens ? std::max(num_tokens, rules.min_token_rows)
                                   : round_up(num_tokens, kOctetTokens);
}

// If one stage were to hold all of it.
constexpr int bytes_of(const TileRules& rules, TileSize tile) {
  const StageShape shape{
      .token_rows = token_rows_for(rules, tile.num_tokens), .atoms = tile.num_atoms, .k_split = 1};
  return shape.bytes(rules, tile.num_strips);
}

// A strip's atoms come by one copy. Four of any size are whole cache lines, which is worth up to 10% on an
// H100.
constexpr int kLineAtoms = 4;

constexpr StageShape stage_shape(const TileRules& rules, TileSize tile, int stage_bytes) {
  const int token_rows = token_rows_for(rules, tile.num_tokens);
  const StageShape one_atom{.token_rows = token_rows, .atoms = 1, .k_split = 1};
  const int most = std::min(quotient(stage_bytes, one_atom.bytes(rules, tile.num_strips)), tile.num_atoms);
  // Parts of K must be added up afterwards, which takes longer the more tokens there are.
  const bool splits_tokens =
      rules.splits_tokens && 2 * tile.num_strips <= kNumMathWarps && 2 * token_rows > rules.warp_tokens;
  const int k_split =
      rules.splits_k && !splits_tokens ? std::min(quotient(kNumMathWarps, tile.num_strips), most) : 1;
  const bool fills_lines = rules.atom_bytes % kLineBytes != 0 && k_split <= 2 && most >= kLineAtoms;
  const int multiple = fills_lines ? kLineAtoms : k_split;
  return {.token_rows = token_rows,
          .atoms = most == tile.num_atoms || multiple == 1 ? most : quotient(most, multiple) * multiple,
          .k_split = k_split,
          .split_row = splits_tokens ? round_up(token_rows / 2, 2 * kOctetTokens) : 0};
}

}  // namespace moesaic
