// The scheduler warp: claims tasks, and posts them to the other roles.
#pragma once

#include <cuda/atomic>

#include "cuda/layer/engines/engine.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/layer/tasks/sort.cuh"
#include "plan/schedule.h"

namespace moesaic::gpu {

// The block's next task. Asking and looking are apart, so that other work hides the trip to L2.
//
// Blocks claim tasks from a counter. If the plan deals tasks, they claim only their first, and then step by
// the size of the grid. That is safe only once every block is running, which the counter then shows. If some
// have not started, as beside another stream's kernel, the launch goes on claiming.
class Claim {
 public:
  __device__ explicit Claim(const LayerParams& params)
      : params_(params), task_idx_(static_cast<int>(blockIdx.x)) {
    if (params.counters == nullptr) return;  // No task waits for another.
    claim();
    mode_ = params.plan.deals_tasks ? Mode::kUndecided : Mode::kClaiming;
  }

  [[nodiscard]] __device__ int task_idx() {
    const int idx = ptx::uniform(task_idx_) & ~kGaveUpDealing;
    if (mode_ == Mode::kUndecided) num_claimed_ = counter().load(cuda::memory_order_relaxed);
    return idx;
  }

  __device__ void ask_for_next() {
    if (mode_ == Mode::kUndecided) mode_ = have_all_started() ? Mode::kDealing : Mode::kClaiming;
    if (mode_ == Mode::kDealing) {
      task_idx_ += params_.plan.num_blocks;
    } else {
      claim();
    }
  }

 private:
  enum class Mode : uint8_t { kClaiming, kDealing, kUndecided };
  static constexpr unsigned kGaveUpDealing = 1U << 31;

  [[nodiscard]] __device__ cuda::atomic_ref<unsigned, cuda::thread_scope_device> counter() const {
    return cuda::atomic_ref<unsigned, cuda::thread_scope_device>(params_.counters->num_claimed);
  }

  __device__ void claim() {
    // The compiler would merge an addition across the warp, and wait for it on the spot. It takes an
    // increment that wraps at UINT32_MAX for one.
    if (ptx::lane_idx() == 0)
      task_idx_ = static_cast<int>(atomicInc(&params_.counters->num_claimed, UINT32_MAX - 1));
  }

  // All blocks get the same answer: the flag is set only below the full count, and a full count is final.
  __device__ bool have_all_started() {
    constexpr int kPatience = 8;  // Trips to L2.
    const unsigned num_blocks = params_.plan.num_blocks;
#pragma unroll 1
    for (int trips = 0; ptx::uniform(num_claimed_) < num_blocks; ++trips) {
      if (trips >= kPatience && ptx::lane_idx() == 0)
        atomicCAS(&params_.counters->num_claimed, num_claimed_, num_claimed_ | kGaveUpDealing);
      __syncwarp();
      num_claimed_ = counter().load(cuda::memory_order_relaxed);
    }
    return ptx::uniform(num_claimed_) == num_blocks;
  }

  const LayerParams& params_;
  Mode mode_ = Mode::kDealing;
  int task_idx_;
  unsigned num_claimed_ = 0;
};

template <BlockShape kShape>
__device__ CountedChunk wait_for_count(const LayerParams& params, SharedState<kShape>& shared, Span tokens,
                                       uint32_t parity) {
  CountedChunk chunk{
      .tokens = tokens,
      .is_last = tokens.end() == shared.num_tokens(params),
      .num_rows = tokens.count,
      .num_row_tiles = quotient(tokens.count + params.plan.row_tile_tokens - 1, params.plan.row_tile_tokens)};
  if (params.plan.sorting == Sorting::kNone) return chunk;
  shared.counted.wait(parity);
  chunk.num_rows = shared.starts[kMaxExperts].row, chunk.num_row_tiles = shared.starts[kMaxExperts].row_tile;
  return chunk;
}

// This has no register to spare. A spill in the inner loop costs each task a trip to L2, and short tiles 5%.
template <class Weights, class Policy, BlockShape kShape>
__device__ void schedule_tasks(const LayerParams& params, SharedState<kShape>& shared) {
  Cursor queue;
  WeightCursor ring;
  Claim claim(params);
  ScheduleStart start;
#pragma unroll 1
  for (int first_token = 0, parity = 0;; first_token += params.plan.chunk_tokens, parity ^= 1) {
    const Span tokens = chunk_from(first_token, shared.num_tokens(params), params.plan);
    const Schedule<kRulesOf<Weights, Policy>> schedule(params.spec.layout, params.plan,
                                                       wait_for_count(params, shared, tokens, parity), start);
    // While weights stream, a trip to L2 takes ten times as long, so sort tasks get to finish first.
    bool awaits_sorting = params.plan.sorting == Sorting::kByTasks;
    bool follows_tile = true;
#pragma unroll 1
    for (bool is_over = false; !is_over; queue.advance(kNumTaskSlots)) {
      const Task task =
          schedule.task(claim.task_idx(), [&](int row_tile) { return expert_of_row_tile(shared, row_tile); });
      TaskSlot& slot = shared.slots[queue.idx()];
      slot.vacant.wait(queue.previous_parity());
      if (ptx::lane_idx() == 0) slot.task = task;
      // After a chunk's end, the math overwrites the starts that all lanes have read.
      arrive_as_warp(slot.posted);
      if (task.is_last) return;
      is_over = task.kind == TaskKind::kEndOfChunk;  // The claim then stands, for a later chunk.
      if (is_tile(task.kind)) {
        if (awaits_sorting) slot.ready.wait(queue.parity());
        awaits_sorting = false;
        // Claimed this late, a task goes to the block that will be free first.
        Policy::template load_weights<Weights>(params, shared, task, slot, ring,
                                               [&] { claim.ask_for_next(); });
      } else if (!is_over) {
        // No stage holds these back, so the first blocks to get here would claim them all.
        if (!follows_tile && !params.plan.deals_tasks) wait_until_previous_is_done(shared, queue);
        claim.ask_for_next();
      }
      follows_tile = is_tile(task.kind);
    }
    start = schedule.next_start();
  }
}

}  // namespace moesaic::gpu
