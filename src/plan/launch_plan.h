// What the host decides about one launch of the layer kernel.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "common/call.h"
#include "common/limits.h"
#include "format/layout.h"
#include "moesaic/plan.h"
#include "plan/task.h"
#include "plan/workspace.h"

namespace moesaic {

constexpr int kMaxBlockSortPairs = 1024;

constexpr int kMaxKParts = 4;

// A strip engine's FC1 tile leaves its FP32 results in rows of this length, if it is to round them itself.
// The four floats to spare keep a warp's stores in different banks.
constexpr int kResultRowFloats = kMaxTileStrips * kStripRows / 2 + 4;

// A tile that rounds its own tokens has no more than this.
constexpr int kMaxRoundingTileTokens = 2 * kOctetTokens;

constexpr int kNumTaskSlots = 8;  // How far a block's scheduler may be ahead of its math.
constexpr int kMaxStages = 8;
constexpr int kStageAlignment = 1024;  // Eight rows of tokens: the period of their swizzle.
constexpr int kControlBytes =
    19 * 1024;  // The start of shared memory. Then come a side buffer and the stages.

constexpr int stage_bytes_for(int num_stages, int ring_bytes) {
  return ring_bytes / num_stages / kStageAlignment * kStageAlignment;
}

// Who sorts the pairs by expert.
enum class Sorting : uint8_t { kNone, kInEveryBlock, kByTasks };

// The items that each task makes of one row. An item is one segment or more.
struct RowItems {
  int input, hidden;  // Of the quantize tasks.
  int sum;            // Zero where tiles write the output themselves.
};

// Asking for a bulk copy takes about 100 cycles, so one for each strip cannot feed a wide tile. A tensor map
// copies a *box* of this shape at once. Tiles of other shapes go without.
struct WeightBox {
  int strips = 0, atoms = 0;
};
constexpr int kMaxBoxStripBytes = 2048;

struct LaunchPlan {
  int architecture;
  Engine engine;
  Sorting sorting;
  bool deals_tasks;  // Block b takes tasks b, b + num_blocks, ... Otherwise blocks claim them.
  // Tasks make FC1's input from x: they round it, or convert it, or copy it to where it can be gathered.
  bool quantizes_input;
  bool quantizes_each_row;  // And not tokens.
  // Each tile rounds its own tokens, into the side buffer, and there are no quantize tasks.
  bool rounds_in_tiles;
  // FC2 adds to the output, with RowTargets in the side buffer, and there is nothing left to sum.
  bool adds_atomically;
  // FC1's tiles round their own results, and there are no quantize_hidden tasks.
  bool rounds_in_epilogue;
  bool warps_share_k;
  bool is_batch_invariant;
  bool copies_tokens_in_bulk;             // Where they are neighbouring rows.
  std::array<WeightBox, 2> weight_boxes;  // Of FC1 and FC2.
  int num_blocks;
  int ring_offset;  // Of the first stage, in shared memory.
  int num_stages, stage_bytes;
  int chunk_tokens;
  int prefetch_bytes;   // Of each FC1 strip of the first token's experts, or of a linear layer's first tile.
  int row_tile_tokens;  // The most in a row tile.
  int fc1_tile_strips, fc2_tile_strips;  // The most in a tile.
  int band_row_tiles;                    // A linear layer's row tiles go a band at a time.
  // If not zero, so many tasks round the tokens of later bands, while other blocks start on the first band's
  // tiles.
  int late_input_tasks;
  int k_parts;  // The blocks that share a linear layer's K.
  int row_tile_quantize_tasks;
  RowItems row_items;
  WorkspaceLayout workspace;

  [[nodiscard]] constexpr TileRules rules(Packing packing) const {
    return tile_rules(engine, packing, architecture);
  }
  // FC1's tiles put sentinels in the partial rows, and sums wait for FC2 to replace those, not for its count.
  [[nodiscard]] constexpr bool polls_partials() const { return sorting == Sorting::kInEveryBlock; }
  [[nodiscard]] constexpr int shared_bytes() const { return ring_offset + num_stages * stage_bytes; }
};

// What a plan depends on in a call, beside its size. The defaults are those of plain, contiguous tensors.
struct CallTraits {
  bool has_tokens_in_vectors = true;
  bool has_separate_rows = true;  // No token overlaps the next.
  bool has_quantized_tokens = false;
  bool can_add_to_out = true;
  int num_blocks = 0;  // As LayerCall's.
  // Under expert parallelism, a plan suits this rank's batch, but holds for any number of tokens up to this.
  std::optional<int64_t> most_arrivals{};
};

// They are empty if there are none for the batch.
PlanHints hints_for(Batch batch, const PlanOptions& options);

CallTraits traits_of(const LayerCall& call, const LayerSpec& spec);

// The arguments have passed why_unsupported(). The traits never change the workspace.
LaunchPlan plan_launch(const LayerSpec& spec, Batch batch, const DeviceSpec& gpu, const PlanOptions& options,
                       const CallTraits& call = {});

// The part of it that users see. Its workspace_bytes takes the workspace to start aligned.
Plan summarize(const LaunchPlan& plan, const LayerSpec& spec, Batch batch);

}  // namespace moesaic
