// A block's shared memory, and the two queues that join its roles: tasks and stages.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "common/build_info.h"
#include "cuda/layer/params.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/router/product.cuh"
#include "plan/launch_plan.h"
#include "plan/schedule.h"
#include "plan/task.h"

namespace moesaic::gpu {

template <BlockShape kShape>
using BlockBarrier = ptx::NamedBarrier<0, kShape.num_threads()>;
template <BlockShape kShape>
using MathBarrier = ptx::NamedBarrier<1, kShape.math_threads()>;
template <BlockShape kShape>
using TokenBarrier = ptx::NamedBarrier<2, kShape.token_threads()>;
template <BlockShape kShape>  // The math warps with the token loaders.
using SortedBarrier = ptx::UnalignedBarrier<3, kShape.math_threads() + kShape.token_threads()>;
template <BlockShape kShape>  // Also for math warps that sit a tile out.
using JoinBarrier = ptx::UnalignedBarrier<4, kShape.math_threads()>;

constexpr int kWarpgroupWarps = 4;

// One lane arrives for its warp. compute-sanitizer's racecheck cannot see that the others are ordered before
// it.
constexpr int kWarpArrivals = build::kForRacecheck ? kWarpLanes : 1;

// At a barrier that tells that weights have landed: one for a bulk copy, or else one for each lane's copies.
constexpr int kWeightArrivals = ptx::kIsBeforeHopper ? kWarpLanes : 1;

// A task's barriers, in the order in which they complete.
struct TaskSlot {
  Task task;
  std::array<GemmScales, 2> scales;  // Of FC1 and FC2. They come with a tile's first stage.
  ptx::Barrier posted;               // By the scheduler.
  ptx::Barrier ready;                // By a token loader: all that it depends on has finished.
  ptx::Barrier done;                 // By the math warps, the token loaders and the engine's own warps.
  ptx::Barrier vacant;               // By the publisher.
};

struct StageBarriers {
  ptx::Barrier full;   // By the scheduler's bytes and the token loaders' lanes.
  ptx::Barrier empty;  // By the math warps.
};

// An expert's first row and first row tile. As one word, both are summed by one scan.
struct alignas(4) ExpertStart {
  uint16_t row, row_tile;
};

template <BlockShape kShape>
struct SharedState {
  std::array<TaskSlot, kNumTaskSlots> slots;
  std::array<StageBarriers, kMaxStages> stages;
  ptx::Barrier counted;                             // By the math warps, once they have filled the starts.
  std::array<ExpertStart, kMaxExperts + 1> starts;  // Of the current chunk.
  std::array<uint16_t, kMaxBlockSortPairs> token_of_row;  // These two, if the routes are in the block.
  union {
    std::array<uint16_t, kMaxBlockSortPairs> row_of_pair;
    struct {  // A launch that routes for itself has few pairs.
      std::array<uint16_t, kMaxRoutedSlots> row_of_pair;
      std::array<float, kMaxRoutedSlots> slot_weights;
    } routed;
  };
  union {  // The math warps' scratch.
    struct {
      std::array<int, kMaxExperts> tallies;
      std::array<uint32_t, kShape.math_warps> warp_totals;
      std::array<uint16_t, kMaxBlockSortPairs> pair_of_row;
      std::array<int32_t, kMaxRoutedSlots> slot_experts;
    } routing;
    LogitParts logit_parts;
    // An engine with warps of its own never splits K, and its state takes this room.
    std::array<float4, kShape.own_warps != 0 ? 1 : std::size_t{kMaxTileStrips - 1} * kWarpLanes> split_sums;
    std::array<float2, kShape.math_threads()> maxima;
  };
  alignas(8) std::array<std::array<float, 2 * kStripRows>, kMaxTileStrips> row_terms;  // Scales, then biases.
  std::array<Flag, 2> verdicts;  // Of the barriers with other ranks.
  alignas(8) std::array<std::byte, kShape.own_bytes> engine_state;

  // Between ranks it is never zero, so that every launch has the same kinds of task.
  [[nodiscard]] __device__ int num_tokens(const LayerParams& params) const {
    if (!params.is_expert_parallel()) return params.call.num_tokens;
    return std::max<int>(verdicts[kTokensSent].num_tokens, 1) * params.exchange.num_ranks;
  }
  __device__ std::byte* stage(const LaunchPlan& plan, int stage_idx) {
    return reinterpret_cast<std::byte*>(this) + plan.ring_offset + stage_idx * plan.stage_bytes;
  }
  __device__ std::byte* side_buffer() { return reinterpret_cast<std::byte*>(this) + kControlBytes; }
  __device__ RowTarget* row_targets(const LaunchPlan& plan, const TaskSlot& slot) {
    const int slot_idx = static_cast<int>(&slot - slots.data());
    return reinterpret_cast<RowTarget*>(side_buffer()) + slot_idx * plan.row_tile_tokens;
  }
};

template <BlockShape kShape>
__device__ SharedState<kShape>& start_block() {
  static_assert(sizeof(SharedState<kShape>) <= kControlBytes && kControlBytes % kStageAlignment == 0);
  extern __shared__ __align__(kStageAlignment) std::byte shared_memory[];
  auto& shared = *reinterpret_cast<SharedState<kShape>*>(shared_memory);
  // A warp sets up one barrier at a time, whatever its lanes ask, so the work is spread over warps.
#pragma unroll 1
  for (int idx = ptx::warp_idx(); idx <= kNumTaskSlots + kMaxStages && ptx::lane_idx() == 0;
       idx += kShape.num_warps()) {
    if (idx < kNumTaskSlots) {
      TaskSlot& slot = shared.slots[idx];
      slot.posted.init(kWarpArrivals);
      slot.ready.init(1);
      slot.done.init((kShape.math_warps + kShape.token_warps + kShape.own_warps) * kWarpArrivals);
      slot.vacant.init(1);
    } else if (idx < kNumTaskSlots + kMaxStages) {
      StageBarriers& stage = shared.stages[idx - kNumTaskSlots];
      stage.full.init(kWeightArrivals + kShape.token_threads());
      stage.empty.init(kShape.math_warps * kWarpArrivals);
      ptx::fence_async_proxy();
    } else {
      shared.counted.init(kShape.math_warps * kWarpArrivals);
    }
  }
  __syncthreads();
  return shared;
}

// A place in a ring, in one register. Each role keeps its own. Consumers wait for parity(), and
// producers for that of the lap before, which on the first lap has passed already.
class Cursor {
 public:
  [[nodiscard]] __device__ int idx() const { return state_ >> 1; }
  [[nodiscard]] __device__ uint32_t parity() const { return state_ & 1; }
  [[nodiscard]] __device__ uint32_t previous_parity() const { return parity() ^ 1; }
  __device__ void advance(int ring_size) {
    state_ += 2;
    if (state_ >= 2 * ring_size) state_ = previous_parity();
  }

 private:
  int state_ = 0;
};

// The weight loader's also knows whether the ring has been used.
class WeightCursor : public Cursor {
 public:
  [[nodiscard]] __device__ bool has_lapped() const { return has_lapped_; }
  __device__ void advance(int ring_size) {
    Cursor::advance(ring_size);
    has_lapped_ |= parity() != 0;
  }

 private:
  bool has_lapped_ = false;
};

// One arrival for the warp, once all its lanes have got here.
__device__ inline void arrive_as_warp(ptx::Barrier& barrier) {
  __syncwarp();
  if (kWarpArrivals > 1 || ptx::elect_one()) barrier.arrive();
}

// For the scheduler, which alone could hand that slot out again.
template <BlockShape kShape>
__device__ void wait_until_previous_is_done(SharedState<kShape>& shared, const Cursor& queue) {
  const bool is_first = queue.idx() == 0;
  shared.slots[(is_first ? kNumTaskSlots : queue.idx()) - 1].done.wait(is_first ? queue.previous_parity()
                                                                                : queue.parity());
}

// Visits the block's tasks, for a math warp or a token loader, and calls start_chunk(its first token)
// between.
template <class StartChunk, class Visitor, BlockShape kShape>
__device__ __forceinline__ void for_each_task(const LayerParams& params, SharedState<kShape>& shared,
                                              StartChunk start_chunk, Visitor visit) {
  Cursor queue;
#pragma unroll 1
  for (int first_token = 0;; first_token += params.plan.chunk_tokens) {
    start_chunk(first_token);
#pragma unroll 1
    for (bool is_over = false; !is_over; queue.advance(kNumTaskSlots)) {
      TaskSlot& slot = shared.slots[queue.idx()];
      slot.posted.wait(queue.parity());
      visit(slot, ptx::uniform(slot.task.kind), queue.parity());
      const bool is_last = ptx::uniform(slot.task.is_last);
      is_over = ptx::uniform(slot.task.kind) == TaskKind::kEndOfChunk;
      arrive_as_warp(slot.done);
      if (is_last) return;
    }
  }
}

}  // namespace moesaic::gpu
