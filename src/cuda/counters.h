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

// What blocks hand each other without a counter. No value is stored as zero, so each is its own flag. A
// launch that needs these has them after its counters, and leaves them zero too.
struct alignas(128) Published {
  std::array<uint32_t, kMaxRoutedTokens> gates;  // As keys, like the logits.
  union {
    std::array<uint32_t, kMaxRoutedLogits> logits;  // Each token's are padded to whole quads for a warp.
    struct {
      std::array<uint32_t, kMaxExperts> logits;
      std::array<uint32_t, kMaxGemvActivations> activations;  // FP32.
    } one_token;
  };
};

inline Published* published_after(Counters* counters) { return reinterpret_cast<Published*>(counters + 1); }

// Sets aside counters on the current device, unless some are spare.
void reserve_counters(int device_idx, bool with_published);

// Counters that no launch running at the same time as this stream's can have. Each stream has its own,
// and so has each stream of each capture, since a graph may be replayed anywhere. A graph's go back
// to the pool when it is destroyed, and an idle stream's when the pool runs out. Each call is for one launch.
Counters* counters_for(int device_idx, cudaStream_t stream, bool with_published, Beside beside);

}  // namespace moesaic::gpu
