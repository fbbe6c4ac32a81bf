// The router, inside the launch. The math warps run it before their first task.
//
// Each block multiplies a small tile of the logits and publishes it. A warp of every block then reads all of
// one token's logits and chooses its experts, so the blocks agree on the routes after a single exchange.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/integers.h"
#include "cuda/layer/loaders/prefetch.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/router/lanes.cuh"
#include "cuda/router/product.cuh"
#include "cuda/router/published.cuh"
#include "route/token.h"

namespace moesaic::gpu {

struct TileOfLogits {
  Span rows, tokens;  // A row beyond the router's is the gate.
};

__device__ inline TileOfLogits tile_of_logits(const routing::InLaunch& router, int idx) {
  const LogitTile shape = router.tile;
  const int down = quotient(idx, shape.across), first_token = down * shape.tokens,
            first_row = (idx - down * shape.across) * shape.experts;
  return {{first_row, std::clamp(router.product.num_experts - first_row, 1, shape.experts)},
          {first_token, std::min(shape.tokens, router.product.num_tokens - first_token)}};
}

template <BlockShape kShape>
__device__ void publish_logits(const LayerParams& params, SharedState<kShape>& shared, int tile_idx) {
  const routing::Product& product = params.router.product;
  const auto [rows, tokens] = tile_of_logits(params.router, tile_idx);
  const int thread_idx = ptx::thread_idx(), row = thread_idx / kOctetTokens,
            token = thread_idx % kOctetTokens;
  const bool is_gate = rows.first >= product.num_experts,
             has_logit = row < rows.count && token < tokens.count;
  const float bias = has_logit ? bias_of(product, rows.first + row) : 0;
#pragma unroll 1
  for (int first_part = 0; first_part < kLogitParts; first_part += kShape.math_warps) {
    const int part_idx = first_part + ptx::warp_idx();
    const LogitPart part = logit_part(product, is_gate ? product.gate : product.weight,
                                      {is_gate ? 0 : rows.first, rows.count}, tokens, part_idx);
    shared.logit_parts.put(part_idx, multiply_octets<false>(part, true));
  }
  MathBarrier<kShape>::sync();
  if (has_logit) {
    publish(logit_word(*params.published, product, tokens.first + token, rows.first + row),
            routing::key_of(shared.logit_parts.total(thread_idx, bias)));
  }
}

// Every warp gets the same.
template <BlockShape kShape>
__device__ int missing_tile(const LayerParams& params, SharedState<kShape>& shared) {
  if (ptx::warp_idx() == 0) {
    const int idx = missing_share(params.router.tile.count, [&](int tile_idx) {
      const auto [rows, tokens] = tile_of_logits(params.router, tile_idx);
      return peek(logit_word(*params.published, params.router.product, tokens.first, rows.first)) == 0;
    });
    if (ptx::lane_idx() == 0) shared.routing.warp_totals[0] = idx;
  }
  MathBarrier<kShape>::sync();
  return static_cast<int>(shared.routing.warp_totals[0]);
}

// One of the tokens whose experts a warp chooses.
struct RoutedToken {
  int idx;
  bool exists, is_padding;
  uint32_t gate = routing::kUnavailable;

  [[nodiscard]] __device__ bool awaits_logits() const { return exists && gate == routing::kUnavailable; }
};

// Fills the block's slots. Until the first task is posted, the rest of shared memory is free for scratch.
template <BlockShape kShape>
__device__ void route_in_block(const LayerParams& params, SharedState<kShape>& shared) {
  constexpr int kWarpTokens = kMaxRoutedTokens / kShape.math_warps;
  static_assert(kWarpTokens == 1 || kWarpTokens == 2);
  const routing::Call& call = params.router.call;
  const int num_tiles = params.router.tile.count;
  std::array<RoutedToken, kWarpTokens> tokens;
#pragma unroll
  for (int i = 0, idx = ptx::warp_idx(); i < kWarpTokens; ++i, idx += kShape.math_warps)
    tokens[i] = {idx, idx < call.num_tokens, idx < call.num_tokens && call.slots.pads(idx)};
  const auto router_of = [&](const RoutedToken& token) {
    auto* scratch = reinterpret_cast<routing::Quad*>(shared.side_buffer()) +
                    token.idx * routing::Scratch::quads_for(call.num_experts);
    return routing::TokenRouter<WarpLanes>(call, {scratch, call.num_experts});
  };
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
#pragma unroll
    for (RoutedToken& token : tokens) {
      if (token.exists) router_of(token).load_biases();
#pragma unroll 1
      for (int trips = 0; token.awaits_logits() && trips < patience; ++trips)
        token.gate =
            read_logits(*params.published, params.router.product, token.idx, router_of(token).logits());
    }
    if (MathBarrier<kShape>::all(!tokens.front().awaits_logits() && !tokens.back().awaits_logits())) break;
    tile_idx = missing_tile(params, shared);
  }
#pragma unroll 1
  for (int i = 0; i < kWarpTokens && tokens.front().exists; ++i, tokens.front() = tokens.back()) {
    const RoutedToken& token = tokens.front();
    const auto router = router_of(token);
    router.choose(token.idx, token.is_padding, shared.routing.slot_experts.data());
    __syncwarp();
    if (token.idx == 0) prefetch_first_token(params, shared);
    router.weigh(token.idx, routing::value_of(token.gate), shared.routed.slot_weights.data(),
                 /*tells_caller=*/blockIdx.x == 0);
  }
  ptx::fence_async_proxy();  // Bulk copies will overwrite the scratch.
}

}  // namespace moesaic::gpu
