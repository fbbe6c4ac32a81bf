// The unit of work that a block claims, and how a tile of a GEMM lies in shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/integers.h"
#include "format/layout.h"

namespace moesaic {

constexpr int kNumMathWarps = 16;  // Each takes one strip of a tile.
constexpr int kOctetTokens = 8;    // An MMA's N goes in steps of this.
constexpr int kTokenAtomBytes = kAtomK * 2;
constexpr int kSumItemColumns = 256;  // What a warp sums at a time: 16 bytes for each lane.

// What an engine asks of a tile.
struct TileRules {
  int max_tokens;
  int strip_multiple;
  int min_token_rows;  // The rows of tokens that it reads, however few there are.
  bool splits_k;       // Whether warps that have no strip of their own may share another's K.
};
constexpr TileRules kMmaRules{.max_tokens = 64, .strip_multiple = 1, .min_token_rows = 1, .splits_k = true};
constexpr TileRules kWgmmaRules{
    .max_tokens = 128, .strip_multiple = kWarpgroupStrips, .min_token_rows = kOctetTokens, .splits_k = false};

struct Span {
  int first, count;
  [[nodiscard]] constexpr int end() const { return first + count; }
};

// Part `idx` of `total` things cut into `num_parts` runs, the longer ones first.
constexpr Span even_part(int total, int num_parts, int idx) {
  const int base = quotient(total, num_parts), num_longer = total - base * num_parts;
  return {idx * base + std::min(idx, num_longer), base + (idx < num_longer ? 1 : 0)};
}

// A stage holds `atoms` atoms' worth of K: first the tokens, [atom][row][64 of K], and then the
// weights, [strip][atom]. Narrow tiles get more of K, so every stage is about as full.
struct StageShape {
  int token_rows;
  int atoms;
  int k_split;  // Part p of the warps takes atoms p, p + k_split, and so on.

  [[nodiscard]] constexpr int token_atom_bytes() const { return token_rows * kTokenAtomBytes; }
  [[nodiscard]] constexpr int weights_offset(int strip_idx, int atom_bytes) const {
    return atoms * (token_atom_bytes() + strip_idx * atom_bytes);
  }
};

constexpr StageShape stage_shape(const TileRules& rules, int num_strips, int num_tokens, int num_atoms,
                                 int atom_bytes, int stage_bytes) {
  const int token_rows = num_tokens < kOctetTokens ? std::max(num_tokens, rules.min_token_rows)
                                                   : round_up(num_tokens, kOctetTokens);
  const int capacity = quotient(stage_bytes, num_strips * atom_bytes + token_rows * kTokenAtomBytes);
  const int k_split =
      rules.splits_k ? std::min({quotient(kNumMathWarps, num_strips), capacity, num_atoms}) : 1;
  const int atoms = capacity >= num_atoms ? num_atoms
                    : rules.splits_k      ? quotient(capacity, k_split) * k_split
                                          : capacity;
  return {.token_rows = token_rows, .atoms = atoms, .k_split = k_split};
}

// In the order in which a chunk of tokens goes through them.
enum class TaskKind : uint8_t { kRoute, kStage, kFc1, kFc2, kSum, kEndOfChunk };

constexpr bool is_tile(TaskKind kind) { return kind == TaskKind::kFc1 || kind == TaskKind::kFc2; }

// A *pair* is a token and one of its slots. A *row* is a pair's place once they are sorted by expert.
// A *group* is as many rows of one expert as fit in a tile.
struct alignas(16) Task {
  TaskKind kind = TaskKind::kEndOfChunk;
  bool is_only_group = false;  // Of its expert: then nothing else reads these weights.
  Span chunk{};                // Its tokens, in the batch.
  Span span{};                 // Route: experts. Stage: tokens. FC1, FC2: strips. Sum: items.

  // The task starts once this many tasks of the launch, FC1's apart, have finished; and an FC2 tile,
  // once its group has this many FC1 tiles finished too.
  int after_finished = 0;
  int after_group_tiles = 0;

  // Tiles only.
  int expert_idx = 0;
  int group_idx = 0;
  Span rows{};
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
