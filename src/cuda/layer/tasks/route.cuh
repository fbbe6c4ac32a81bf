// The router, inside the launch. The math warps run it before their first task.
//
// Each block multiplies a small tile of the logits and publishes it. A warp of every block then reads all of
// one token's logits and chooses its experts, so the blocks agree on the routes after a single exchange.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cuda/atomic>

#include "common/integers.h"
#include "cuda/layer/loaders/prefetch.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/router/lanes.cuh"
#include "cuda/router/product.cuh"
#include "route/token.h"

namespace moesaic::gpu {

// For each run of tokens there are the experts' tiles, and then the gate's if there is one.
class LogitTiles {
 public:
  __device__ explicit LogitTiles(const LayerParams& params)
      : params_(params), product_(params.router.product), shape_(params.router.tile) {}

  [[nodiscard]] __device__ int count() const {
    return across() * quotient(product_.num_tokens + shape_.tokens - 1, shape_.tokens);
  }

  struct Tile {
    bool is_gate;
    Span rows, tokens;
  };
  [[nodiscard]] __device__ Tile at(int idx) const {
    const int down = quotient(idx, across()), first_token = down * shape_.tokens,
              first_row = (idx - down * across()) * shape_.experts;
    const bool is_gate = first_row >= product_.num_experts;
    return {
        is_gate,
        is_gate ? Span{0, 1} : Span{first_row, std::min(shape_.experts, product_.num_experts - first_row)},
        {first_token, std::min(shape_.tokens, product_.num_tokens - first_token)}};
  }

  [[nodiscard]] __device__ uint32_t& key(bool is_gate, int token, int row) const {
    const int token_words = routing::num_quads(product_.num_experts) * routing::kQuadWords;
    return is_gate ? params_.logits->gates[token] : params_.logits->keys[token * token_words + row];
  }

 private:
  [[nodiscard]] __device__ int across() const {
    return quotient(product_.num_experts + shape_.experts - 1, shape_.experts) +
           (product_.has_gate() ? 1 : 0);
  }

  const LayerParams& params_;
  const routing::Product& product_;
  LogitTile shape_;
};

using PublishedKey = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

template <BlockShape kShape>
__device__ void publish_logits(const LayerParams& params, SharedState<kShape>& shared, int tile_idx) {
  static_assert(kShape.math_warps == kLogitParts);
  const routing::Product& product = params.router.product;
  const LogitTiles tiles(params);
  const auto [is_gate, rows, tokens] = tiles.at(tile_idx);
  const int thread_idx = ptx::thread_idx(), row = thread_idx / kOctetTokens,
            token = thread_idx % kOctetTokens;
  const bool has_logit = row < rows.count && token < tokens.count;
  const float bias = has_logit && !is_gate ? bias_of(product, rows.first + row) : 0;
  shared.logit_parts.put(multiply_octets<false>(
      logit_part(product, is_gate ? product.gate : product.weight, rows, tokens), true));
  MathBarrier<kShape>::sync();
  // The first to publish a logit wins. A block that starts late may find that `out` has replaced x.
  if (has_logit) {
    atomicCAS(&tiles.key(is_gate, tokens.first + token, rows.first + row), routing::kUnavailable,
              routing::key_of(shared.logit_parts.total(thread_idx, bias)));
  }
}

// Copies a token's keys to the warp's scratch. Returns its gate's, or kUnavailable if some have yet to come.
__device__ inline uint32_t read_logits(const LayerParams& params, int token, routing::Words to) {
  constexpr int kBatch = 4;
  const routing::Product& product = params.router.product;
  const LogitTiles tiles(params);
  const int num_quads = routing::num_quads(product.num_experts);
  const auto* from = reinterpret_cast<const uint4*>(&tiles.key(false, token, 0));
  const uint32_t gate = product.has_gate()
                            ? PublishedKey(tiles.key(true, token, 0)).load(cuda::memory_order_relaxed)
                            : routing::key_of(routing::kOpenGate);
  int num_come = 0;
#pragma unroll 1
  for (int first = ptx::lane_idx(); first < num_quads; first += kBatch * kWarpLanes) {
    std::array<uint4, kBatch> batch{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarpLanes < num_quads) batch[i] = ptx::load_relaxed(from + first + i * kWarpLanes);
    }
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

// One that nobody has published, or else the count of tiles. Each block looks in another order. Every warp
// gets the same.
template <BlockShape kShape>
__device__ int missing_tile(const LayerParams& params, SharedState<kShape>& shared) {
  const LogitTiles tiles(params);
  if (ptx::warp_idx() == 0) {
    uint32_t nearest = UINT32_MAX;
#pragma unroll 1
    for (int idx = ptx::lane_idx(); idx < tiles.count(); idx += kWarpLanes) {
      const auto [is_gate, rows, tokens] = tiles.at(idx);
      if (PublishedKey(tiles.key(is_gate, tokens.first, rows.first)).load(cuda::memory_order_relaxed) ==
          routing::kUnavailable)
        nearest = std::min(nearest, idx ^ blockIdx.x);
    }
    nearest = __reduce_min_sync(ptx::kAllLanes, nearest);
    if (ptx::lane_idx() == 0)
      shared.routing.warp_totals[0] = nearest == UINT32_MAX ? tiles.count() : nearest ^ blockIdx.x;
  }
  MathBarrier<kShape>::sync();
  return static_cast<int>(shared.routing.warp_totals[0]);
}

// Fills the block's slots. Until the first task is posted, the rest of shared memory is free for scratch.
template <BlockShape kShape>
__device__ void route_in_block(const LayerParams& params, SharedState<kShape>& shared) {
  static_assert(kMaxRoutedTokens <= kShape.math_warps);
  constexpr int kPatience = 32;  // Trips to L2.
  const routing::Call& call = params.router.call;
  const int token = ptx::warp_idx(), num_tiles = LogitTiles(params).count();
  const bool has_token = token < call.num_tokens;
  const routing::TokenRouter<WarpLanes> router(call,
                                               reinterpret_cast<routing::Quad*>(shared.side_buffer()) +
                                                   token * routing::Scratch::quads_for(call.num_experts));
  const bool is_padding = has_token && call.slots.pads(token);
  uint32_t gate = routing::kUnavailable;
  // This ends however few blocks are running: one that has waited for long multiplies the missing tiles
  // itself.
#pragma unroll 1
  for (int tile_idx = blockIdx.x, patience = kPatience;; patience = 1) {
#pragma unroll 1
    for (; tile_idx < num_tiles; tile_idx += params.plan.num_blocks) {
      publish_logits(params, shared, tile_idx);
      if (tile_idx + params.plan.num_blocks < num_tiles)
        MathBarrier<kShape>::sync();  // The parts have been read.
    }
    if (patience == kPatience && ptx::thread_idx() == kShape.math_threads() - 1)
      prefetch_shared_experts(params);
    if (has_token) router.load_biases();
#pragma unroll 1
    for (int trips = 0; has_token && gate == routing::kUnavailable && trips < patience; ++trips)
      gate = read_logits(params, token, router.logits());
    if (MathBarrier<kShape>::all(!has_token || gate != routing::kUnavailable)) break;
    tile_idx = missing_tile(params, shared);
  }
  if (has_token) {
    router.finish({token, routing::value_of(gate), is_padding}, shared.routing.slot_experts.data(),
                  shared.routed.slot_weights.data(), /*tells_caller=*/blockIdx.x == 0);
  }
}

}  // namespace moesaic::gpu
