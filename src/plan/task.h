// The unit of work that a block claims, and how a tile of a GEMM lies in shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/integers.h"
#include "format/layout.h"
#include "format/packings.h"
#include "moesaic/plan.h"

namespace moesaic {

constexpr int kNumMathWarps = 16;     // Each takes one strip of a tile.
constexpr int kOctetTokens = 8;       // An MMA's N goes in steps of this.
constexpr int kTokenAtomBytes = 128;  // One token's share of an atom's K, in any operand type.
constexpr int kSegmentColumns = 256;  // What a warp rounds or sums at a time: eight for each lane.

// What an engine and a packing ask of a tile.
struct TileRules {
  int max_tokens;
  int strip_multiple;
  int min_token_rows;  // The rows of tokens that a stage has room for, however few there are.
  bool splits_k;       // Whether warps that have no strip of their own may share another's K.
  int atom_bytes;
  bool has_atom_scales;
  bool has_token_scales;  // A float for each token and atom.
};

constexpr int kFewestMaxTokens = 48;  // FP8's: with more, SM120 would have room for only one stage.

constexpr TileRules tile_rules(Engine engine, Packing packing) {
  const bool is_fp8 = packing == Packing::kFp8ForFp8;
  if (engine == Engine::kWgmma) {
    return {.max_tokens = has_atom_scales(packing) ? 64 : 128,  // Atom scales need two sets of sums.
            .strip_multiple = kWarpgroupStrips,
            .min_token_rows = kOctetTokens,
            .splits_k = false,
            .atom_bytes = atom_shape(packing).bytes,
            .has_atom_scales = has_atom_scales(packing),
            .has_token_scales = is_fp8};
  }
  return {.max_tokens = is_fp8 ? kFewestMaxTokens : 64,
          .strip_multiple = 1,
          .min_token_rows = is_row_major(packing) ? kOctetTokens : 1,  // Swizzled weights must start aligned.
          .splits_k = true,
          .atom_bytes = atom_shape(packing).bytes,
          .has_atom_scales = has_atom_scales(packing),
          .has_token_scales = is_fp8};
}

struct Span {
  int first, count;
  [[nodiscard]] constexpr int end() const { return first + count; }
};

// Part `idx` of `total` things cut into `num_parts` runs, the longer ones first.
constexpr Span even_part(int total, int num_parts, int idx) {
  const int base = quotient(total, num_parts), num_longer = total - base * num_parts;
  return {idx * base + std::min(idx, num_longer), base + (idx < num_longer ? 1 : 0)};
}

// A stage holds `atoms` atoms' worth of K. Narrow tiles get more of K, so every stage is about as full.
//
//   tokens        [atom][row][128 bytes]
//   weights       [strip][atom], or [atom][strip] if they are row-major
//   atom scales   [atom][strip]
//   token scales  [atom][row], in whole octets
struct StageShape {
  int token_rows;
  int atoms;
  int k_split;  // Part p of the warps takes atoms p, p + k_split, and so on.

  [[nodiscard]] constexpr int token_atom_bytes() const { return token_rows * kTokenAtomBytes; }
  [[nodiscard]] constexpr int scale_atom_bytes() const {
    return round_up(token_rows, kOctetTokens) * int{sizeof(float)};
  }
  [[nodiscard]] constexpr int weights_offset() const { return atoms * token_atom_bytes(); }
  [[nodiscard]] constexpr int atom_scales_offset(const TileRules& rules, int num_strips) const {
    return weights_offset() + atoms * num_strips * rules.atom_bytes;
  }
  [[nodiscard]] constexpr int token_scales_offset(const TileRules& rules, int num_strips) const {
    return atom_scales_offset(rules, num_strips) +
           (rules.has_atom_scales ? atoms * num_strips * int{sizeof(AtomScales)} : 0);
  }
  [[nodiscard]] constexpr int bytes(const TileRules& rules, int num_strips) const {
    return token_scales_offset(rules, num_strips) + (rules.has_token_scales ? atoms * scale_atom_bytes() : 0);
  }
};

struct TileSize {
  int num_strips, num_tokens, num_atoms;
};

constexpr StageShape stage_shape(const TileRules& rules, TileSize tile, int stage_bytes) {
  const int token_rows = tile.num_tokens < kOctetTokens ? std::max(tile.num_tokens, rules.min_token_rows)
                                                        : round_up(tile.num_tokens, kOctetTokens);
  const StageShape one_atom{.token_rows = token_rows, .atoms = 1, .k_split = 1};
  const int most = std::min(quotient(stage_bytes, one_atom.bytes(rules, tile.num_strips)), tile.num_atoms);
  if (!rules.splits_k) return {.token_rows = token_rows, .atoms = most, .k_split = 1};
  const int k_split = std::min(quotient(kNumMathWarps, tile.num_strips), most);
  return {.token_rows = token_rows,
          .atoms = most == tile.num_atoms ? most : quotient(most, k_split) * k_split,
          .k_split = k_split};
}

// In the order in which a chunk of tokens goes through them.
enum class TaskKind : uint8_t { kRoute, kStage, kFc1, kFinish, kFc2, kSum, kEndOfChunk };

constexpr bool is_tile(TaskKind kind) { return kind == TaskKind::kFc1 || kind == TaskKind::kFc2; }

// The counter that a finished task adds to.
enum class Signal : uint8_t { kNone, kLaunch, kGroup };

// A *pair* is a token and one of its slots. A *row* is a pair's place once they are sorted by expert.
// A *group* is as many rows of one expert as fit in a tile. A linear layer's rows are its tokens.
struct alignas(16) Task {
  TaskKind kind = TaskKind::kEndOfChunk;
  Signal signal = Signal::kNone;
  bool is_last = false;        // Of this block.
  bool is_only_group = false;  // Of its expert: then nothing else reads these weights.
  Span chunk{};                // Its tokens, in the batch.
  Span span{};                 // Route: experts. Tiles: strips. The others: items, which are parts of rows.

  // The task starts once the launch's counter, and then its group's, have reached these.
  int after_launch_count = 0;
  int after_group_count = 0;

  // Of tiles and finish tasks.
  int expert_idx = 0;
  int group_idx = 0;
  Span rows{};

  // Of tiles.
  int k_part = 0;  // If blocks share a linear layer's K.
  Span atoms{};
  StageShape stage{};
};

// A math warp's share of a tile.
struct WarpShare {
  int strip_idx;  // Within the tile.
  int k_part;
  bool has_work;
};

template <TileRules kRules>
constexpr WarpShare share_of(const Task& tile, int warp_idx) {
  if (!kRules.splits_k) return {.strip_idx = warp_idx, .k_part = 0, .has_work = warp_idx < tile.span.count};
  const int k_part = quotient(warp_idx, tile.span.count);
  return {warp_idx - k_part * tile.span.count, k_part, k_part < tile.stage.k_split};
}

}  // namespace moesaic
