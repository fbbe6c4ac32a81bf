// An expert layer in one persistent launch.
//
//   ids --route--> rows sorted by expert
//   x --(stage)--> FC1 --finish--> intermediate --> FC2 --finish--> partials --sum--> out
//
// The work is a list of tasks (plan/schedule.h). In each block they pass down a queue of four roles:
//
//   scheduler      claims a task, posts it, and streams its weights into the ring of stages
//   token loaders  wait for the tasks that it depends on, and gather its tokens into the ring
//   math warps     run it
//   publisher      tells other blocks that it has finished
//
// Only the token loaders wait for other blocks, so FC2's weights arrive while FC1 is finishing.
#include <array>

#include "cuda/engines/mma.cuh"
#include "cuda/engines/wgmma.cuh"
#include "cuda/kernels/layer.h"
#include "cuda/parts/block.cuh"
#include "cuda/parts/dependencies.cuh"
#include "cuda/parts/gemm.cuh"
#include "cuda/parts/prefetch.cuh"
#include "cuda/parts/route.cuh"
#include "cuda/parts/scheduler.cuh"
#include "cuda/parts/stage.cuh"
#include "cuda/parts/sum.cuh"
#include "cuda/parts/token_loader.cuh"
#include "format/nvfp4.h"

namespace moesaic::gpu {
namespace {

// Five warpgroups start with 96 registers a thread, and the one that does no math gives some up.
constexpr int kMathRegisters = 104, kOtherRegisters = 64;

template <class Format, class Engine>
__device__ void run_tasks(const LayerParams& params, Block& block) {
  const Span first_chunk = chunk_from(0, params.call.num_tokens, params.plan);
  if (params.plan.sorts_in_every_block) {
    count_pairs<Engine::kRules, 1>(params, block, first_chunk);
    sort_in_block(params, block, first_chunk);
  } else {
    count_pairs<Engine::kRules, kLongBatch>(params, block, first_chunk);
  }
  Cursor ring;
  for_each_task(params, block, [&](TaskSlot& slot, uint32_t parity) {
    const Task& task = slot.task;
    if (is_tile(task.kind)) return multiply_tile<Format, Engine>(params, block, slot, ring);
    // A tile needs no such wait: its tokens come only once it is ready.
    const auto wait_until_ready = [&] { slot.ready.wait(parity); };
    if (task.kind == TaskKind::kSum) return sum_slots(params, block, task.chunk, task.span, wait_until_ready);
    wait_until_ready();
    if (task.kind == TaskKind::kRoute) {
      route(params, block, task.chunk, task.span);
    } else if (task.kind == TaskKind::kStage) {
      stage_tokens(params, task.chunk, task.span);
    } else if (!is_in_last_chunk(params, task)) {
      MathBarrier::sync();  // A slower warp may still be using the tables.
      count_pairs<Engine::kRules, kLongBatch>(
          params, block, chunk_from(task.chunk.end(), params.call.num_tokens, params.plan));
    }
  });
}

template <TileRules kRules>
__device__ void load_tokens(const LayerParams& params, Block& block) {
  Cursor ring;
  int num_finished = 0;
  if (params.plan.sorts_in_every_block) SortedBarrier::sync();
  for_each_task(params, block, [&](TaskSlot& slot, uint32_t) {
    wait_for_earlier_kinds(params, slot, num_finished);
    if (is_tile(slot.task.kind)) gather_tokens<kRules>(params, block, slot.task, ring);
  });
  clear_counters_if_last(params);
}

template <class Format, class Engine>
__global__ void __launch_bounds__(kNumLayerThreads, 1) moe_layer(const __grid_constant__ LayerParams params) {
  if constexpr (Engine::kIsCompiled) {
    Block& block = start_block();
    const int warp_idx = ptx::warp_idx();
    if (warp_idx < kNumMathWarps) {
      ptx::grow_registers_to<kMathRegisters>();
      run_tasks<Format, Engine>(params, block);
    } else {
      ptx::shrink_registers_to<kOtherRegisters>();
      if (warp_idx == kSchedulerWarp) {
        schedule_tasks<Format, Engine::kRules>(params, block);
      } else if (warp_idx == kPublisherWarp) {
        prefetch_weights(params);
        publish_tasks(params, block);
      } else {
        load_tokens<Engine::kRules>(params, block);
      }
    }
  } else {
    __trap();  // Planning refuses this engine on this GPU.
  }
}

template <class Format, class Engine>
const void* kernel() {
  return reinterpret_cast<const void*>(moe_layer<Format, Engine>);
}

}  // namespace

std::span<const LayerKernel> layer_kernels() {
  static const std::array kKernels{
      LayerKernel{Engine::kMma, kernel<Nvfp4, MmaEngine>()},
      LayerKernel{Engine::kWgmma, kernel<Nvfp4, WgmmaEngine>()},
  };
  return kKernels;
}

}  // namespace moesaic::gpu
