// Logits, on their way from the block that multiplies them to all the others.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cuda/atomic>

#include "cuda/counters.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/warp.cuh"
#include "route/product.h"
#include "route/token.h"

namespace moesaic::gpu {

// After so many trips to L2, a block does the work of one that may not be running.
constexpr int kPatience = 32;

// The first to publish a word wins. A block that starts late may find that `out` has replaced x.
__device__ inline void publish(uint32_t& word, uint32_t value) { atomicCAS(&word, 0, value); }

__device__ inline uint32_t peek(uint32_t& word) {
  return cuda::atomic_ref<uint32_t, cuda::thread_scope_device>(word).load(cuda::memory_order_relaxed);
}

// The row after the router's last is the gate's.
__device__ inline uint32_t& logit_word(Published& published, const routing::Product& product, int token,
                                       int row) {
  const int token_words = routing::num_quads(product.num_experts) * routing::kQuadWords;
  return row >= product.num_experts ? published.gates[token] : published.logits[token * token_words + row];
}

// Copies a token's keys to the warp's scratch. Returns its gate's, or kUnavailable if some have yet to come.
__device__ inline uint32_t read_logits(Published& published, const routing::Product& product, int token,
                                       routing::Words to) {
  constexpr int kBatch = 4;
  const int num_quads = routing::num_quads(product.num_experts);
  const auto* from = reinterpret_cast<const uint4*>(&logit_word(published, product, token, 0));
  const uint32_t gate =
      product.has_gate() ? peek(published.gates[token]) : routing::key_of(routing::kOpenGate);
  int num_come = 0;
#pragma unroll 1
  for (int first = ptx::lane_idx(); first < num_quads; first += kBatch * kWarpLanes) {
    std::array<uint4, kBatch> batch{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      ptx::load_relaxed_if(first + i * kWarpLanes < num_quads, from + first + i * kWarpLanes, batch[i]);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto [x, y, z, w] = batch[i];
      num_come += std::min(x, 1U) + std::min(y, 1U) + std::min(z, 1U) + std::min(w, 1U);
      if (first + i * kWarpLanes < num_quads) to.quads[first + i * kWarpLanes] = {{x, y, z, w}};
    }
  }
  return ptx::uniform(
      __reduce_add_sync(ptx::kAllLanes, num_come) == product.num_experts ? gate : routing::kUnavailable);
}

// For a warp: one of `count` shares that is still missing, or else `count`. Each block looks in another
// order.
template <class Predicate>
__device__ int missing_share(int count, Predicate is_missing) {
  uint32_t nearest = UINT32_MAX;
#pragma unroll 1
  for (int idx = ptx::lane_idx(); idx < count; idx += kWarpLanes) {
    if (is_missing(idx)) nearest = std::min(nearest, idx ^ blockIdx.x);
  }
  nearest = __reduce_min_sync(ptx::kAllLanes, nearest);
  return nearest == UINT32_MAX ? count : static_cast<int>(nearest ^ blockIdx.x);
}

}  // namespace moesaic::gpu
