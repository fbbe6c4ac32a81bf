// Gives memory something to do while the block routes.
#pragma once

#include <algorithm>

#include "cuda/layer/shared_state.cuh"
#include "cuda/layer/tasks/sort.cuh"
#include "cuda/ptx/copy.cuh"

namespace moesaic::gpu {

// The first token's experts will be read, whatever the schedule turns out to be. Lane j takes slot j,
// and each block asks for its own slice of the start of that expert.
__device__ inline void prefetch_weights(const LayerParams& params) {
  const int slot = ptx::lane_idx(), bytes = params.plan.prefetch_bytes;
  if (params.plan.sorting != Sorting::kInEveryBlock || slot >= params.call.top_k) return;
  const std::array id{load_id(params.call.topk_ids, id_address(params.call.topk_ids, 0, slot))};
  const int expert_idx = experts_of(params, id)[0];
  if (expert_idx != kNoExpert && bytes > 0)
    ptx::prefetch_to_l2(params.expert(expert_idx) + blockIdx.x * bytes, bytes);
}

}  // namespace moesaic::gpu
