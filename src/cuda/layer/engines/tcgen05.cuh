// The engine of SM100 and SM103. The tensor cores work by themselves, and keep their sums in tensor memory
// (plan/tensor_memory.h). The block has four more warps, the *tensor warps*, of which the first is the
// *issuer*.
//
//   stages --feeders--> buffers --issuer's MMAs--> sets of sums --math warps--> results
//      \______________________________/
//       tokens, and 16-bit or FP8 weights, by descriptor
//
// The feeders are the tensor warps, or for weights that take long to decode, the math warps. While the math
// warps store a tile, or run any other task, the tensor warps are on the next tile.
#pragma once

#include "cuda/layer/engines/engine.cuh"
#include "cuda/layer/engines/tcgen05/math_warps.cuh"
#include "cuda/layer/engines/tcgen05/queues.cuh"
#include "cuda/layer/engines/tcgen05/tensor_warps.cuh"
#include "cuda/layer/loaders/tokens_bulk.cuh"
#include "cuda/layer/loaders/tokens_gather.cuh"
#include "cuda/layer/loaders/weights.cuh"

namespace moesaic::gpu {

struct Tcgen05Engine {
  static constexpr Engine kEngine = Engine::kTcgen05;
  static constexpr bool kIsCompiled = ptx::kRunsTcgen05;
  using Shared = tensor::Shared;

  template <class Weights, class Action>
  static __device__ void load_weights(const LayerParams& params, Shared& shared, const Task& tile,
                                      TaskSlot& slot, WeightCursor& ring, Action before_last_stage) {
    stream_weights<tensor::kRules<Weights>>(params, shared, tile, slot, ring, before_last_stage);
  }

  template <class Weights>
  static __device__ void load_tokens(const LayerParams& params, Shared& shared, const TaskSlot& slot,
                                     Cursor& ring) {
    if constexpr (tensor::kRules<Weights>.may_copy_tokens_in_bulk) {
      if (params.plan.copies_tokens_in_bulk)
        return copy_tokens<tensor::kRules<Weights>>(params, shared, slot.task, ring);
    }
    gather_tokens<tensor::kRules<Weights>>(params, shared, slot, ring);
  }

  template <class Weights>
  static __device__ __forceinline__ void run_tile(const LayerParams& params, Shared& shared,
                                                  const TaskSlot& slot, Cursor& ring) {
    tensor::run_math_warp<Weights>(params, shared, slot, ring);
  }

  template <class Weights>
  static __device__ void set_up(Shared& shared) {
    tensor::set_up_queues<Weights>(shared);
  }

  template <class Weights>
  static __device__ void run_own_warp(const LayerParams& params, Shared& shared) {
    tensor::run_tensor_warp<Weights>(params, shared);
  }
};

}  // namespace moesaic::gpu
