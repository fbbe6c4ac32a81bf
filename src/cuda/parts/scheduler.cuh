// The scheduler warp: claims tasks, posts them to the other roles, and streams their weights.
// It never waits for data, only for room.
#pragma once

#include <algorithm>

#include "cuda/parts/block.cuh"
#include "cuda/parts/route.cuh"
#include "cuda/ptx/copy.cuh"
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

// Lane i copies strip i, unless a stage holds all of K: then the strips are one run of bytes. The next
// task is claimed only with the last stage, so that it goes to the block that will be free first.
template <class Format>
__device__ void stream_weights(const LayerParams& params, Block& block, const Task& task, TaskSlot& slot,
                               Cursor& ring, Claim& claim) {
  constexpr int kAtomBytes = sizeof(typename Format::Atom);
  const GemmLayout& gemm = params.gemm(task.kind);
  const int lane = ptx::lane_idx(), stage_atoms = task.stage.atoms;
  const bool is_one_run = stage_atoms == gemm.num_atoms;
  if (is_one_run) claim.ask_for_next();
  const std::byte* expert = params.expert(task.expert_idx);
  const std::byte* strip = expert + gemm.atom_offset(task.span.first + lane, 0, kAtomBytes);
  const ptx::L2Policy policy = ptx::l2_policy(task.is_only_group);
#pragma unroll 1
  for (int atom = 0; atom < gemm.num_atoms; atom += stage_atoms, ring.advance(params.plan.num_stages)) {
    const int atoms_left = gemm.num_atoms - atom;
    const int strip_bytes = std::min(stage_atoms, atoms_left) * kAtomBytes;
    const int weight_bytes = task.span.count * strip_bytes, scale_bytes = atom == 0 ? sizeof(slot.scales) : 0;
    auto& [full, empty] = block.stages[ring.idx()];
    empty.wait(ring.previous_parity());
    if (!is_one_run && atoms_left <= stage_atoms) claim.ask_for_next();
    if (lane == 0) full.arrive_expecting(weight_bytes + scale_bytes);
    __syncwarp();
    if (lane == 0 && atom == 0)
      ptx::copy_bulk(&slot.scales, expert, scale_bytes, full, ptx::l2_policy(false));
    if (lane < (is_one_run ? 1 : task.span.count)) {
      ptx::copy_bulk(block.stage(params.plan, ring.idx()) + task.stage.weights_offset(lane, kAtomBytes),
                     strip + atom * kAtomBytes, is_one_run ? weight_bytes : strip_bytes, full, policy);
    }
  }
}

template <class Format, TileRules kRules>
__device__ void schedule_tasks(const LayerParams& params, Block& block) {
  Cursor queue;
  Cursor ring;
  Claim claim(params);
  ScheduleStart start;
#pragma unroll 1
  for (Span chunk = chunk_from(0, params.call.num_tokens, params.plan); chunk.count > 0;
       chunk = chunk_from(chunk.end(), params.call.num_tokens, params.plan)) {
    CountedBarrier::sync();
    const Schedule<kRules> schedule(params.layout, params.plan, chunk, block.starts[kMaxExperts].group,
                                    params.stages_tokens, start);
    start = schedule.next_start();
    // While weights stream, a trip to L2 takes ten times as long, so route tasks get to finish first.
    bool awaits_routes = !params.plan.sorts_in_every_block;
#pragma unroll 1
    for (bool is_over = false; !is_over; queue.advance(kNumTaskSlots)) {
      const Task task = schedule.task(claim.task_idx(), [&](int group) { return find_expert(block, group); });
      TaskSlot& slot = block.slots[queue.idx()];
      slot.vacant.wait(queue.previous_parity());
      if (ptx::lane_idx() == 0) {
        slot.task = task;
        slot.posted.arrive();
      }
      if (is_last_task(params, task)) return;
      is_over = task.kind == TaskKind::kEndOfChunk;  // The claim then stands, for a later chunk.
      if (is_tile(task.kind)) {
        if (awaits_routes) slot.ready.wait(queue.parity());
        awaits_routes = false;
        stream_weights<Format>(params, block, task, slot, ring, claim);
      } else if (!is_over) {
        // No stage holds these back, so the first blocks to get here would claim all the sums.
        if (task.kind == TaskKind::kSum) slot.ready.wait(queue.parity());
        claim.ask_for_next();
      }
    }
  }
}

}  // namespace moesaic::gpu
