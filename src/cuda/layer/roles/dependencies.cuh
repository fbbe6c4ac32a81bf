// The token loaders' dealings with other blocks: waiting for their tasks, and clearing the counters.
#pragma once

#include <cuda/atomic>

#include "cuda/layer/shared_state.cuh"
#include "route/lanes.h"

namespace moesaic::gpu {

using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

// Both waits are the token loaders'. They end, since they are for earlier tasks, which running blocks
// have claimed (plan/schedule.h).

// This comes second, since the first covers the sort task that clears the row tile's counter.
__device__ inline void wait_for_row_tile(const LayerParams& params, const Task& task) {
  const Counter count(params.row_tile_counters[task.row_tile_idx]);
  const int wanted = task.after_row_tile_count;
  while (count.load(cuda::memory_order_acquire) < wanted) {
  }
}

// One thread polls, and barriers pass on what it has acquired. `launch_count` is the count last seen.
// Where the loaders gather FC2's tokens, they wait for its row tile later, when all else has been done.
template <BlockShape kShape>
__device__ void wait_until_ready(const LayerParams& params, TaskSlot& slot, int& launch_count) {
  if (ptx::thread_idx() == kShape.first_token_warp() * kWarpLanes) {
    while (launch_count < slot.task.after_launch_count) {
      launch_count = Counter(params.counters->launch).load(cuda::memory_order_acquire);
    }
    if (slot.task.after_row_tile_count > 0 &&
        (slot.task.kind != TaskKind::kFc2 || params.plan.rounds_in_tiles))
      wait_for_row_tile(params, slot.task);
    slot.ready.arrive();
  }
  __syncwarp();
  TokenBarrier<kShape>::sync();
}

// Called by the token loaders after the block's last claim and last wait, while its sum still runs.
// Whatever was published has been waited for by some block, so once all have left, nothing touches the
// counters again.
template <BlockShape kShape>
__device__ void clear_counters_if_last(const LayerParams& params) {
  if (ptx::warp_idx() != kShape.first_token_warp() || params.counters == nullptr) return;
  Counters& counters = *params.counters;
  const int lane = ptx::lane_idx();
  const int num_departed =
      lane == 0 ? Counter(counters.num_departed).fetch_add(1, cuda::memory_order_acq_rel) + 1 : 0;
  if (ptx::uniform(num_departed) < params.plan.num_blocks) return;
  __syncwarp();
  if (lane == 0) counters.num_claimed = 0, counters.launch = 0, counters.num_departed = 0;
  const int max_row_tiles =
      params.plan.sorting == Sorting::kInEveryBlock ? params.call.num_tokens * params.call.top_k : 1;
#pragma unroll 1
  for (int row_tile = lane; row_tile < max_row_tiles; row_tile += kWarpLanes)
    counters.row_tiles[row_tile] = 0;
  if (params.routes()) {
    const int num_quads = kMaxRoutedTokens / routing::kQuadWords +
                          params.call.num_tokens * routing::num_quads(params.router.call.num_experts);
#pragma unroll 4
    for (int idx = lane; idx < num_quads; idx += kWarpLanes)
      reinterpret_cast<uint4*>(params.published)[idx] = {};
  }
  __syncwarp();
  if (lane == 0) ptx::add_release(&counters.num_launches, 1);
}

}  // namespace moesaic::gpu
