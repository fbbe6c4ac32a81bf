// What the host decides about one launch of the layer kernel.
#pragma once

#include <cstdint>

#include "format/layout.h"
#include "moesaic/plan.h"

namespace moesaic {

constexpr int kMaxExperts = 1024;
constexpr int kMaxTopK = kWarpLanes;  // The sum gives each slot a lane.

constexpr int kMaxChunkPairs = 65535;     // Rows and tokens are numbered in 16 bits.
constexpr int kMaxBlockSortPairs = 1024;  // Up to here, every block sorts the pairs for itself.
constexpr int64_t kMaxWorkspaceBytes = (int64_t{1} << 30) - 4096;  // Leaves room to align it.

constexpr int kMaxStages = 8;
constexpr int kStageAlignment = 1024;     // Eight rows of tokens: the period of their swizzle.
constexpr int kControlBytes = 18 * 1024;  // The shared memory before the stages.

// Offsets in bytes. Each buffer holds one chunk of tokens.
struct WorkspaceLayout {
  int64_t group_counters;  // int [group]: the FC1 tiles finished.
  int64_t token_of_row;    // uint16 [row]
  int64_t row_of_pair;     // uint16 [token][slot]
  int64_t staged_tokens;   // BF16 [token][H]
  int64_t intermediate;    // BF16 [row][I]
  int64_t partials;        // BF16 [row][H]
  int64_t bytes;
};

struct LaunchPlan {
  Engine engine;
  int num_blocks;
  int num_stages, stage_bytes;
  int chunk_tokens;
  int prefetch_bytes;         // Of each of the first token's experts, by each block, before it has routed.
  bool sorts_in_every_block;  // Otherwise there are route tasks.
  bool deals_tasks;           // Block b takes tasks b, b + num_blocks, ..., in a cooperative launch.
  WorkspaceLayout workspace;

  [[nodiscard]] constexpr int shared_bytes() const { return kControlBytes + num_stages * stage_bytes; }
};

// The arguments have passed why_unsupported().
LaunchPlan plan_launch(const ExpertLayout& layout, Batch batch, const DeviceSpec& gpu,
                       const PlanOptions& options);

// The part of it that users see. Its workspace_bytes takes the workspace to start aligned.
Plan summarize(const LaunchPlan& plan, const ExpertLayout& layout, Batch batch);

}  // namespace moesaic
