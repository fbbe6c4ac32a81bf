// The counters that link a launch's tasks.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "plan/block_plan.h"
#include "plan/launch_plan.h"

namespace moesaic::gpu {

// All zero between launches: the last block to leave sees to that, so a call needs no memset. They
// therefore cannot live in lent scratch. Each has a cache line, so that polling one delays no other.
struct Counters {
  alignas(128) unsigned num_claimed;
  alignas(128) int launch;  // Task::after_launch_count is of this.
  alignas(128) int num_departed;
  int num_launches;  // Those that have left the others zero. It alone is never cleared.
  // Those of the row tiles, where no sort task is there to clear those of the workspace.
  alignas(128) std::array<int, kMaxBlockSortPairs> row_tiles;
};

// A launch that routes for itself has these after its counters, and leaves them zero too. They are keys, none
// of which is zero, so each is its own flag.
struct alignas(128) PublishedLogits {
  std::array<uint32_t, kMaxRoutedTokens> gates;
  std::array<uint32_t, kMaxRoutedLogits> keys;  // Each token's are padded to whole quads for a warp.
};

// Sets aside counters on the current device, unless some are spare.
void reserve_counters(int device_idx, bool with_logits);

// Counters that no launch running at the same time as this stream's can have. Each stream has its own,
// and so has each stream of each capture, since a graph may be replayed anywhere. A graph's go back
// to the pool when it is destroyed, and an idle stream's when the pool runs out. Each call is for one launch.
Counters* counters_for(int device_idx, cudaStream_t stream, bool with_logits);

}  // namespace moesaic::gpu
