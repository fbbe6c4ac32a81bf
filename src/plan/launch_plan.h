// What the host decides about one launch of the layer kernel.
#pragma once

#include <cstdint>

#include "common/call.h"
#include "format/layout.h"
#include "moesaic/plan.h"
#include "plan/workspace.h"

namespace moesaic {

constexpr int kMaxExperts = 1024;
constexpr int kMaxTopK = kWarpLanes;  // The sum gives each slot a lane.

constexpr int kMaxBlockSortPairs = 1024;

constexpr int kMaxKParts = 4;

constexpr int kMaxStages = 8;
constexpr int kStageAlignment = 1024;     // Eight rows of tokens: the period of their swizzle.
constexpr int kControlBytes = 19 * 1024;  // The shared memory before the stages.

// Who sorts the pairs by expert.
enum class Sorting : uint8_t { kNone, kInEveryBlock, kByTasks };

// The items that each task makes of one row. An item is one segment or more.
struct RowItems {
  int stage, finish;
  int sum;  // Zero where tiles write the output themselves.
};

struct LaunchPlan {
  Engine engine;
  Sorting sorting;
  bool deals_tasks;  // Block b takes tasks b, b + num_blocks, ... Otherwise blocks claim them.
  bool stages_rows;  // And not tokens.
  int num_blocks;
  int num_stages, stage_bytes;
  int chunk_tokens;
  int prefetch_bytes;      // By each block, of each of the first token's experts or of its first tile.
  int group_tokens;        // The most in a group.
  int k_parts;             // The blocks that share a linear layer's K.
  int group_finish_tasks;  // Zero where FC1's tiles round their own results.
  RowItems row_items;
  WorkspaceLayout workspace;

  [[nodiscard]] constexpr int shared_bytes() const { return kControlBytes + num_stages * stage_bytes; }
};

// The arguments have passed why_unsupported().
LaunchPlan plan_launch(const LayerSpec& spec, Batch batch, const DeviceSpec& gpu, const PlanOptions& options);

// The part of it that users see. Its workspace_bytes takes the workspace to start aligned.
Plan summarize(const LaunchPlan& plan, const LayerSpec& spec, Batch batch);

}  // namespace moesaic
