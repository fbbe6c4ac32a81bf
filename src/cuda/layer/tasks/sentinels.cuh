// In a short launch, a sum sees from the partial rows themselves that FC2 has stored them. That saves a
// release and a trip to L2, which come to a microsecond on an H100.
//
// The workspace may hold anything, so FC1's tiles first fill the rows with a sentinel. FC2 and the sums both
// wait for that.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/layer/shared_state.cuh"

namespace moesaic::gpu {

constexpr uint32_t kSentinel = 0xFF81FF81;  // Two signalling NaNs, which no rounding gives.

// The token loaders do this. Each of a row tile's tiles takes as much of its partial rows as it has of the
// strips.
template <BlockShape kShape>
__device__ void mark_partials(const LayerParams& params, const Task& tile) {
  const Rows partials = params.gemms[1].output.rows;
  const int num_vectors = tile.rows.count * static_cast<int>(partials.row_bytes / kVectorBytes);
  const int strip_vectors = quotient(num_vectors, params.gemms[0].layout.num_strips) + 1;
  const int end = std::min(tile.span.end() * strip_vectors, num_vectors);
  auto* vectors = reinterpret_cast<uint4*>(partials.row(tile.rows.first));
#pragma unroll 1
  for (int idx = tile.span.first * strip_vectors + ptx::thread_idx() % kShape.token_threads(); idx < end;
       idx += kShape.token_threads())
    vectors[idx] = {kSentinel, kSentinel, kSentinel, kSentinel};
}

template <size_t kCount>
__device__ bool warp_has_sentinel(const std::array<uint4, kCount>& vectors) {
  bool has_sentinel = false;
#pragma unroll
  for (const uint4& words : vectors) {
    has_sentinel |= words.x == kSentinel, has_sentinel |= words.y == kSentinel;
    has_sentinel |= words.z == kSentinel, has_sentinel |= words.w == kSentinel;
  }
  return __any_sync(ptx::kAllLanes, has_sentinel) != 0;
}

}  // namespace moesaic::gpu
