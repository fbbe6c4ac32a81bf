// An expert layer, or a linear one, in one persistent launch.
//
//   experts   ids --route--> rows sorted by expert
//             x --(stage)--> FC1 --(finish)--> intermediate --> FC2 --> partials --sum--> out
//   linear    x --(stage)--> FC1 --(sum of the parts of K)--> out
//   spread    x --dispatch--> other ranks' experts, as above --combine--> out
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

#include "cuda/kernels/layer.h"
#include "cuda/parts/blanks.cuh"
#include "cuda/parts/block.cuh"
#include "cuda/parts/dependencies.cuh"
#include "cuda/parts/gemm.cuh"
#include "cuda/parts/home.cuh"
#include "cuda/parts/prefetch.cuh"
#include "cuda/parts/route.cuh"
#include "cuda/parts/scheduler.cuh"
#include "cuda/parts/stage.cuh"
#include "cuda/parts/sum.cuh"
#include "cuda/parts/token_loader.cuh"
#include "cuda/ptx/launch.cuh"
#include "format/packings.h"

namespace moesaic::gpu {

// Five warpgroups start with 96 registers a thread, and the one that does no math gives some up.
constexpr int kMathRegisters = 104, kOtherRegisters = 64;

template <class Weights, class Engine>
__device__ __forceinline__ void run_tasks(const LayerParams& params, Block& block) {
  constexpr Operand kOperand = operand_of(Engine::kEngine, Weights::kPacking);
  if (params.plan.sorting == Sorting::kInEveryBlock) {
    count_pairs<1>(params, block, {0, params.call.num_tokens});
    sort_in_block(params, block, {0, params.call.num_tokens});
  }
  Cursor ring;
  const auto start_chunk = [&](int first_token) {
    if (params.plan.sorting != Sorting::kByTasks) return;
    MathBarrier::sync();  // A slower warp may still be using the tables.
    count_pairs<kLongBatch>(params, block, chunk_from(first_token, block.num_tokens(params), params.plan));
  };
  // Left to itself, the compiler makes a function of a body this large. Where such a function calls another,
  // ptxas 13.0 fails to save some registers over the call.
  for_each_task(params, block, start_chunk,
                [&](TaskSlot& slot, TaskKind kind, uint32_t parity) __attribute__((always_inline)) {
                  const Task& task = slot.task;
                  const auto wait = [&] { slot.ready.wait(parity); };
                  if (makes_input<Weights>(params, kind))
                    make_input<Weights, kOperand>(params, block, task, kind, wait);
                  // Otherwise a tile need not wait until it is ready, since its tokens come only then.
                  if (is_tile(kind)) return multiply_tile<Weights, Engine>(params, block, slot, ring);
                  if (kind == TaskKind::kSum) return sum(params, block, task.chunk, task.span, wait);
                  wait();
                  if (kind == TaskKind::kRoute) {
                    clear_output(params, task.chunk, task.rows);
                    route(params, block, task.chunk, task.span);
                  }
                });
}

template <TileRules kRules>
__device__ void load_tokens(const LayerParams& params, Block& block) {
  Cursor ring;
  int launch_count = 0;
  if (params.plan.sorting == Sorting::kInEveryBlock) SortedBarrier::sync();
  for_each_task(
      params, block, [](int) {},
      [&](TaskSlot& slot, TaskKind kind, uint32_t) {
        wait_until_ready(params, slot, launch_count);
        if (is_tile(kind)) gather_tokens<kRules>(params, block, slot, ring);
        if (kind == TaskKind::kFc1 && params.plan.polls_partials()) blank_partials(params, slot.task);
      });
  clear_counters_if_last(params);
}

template <class Weights, class Engine>
__global__ void __launch_bounds__(kNumLayerThreads, 1) layer(const __grid_constant__ LayerParams params) {
  if constexpr (Engine::kIsCompiled) {
    // Where ranks share a GPU, the next kernel's waiting blocks could take the SMs of a rank that this one
    // waits for.
    if (!params.is_spread()) ptx::allow_next_kernel();
    Block& block = start_block();
    if (params.is_spread() && !dispatch<Weights>(params, block)) return;
    const int warp_idx = ptx::warp_idx();
    const bool is_loader = warp_idx >= kNumMathWarps && warp_idx != kPublisherWarp;
    if (!is_loader || !starts_early(params)) ptx::wait_for_earlier_kernels();
    if (warp_idx < kNumMathWarps) {
      ptx::grow_registers_to<kMathRegisters>();
      run_tasks<Weights, Engine>(params, block);
      if (params.is_spread()) combine(params, block);
    } else {
      ptx::shrink_registers_to<kOtherRegisters>();
      if (warp_idx == kSchedulerWarp) {
        schedule_tasks<Weights, kRulesOf<Weights, Engine>>(params, block);
      } else if (warp_idx == kPublisherWarp) {
        prefetch_weights(params);
        publish_tasks(params, block);
      } else {
        load_tokens<kRulesOf<Weights, Engine>>(params, block);
      }
    }
  } else {
    __trap();  // Planning refuses this engine on this GPU.
  }
}

// These are all the instantiations. Each engine has a file that asks for its own, so that they compile side
// by side.
template <class Engine>
const void* kernel_of(Packing packing) {
  return with_packing(packing, [&]<class Weights>() -> const void* {
    if constexpr (has_engine(Weights::kPacking, Engine::kEngine))
      return reinterpret_cast<const void*>(layer<Weights, Engine>);
    return nullptr;
  });
}

}  // namespace moesaic::gpu
