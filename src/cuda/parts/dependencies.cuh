// All that passes between blocks: waiting for tasks, publishing them, and clearing the counters.
#pragma once

#include <algorithm>
#include <cuda/atomic>

#include "cuda/parts/block.cuh"

namespace moesaic::gpu {

using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

// Both waits are the token loaders'. They end, since they are for earlier tasks, which running blocks
// have claimed (plan/schedule.h).

// One thread polls, and barriers pass on what it has acquired. `num_finished` is the count last seen.
__device__ inline void wait_for_earlier_kinds(const LayerParams& params, TaskSlot& slot, int& num_finished) {
  if (ptx::thread_idx() == kFirstTokenWarp * kWarpLanes) {
    while (num_finished < slot.task.after_finished) {
      num_finished = Counter(params.counters->num_finished).load(cuda::memory_order_acquire);
    }
    slot.ready.arrive();
  }
  __syncwarp();
  TokenBarrier::sync();
}

// This comes second, since the first covers the route task that clears the group's counter.
__device__ inline void wait_for_fc1(const LayerParams& params, const Task& task) {
  const Counter num_finished(params.group_counters[task.group_idx]);
  const int num_tiles = task.after_group_tiles;
  while (num_finished.load(cuda::memory_order_acquire) < num_tiles) {
  }
}

// A release waits for the block's stores to reach L2, so it has a warp of its own, and the math warps
// go straight on to their next task.
__device__ inline void publish_tasks(const LayerParams& params, Block& block) {
  if (ptx::lane_idx() != 0) return;
  Cursor queue;
#pragma unroll 1
  for (;; queue.advance(kNumTaskSlots)) {
    TaskSlot& slot = block.slots[queue.idx()];
    slot.done.wait(queue.parity());
    const Task task = slot.task;
    slot.vacant.arrive();
    // Nothing waits for the last sums, so they must not count: the counters may be clear by now.
    if (is_last_task(params, task)) return;
    if (task.kind == TaskKind::kFc1) {
      ptx::add_release(&params.group_counters[task.group_idx], 1);
    } else if (task.kind != TaskKind::kEndOfChunk) {
      ptx::add_release(&params.counters->num_finished, 1);
    }
  }
}

// Called by the token loaders after the block's last claim and last wait, while its sum still runs.
// Whatever was published has been waited for by some block, so once all have left, nothing touches the
// counters again.
__device__ inline void clear_counters_if_last(const LayerParams& params) {
  if (ptx::warp_idx() != kFirstTokenWarp) return;
  Counters& counters = *params.counters;
  const int lane = ptx::lane_idx();
  const int num_departed =
      lane == 0 ? Counter(counters.num_departed).fetch_add(1, cuda::memory_order_acq_rel) + 1 : 0;
  if (ptx::uniform(num_departed) < params.plan.num_blocks) return;
  __syncwarp();
  if (lane == 0) counters.num_claimed = 0, counters.num_finished = 0, counters.num_departed = 0;
  const int max_groups = params.plan.sorts_in_every_block ? params.call.num_tokens * params.call.top_k : 0;
#pragma unroll 1
  for (int group = lane; group < max_groups; group += kWarpLanes) counters.groups[group] = 0;
}

}  // namespace moesaic::gpu
