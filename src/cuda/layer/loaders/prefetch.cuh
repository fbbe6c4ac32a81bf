// Gives memory something to do while the block sorts.
#pragma once

#include <algorithm>

#include "cuda/layer/shared_state.cuh"
#include "cuda/layer/tasks/sort.cuh"
#include "cuda/ptx/copy.cuh"

namespace moesaic::gpu {

// An expert's tiles all start with the first atoms of their strips, and each block asks for those of a few.
__device__ inline void prefetch_strips_of(const LayerParams& params, int expert_idx) {
  const GemmLayout& gemm = params.gemms[0].layout;
  const int bytes = params.plan.prefetch_bytes, strip_bytes = gemm.num_atoms * params.spec.layout.atom.bytes;
  if (expert_idx == kNoExpert || bytes == 0) return;
  const std::byte* first = params.expert(expert_idx) + gemm.atoms_offset;
  // The rows of 16-bit weights are not cut into atoms, so there it is whole strips.
  const bool is_row_major = params.spec.layout.atom.is_row_major;
#pragma unroll 1
  for (int strip = blockIdx.x; strip < gemm.num_strips; strip += params.plan.num_blocks)
    ptx::prefetch_to_l2(first + int64_t{strip} * (is_row_major ? bytes : strip_bytes), bytes);
}

// The first token's experts will be read, whatever the schedule turns out to be. Lane j takes slot j.
template <BlockShape kShape>
__device__ void prefetch_first_token(const LayerParams& params, const SharedState<kShape>& shared) {
  const int expert_idx = first_tokens_expert(params, shared);
  if (!params.call.is_shared(expert_idx)) prefetch_strips_of(params, expert_idx);
}

}  // namespace moesaic::gpu
