// The unit of work that a block claims.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/integers.h"
#include "plan/tile.h"

namespace moesaic {

constexpr int kSegmentColumns = 256;  // What a warp rounds or sums at a time: eight for each lane.
constexpr int kBatchSegments = 4;     // How many of those it loads at once.
constexpr int kBatchColumns = kBatchSegments * kSegmentColumns;

// The segments that a warp sums at a time. Every block then has as many loads in flight.
constexpr int sum_segments(int math_warps) { return kMaxTileStrips / math_warps; }

struct Span {
  int first, count;
  [[nodiscard]] constexpr int end() const { return first + count; }
};

// Part `idx` of `total` things cut into `num_parts` runs, the longer ones first.
constexpr Span even_part(int total, int num_parts, int idx) {
  const int base = quotient(total, num_parts), num_longer = total - base * num_parts;
  return {idx * base + std::min(idx, num_longer), base + (idx < num_longer ? 1 : 0)};
}

// In the order in which a chunk of tokens goes through them.
enum class TaskKind : uint8_t { kSort, kQuantizeInput, kFc1, kQuantizeHidden, kFc2, kSum, kEndOfChunk };

constexpr bool is_tile(TaskKind kind) { return kind == TaskKind::kFc1 || kind == TaskKind::kFc2; }

// The counters that a finished task adds to.
enum class Signal : uint8_t { kNone, kLaunch, kRowTile, kBoth };

constexpr bool adds_to_launch(Signal signal) { return signal == Signal::kLaunch || signal == Signal::kBoth; }
constexpr bool adds_to_row_tile(Signal signal) {
  return signal == Signal::kRowTile || signal == Signal::kBoth;
}

// A *pair* is a token and one of its slots. A *row* is a pair's place once they are sorted by expert.
// A *row tile* is as many rows of one expert as fit in a tile. A linear layer's rows are its tokens.
struct alignas(16) Task {
  TaskKind kind = TaskKind::kEndOfChunk;
  Signal signal = Signal::kNone;
  bool is_last = false;           // Of this block.
  bool is_only_row_tile = false;  // Of its expert: then nothing else reads these weights.
  Span chunk{};                   // Its tokens, in the batch.
  Span span{};                    // Sort: experts. Tiles: strips. The others: items, which are parts of rows.

  // The task starts once the launch's counter, and then its row tile's, have reached these.
  int after_launch_count = 0;
  int after_row_tile_count = 0;

  // Of tiles and quantize_hidden tasks.
  int expert_idx = 0;
  int row_tile_idx = 0;
  Span rows{};  // A sort task's are those of the output that it clears, if FC2 adds to it.

  // Of tiles.
  int k_part = 0;  // If blocks share a linear layer's K.
  Span atoms{};
  StageShape stage{};
};

// Where FC2 adds a row, if it does so atomically.
struct alignas(8) RowTarget {
  int token;  // Within the chunk.
  float weight;
};

// A math warp's share of a tile.
struct WarpShare {
  int strip_idx;  // Its first, within the tile.
  int k_part;
  Span token_rows;  // Of a stage.
  bool has_work;
};

template <TileRules kRules>
constexpr WarpShare share_of(const Task& tile, int warp_idx) {
  const int num_rows = tile.stage.token_rows;
  if (!kRules.splits_k && (!kRules.splits_k_by_warpgroups || tile.stage.k_split == 1))
    return {warp_idx, 0, {0, num_rows}, warp_idx < tile.span.count};
  const int part_warps = kRules.strip_warps(tile.span.count), part = quotient(warp_idx, part_warps);
  const int strip_idx = (warp_idx - part * part_warps) * kRules.warp_strips;
  const int split_row = kRules.splits_tokens ? tile.stage.split_row : 0;
  if (split_row == 0) return {strip_idx, part, {0, num_rows}, part < tile.stage.k_split};
  return {strip_idx, 0, {part * split_row, part == 0 ? split_row : num_rows - split_row}, part < 2};
}

}  // namespace moesaic
