// The publisher warp: tells other blocks that this one's tasks have finished.
#pragma once

#include "cuda/layer/shared_state.cuh"

namespace moesaic::gpu {

// A release waits for the block's stores to reach L2, so it has a warp of its own, and the math warps
// go straight on to their next task.
template <BlockShape kShape>
__device__ void publish_tasks(const LayerParams& params, SharedState<kShape>& shared) {
  if (ptx::lane_idx() != 0) return;
#pragma unroll 1
  for (Cursor queue;; queue.advance(kNumTaskSlots)) {
    TaskSlot& slot = shared.slots[queue.idx()];
    // PTX asks for a wait in every phase of a barrier, and in a tile no other role needs this one.
    slot.ready.wait(queue.parity());
    slot.done.wait(queue.parity());
    const Task task = slot.task;
    slot.vacant.arrive();
    if (task.is_last) return;
    if (task.signal == Signal::kNone) continue;
    ptx::fence_release();
    if (adds_to_row_tile(task.signal)) ptx::add_relaxed(&params.row_tile_counters[task.row_tile_idx], 1);
    if (adds_to_launch(task.signal)) ptx::add_relaxed(&params.counters->launch, 1);
  }
}

}  // namespace moesaic::gpu
