// The scheduler warp: claims tasks, and posts them to the other roles.
#pragma once

#include "cuda/parts/block.cuh"
#include "cuda/parts/route.cuh"
#include "cuda/parts/weight_loader.cuh"
#include "plan/schedule.h"

namespace moesaic::gpu {

// The block's next task. Asking and looking are apart, so that other work hides the trip to L2.
class Claim {
 public:
  __device__ explicit Claim(const LayerParams& params)
      : params_(params), task_idx_(static_cast<int>(blockIdx.x) - params.plan.num_blocks) {
    ask_for_next();
  }
  __device__ void ask_for_next() {
    if (params_.plan.deals_tasks) {
      task_idx_ += params_.plan.num_blocks;
    } else if (ptx::lane_idx() == 0) {
      // The compiler would merge an atomicAdd across the warp, and wait for it on the spot.
      task_idx_ = static_cast<int>(atomicInc(&params_.counters->num_claimed, UINT32_MAX));
    }
  }
  [[nodiscard]] __device__ int task_idx() const { return ptx::uniform(task_idx_); }

 private:
  const LayerParams& params_;
  int task_idx_;
};

template <TileRules kRules>
__device__ CountedChunk wait_for_count(const LayerParams& params, Block& block, Span tokens,
                                       uint32_t parity) {
  CountedChunk chunk{
      .tokens = tokens,
      .is_last = tokens.end() == block.num_tokens(params),
      .is_staged = params.is_staged,
      .num_rows = tokens.count,
      .num_groups = quotient(tokens.count + params.plan.group_tokens - 1, params.plan.group_tokens)};
  if (params.plan.sorting == Sorting::kNone) return chunk;
  block.counted.wait(parity);
  chunk.num_rows = block.starts[kMaxExperts].row, chunk.num_groups = block.starts[kMaxExperts].group;
  return chunk;
}

template <class Weights, TileRules kRules>
__device__ void schedule_tasks(const LayerParams& params, Block& block) {
  Cursor queue, ring;
  Claim claim(params);
  ScheduleStart start;
#pragma unroll 1
  for (int first_token = 0, parity = 0;; first_token += params.plan.chunk_tokens, parity ^= 1) {
    const Span tokens = chunk_from(first_token, block.num_tokens(params), params.plan);
    const Schedule<kRules> schedule(params.spec.layout, params.plan,
                                    wait_for_count<kRules>(params, block, tokens, parity), start);
    // While weights stream, a trip to L2 takes ten times as long, so route tasks get to finish first.
    bool awaits_routes = params.plan.sorting == Sorting::kByTasks;
    bool follows_tile = true;
#pragma unroll 1
    for (bool is_over = false; !is_over; queue.advance(kNumTaskSlots)) {
      const Task task =
          schedule.task(claim.task_idx(), [&](int group) { return expert_of_group(block, group); });
      TaskSlot& slot = block.slots[queue.idx()];
      slot.vacant.wait(queue.previous_parity());
      if (ptx::lane_idx() == 0) slot.task = task;
      arrive_as_warp(
          slot.posted);  // After a chunk's end, the math overwrites the starts that all lanes have read.
      if (task.is_last) return;
      is_over = task.kind == TaskKind::kEndOfChunk;  // The claim then stands, for a later chunk.
      if (is_tile(task.kind)) {
        if (awaits_routes) slot.ready.wait(queue.parity());
        awaits_routes = false;
        // Claimed this late, a task goes to the block that will be free first.
        stream_weights<Weights, kRules>(params, block, task, slot, ring, [&] { claim.ask_for_next(); });
      } else if (!is_over) {
        // No stage holds these back, so the first blocks to get here would claim them all.
        if (!follows_tile && !params.plan.deals_tasks) wait_until_previous_is_done(block, queue);
        claim.ask_for_next();
      }
      follows_tile = is_tile(task.kind);
    }
    start = schedule.next_start();
  }
}

}  // namespace moesaic::gpu
