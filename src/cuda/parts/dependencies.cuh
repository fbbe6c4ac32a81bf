// All that passes between blocks: waiting for tasks, publishing them, and clearing the counters.
#pragma once

#include <cuda/atomic>

#include "cuda/parts/block.cuh"

namespace moesaic::gpu {

using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

// Both waits are the token loaders'. They end, since they are for earlier tasks, which running blocks
// have claimed (plan/schedule.h).

// This comes second, since the first covers the route task that clears the group's counter.
__device__ inline void wait_for_group(const LayerParams& params, const Task& task) {
  const Counter count(params.group_counters[task.group_idx]);
  const int wanted = task.after_group_count;
  while (count.load(cuda::memory_order_acquire) < wanted) {
  }
}

// One thread polls, and barriers pass on what it has acquired. `launch_count` is the count last seen.
// Where the loaders gather FC2's tokens, they wait for its group later, when all else has been done.
__device__ inline void wait_until_ready(const LayerParams& params, TaskSlot& slot, int& launch_count) {
  if (ptx::thread_idx() == kFirstTokenWarp * kWarpLanes) {
    while (launch_count < slot.task.after_launch_count) {
      launch_count = Counter(params.counters->launch).load(cuda::memory_order_acquire);
    }
    if (slot.task.kind == (params.plan.rounds_in_tiles ? TaskKind::kFc2 : TaskKind::kFinish))
      wait_for_group(params, slot.task);
    slot.ready.arrive();
  }
  __syncwarp();
  TokenBarrier::sync();
}

// A release waits for the block's stores to reach L2, so it has a warp of its own, and the math warps
// go straight on to their next task.
__device__ inline void publish_tasks(const LayerParams& params, Block& block) {
  if (ptx::lane_idx() != 0) return;
#pragma unroll 1
  for (Cursor queue;; queue.advance(kNumTaskSlots)) {
    TaskSlot& slot = block.slots[queue.idx()];
    // PTX asks for a wait in every phase of a barrier, and in a tile no other role needs this one.
    slot.ready.wait(queue.parity());
    slot.done.wait(queue.parity());
    const Task task = slot.task;
    slot.vacant.arrive();
    if (task.is_last) return;
    if (adds_to_group(task.signal)) ptx::add_release(&params.group_counters[task.group_idx], 1);
    if (adds_to_launch(task.signal)) ptx::add_release(&params.counters->launch, 1);
  }
}

// Called by the token loaders after the block's last claim and last wait, while its sum still runs.
// Whatever was published has been waited for by some block, so once all have left, nothing touches the
// counters again.
__device__ inline void clear_counters_if_last(const LayerParams& params) {
  if (ptx::warp_idx() != kFirstTokenWarp || params.counters == nullptr) return;
  Counters& counters = *params.counters;
  const int lane = ptx::lane_idx();
  const int num_departed =
      lane == 0 ? Counter(counters.num_departed).fetch_add(1, cuda::memory_order_acq_rel) + 1 : 0;
  if (ptx::uniform(num_departed) < params.plan.num_blocks) return;
  __syncwarp();
  if (lane == 0) counters.num_claimed = 0, counters.launch = 0, counters.num_departed = 0;
  const int max_groups =
      params.plan.sorting == Sorting::kInEveryBlock ? params.call.num_tokens * params.call.top_k : 0;
#pragma unroll 1
  for (int group = lane; group < max_groups; group += kWarpLanes) counters.groups[group] = 0;
  __syncwarp();
  if (lane == 0) ptx::add_release(&counters.num_launches, 1);
}

}  // namespace moesaic::gpu
