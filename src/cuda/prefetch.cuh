// The kernels' side of prefetch.h.
#pragma once

#include "cuda/prefetch.h"
#include "cuda/ptx/copy.cuh"

namespace moesaic::gpu {

// Each thread brings a number of its own, and the lowest ask.
__device__ inline void prefetch_early(const EarlyPrefetches& prefetches, unsigned idx) {
  if (idx >= prefetches.size()) return;
  const auto [data, stride, bytes, num_blocks] = prefetches[idx];
  if (blockIdx.x < num_blocks) ptx::prefetch_to_l2(data + int64_t{stride} * blockIdx.x, bytes);
}

}  // namespace moesaic::gpu
