// An expert layer, or a linear one, in one persistent launch.
//
//   experts          ids --sort--> rows, by expert
//                    x --(quantize)--> FC1 --(quantize)--> intermediate --> FC2 --> partials --sum--> out
//   a whole block    x --route--> ids, and as above. Shared experts are more experts, which every token takes
//   linear           x --(quantize)--> FC1 --(sum of the parts of K)--> out
//   expert-parallel  x --dispatch--> other ranks' experts, as above --combine--> out
//
// The work is a list of tasks (plan/schedule.h). In each block they pass down a queue of four roles:
//
//   scheduler      claims a task, posts it, and streams its weights into the ring of stages
//   token loaders  wait for the tasks that it depends on, and gather its tokens into the ring
//   math warps     run it
//   publisher      tells other blocks that it has finished
//
// Only the token loaders wait for other blocks, so FC2's weights arrive while FC1 is finishing.
#pragma once

#include "cuda/layer/engines/engine.cuh"
#include "cuda/layer/expert_parallel/dispatch_combine.cuh"
#include "cuda/layer/loaders/prefetch.cuh"
#include "cuda/layer/params.h"
#include "cuda/layer/roles/dependencies.cuh"
#include "cuda/layer/roles/publisher.cuh"
#include "cuda/layer/roles/scheduler.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/layer/tasks/quantize.cuh"
#include "cuda/layer/tasks/route.cuh"
#include "cuda/layer/tasks/sentinels.cuh"
#include "cuda/layer/tasks/sort.cuh"
#include "cuda/layer/tasks/sum.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/ptx/launch.cuh"
#include "format/packings.h"

namespace moesaic::gpu {

template <class Weights, class Policy, BlockShape kShape>
__device__ __forceinline__ void run_tasks(const LayerParams& params, SharedState<kShape>& shared) {
  constexpr Operand kOperand = kRulesOf<Weights, Policy>.operand;
  if constexpr (!kRulesOf<Weights, Policy>.has_tokens_as_rows) {
    if (params.routes()) route_in_block(params, shared);
  }
  if (params.plan.sorting == Sorting::kInEveryBlock) {
    count_pairs<1>(params, shared, {0, params.call.num_tokens});
    sort_in_block(params, shared, {0, params.call.num_tokens});
  }
  Cursor ring;
  const auto start_chunk = [&](int first_token) {
    if (params.plan.sorting != Sorting::kByTasks) return;
    MathBarrier<kShape>::sync();  // A slower warp may still be using the tables.
    count_pairs<kLongBatch<kShape>>(params, shared,
                                    chunk_from(first_token, shared.num_tokens(params), params.plan));
  };
  // Left to itself, the compiler makes a function of a body this large. Where such a function calls another,
  // ptxas 13.0 fails to save some registers over the call.
  for_each_task(params, shared, start_chunk,
                [&](TaskSlot& slot, TaskKind kind, uint32_t parity) __attribute__((always_inline)) {
                  const Task& task = slot.task;
                  const auto wait = [&] { slot.ready.wait(parity); };
                  if (makes_input<Weights>(params, kind))
                    make_input<Weights, kOperand>(params, shared, task, kind, wait);
                  // Otherwise a tile need not wait until it is ready, since its tokens come only then.
                  if (is_tile(kind)) return Policy::template run_tile<Weights>(params, shared, slot, ring);
                  if (kind == TaskKind::kSum) return sum(params, shared, task, wait);
                  wait();
                  if (kind == TaskKind::kSort) {
                    clear_output<kShape>(params, task.chunk, task.rows);
                    sort(params, shared, task.chunk, task.span);
                  }
                });
}

template <class Weights, class Policy, BlockShape kShape>
__device__ void load_tokens(const LayerParams& params, SharedState<kShape>& shared) {
  Cursor ring;
  int launch_count = 0;
  if (params.plan.sorting == Sorting::kInEveryBlock) SortedBarrier<kShape>::sync();
  for_each_task(
      params, shared, [](int) {},
      [&](TaskSlot& slot, TaskKind kind, uint32_t) {
        wait_until_ready<kShape>(params, slot, launch_count);
        if (is_tile(kind)) Policy::template load_tokens<Weights>(params, shared, slot, ring);
        if (kind == TaskKind::kFc1 && params.plan.polls_partials()) mark_partials<kShape>(params, slot.task);
      });
  clear_counters_if_last<kShape>(params);
}

template <WeightPolicy Weights, EnginePolicy<Weights> Policy>
__global__ void __launch_bounds__(kShapeOf<Policy>.num_threads(), 1)
    layer(const __grid_constant__ LayerParams params) {
  if constexpr (Policy::kIsCompiled) {
    constexpr BlockShape kShape = kShapeOf<Policy>;
    // Where ranks share a GPU, the next kernel's waiting blocks could take the SMs of a rank that this one
    // waits for.
    const Beside beside = params.call.beside;
    if (!params.is_expert_parallel() && beside != Beside::kNextLaunch) ptx::allow_next_kernel();
    prefetch_early(params.prefetches, kShape.num_threads() - 1 - ptx::thread_idx());
    SharedState<kShape>& shared = start_block<kShape>();
    if (params.is_expert_parallel() && !dispatch<Weights>(params, shared)) return;
    if constexpr (kShape.own_warps > 0) Policy::template set_up<Weights>(shared);
    const int warp_idx = ptx::warp_idx();
    const bool is_loader = warp_idx >= kShape.math_warps && warp_idx != kShape.publisher_warp();
    if (beside != Beside::kLaunchBefore && (!is_loader || !starts_early(params)))
      ptx::wait_for_earlier_kernels();
    // The launch beside this one starts only now, and so need not wait for earlier kernels itself.
    if (beside == Beside::kNextLaunch) ptx::allow_next_kernel();
    if (warp_idx < kShape.math_warps) {
      if constexpr (kShape.moves_registers()) ptx::grow_registers_to<kShape.math_registers>();
      run_tasks<Weights, Policy>(params, shared);
      if (params.is_expert_parallel()) combine(params, shared);
    } else {
      if constexpr (kShape.moves_registers()) ptx::shrink_registers_to<kShape.other_registers>();
      if (warp_idx == kShape.scheduler_warp()) {
        schedule_tasks<Weights, Policy>(params, shared);
      } else if (warp_idx == kShape.publisher_warp()) {
        if (params.plan.sorting == Sorting::kInEveryBlock && !params.routes())
          prefetch_first_token(params, shared);
        publish_tasks(params, shared);
      } else if (kShape.own_warps == 0 || warp_idx < kShape.first_own_warp()) {
        load_tokens<Weights, Policy>(params, shared);
      } else if constexpr (kShape.own_warps > 0) {
        Policy::template run_own_warp<Weights>(params, shared);
      }
      if constexpr (ptx::kIsBeforeHopper) ptx::wait_for_copies();  // Their barriers are told by this warp.
    }
  } else {
    __trap();  // Planning refuses this engine on this GPU.
  }
}

constexpr bool any_packing(Packing /*packing*/) { return true; }

// These are all the instantiations. Each engine has a file that asks for its own, so that they compile side
// by side.
template <class Policy, bool (*kIsWanted)(Packing) = any_packing>
const void* kernel_of(Packing packing) {
  return with_packing(packing, [&]<class Weights>() -> const void* {
    if constexpr (has_engine(Weights::kPacking, Policy::kEngine) && kIsWanted(Weights::kPacking))
      return reinterpret_cast<const void*>(layer<Weights, Policy>);
    return nullptr;
  });
}

}  // namespace moesaic::gpu
