// The sum task: weighs a token's partial rows and adds them in FP32, in slot order.
// An item is 256 columns of one token, and a warp takes one at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cstdint>

#include "common/integers.h"
#include "cuda/parts/block.cuh"
#include "cuda/parts/rounding.cuh"
#include "cuda/parts/route.cuh"

namespace moesaic::gpu {

constexpr int kLaneColumns = kSumItemColumns / kWarpLanes;
using LaneSums = std::array<float, kLaneColumns>;

__device__ inline float routing_weight(const StridedMatrix& weights, int token, int slot) {
  if (weights.dtype == DType::kFp32) return weights.at<float>(token, slot);
  const uint16_t bits = weights.at<uint16_t>(token, slot);
  return weights.dtype == DType::kBf16 ? widen_bf16(bits).x : __half2float(__ushort_as_half(bits));
}

__device__ inline void add_weighted(LaneSums& sums, float weight, uint4 partial) {
  const std::array<uint32_t, 4> words{partial.x, partial.y, partial.z, partial.w};
#pragma unroll
  for (int i = 0; i < kLaneColumns / 2; ++i) {
    const float2 pair = widen_bf16(words[i]);
    sums[2 * i] = fmaf(weight, pair.x, sums[2 * i]);
    sums[2 * i + 1] = fmaf(weight, pair.y, sums[2 * i + 1]);
  }
}

__device__ inline void store_output(const LayerParams& params, int token, int column, const LaneSums& sums) {
  const StridedMatrix& out = params.call.out;
  if (params.is_out_in_vectors) {
    reinterpret_cast<uint4&>(out.at<uint16_t>(token, column)) = {
        round_to_bf16(sums[0], sums[1]), round_to_bf16(sums[2], sums[3]), round_to_bf16(sums[4], sums[5]),
        round_to_bf16(sums[6], sums[7])};
  } else {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      out.at<__nv_bfloat16>(token, column + i) = __float2bfloat16_rn(sums[i]);
  }
}

// Where an item lies, and, in lane j, the row and the weight of its token's slot j.
struct SumItem {
  int token, column;
  int row;
  float weight;
};

__device__ inline SumItem look_up(const LayerParams& params, Block& block, Span chunk, int item_idx) {
  const int top_k = params.call.top_k, lane = ptx::lane_idx();
  const int token_items = ceil_div(params.layout.hidden, kSumItemColumns),
            token = quotient(item_idx, token_items);
  const int column = (item_idx - token * token_items) * kSumItemColumns + lane * kLaneColumns;
  if (lane >= top_k) return {token, column, kNoRow, 0};
  return {token, column, routes_of(params, block).row_of_pair[token * top_k + lane],
          routing_weight(params.call.topk_weights, chunk.first + token, lane)};
}

template <class Wait>
__device__ void sum_slots(const LayerParams& params, Block& block, Span chunk, Span items,
                          Wait wait_until_ready) {
  constexpr int kBatch = 10;  // Loads in flight: one trip to memory for a top-k up to this.
  const int hidden = params.layout.hidden, top_k = params.call.top_k;
  const uint16_t* partials = params.workspace<uint16_t>(params.plan.workspace.partials);
  int item_idx = items.first + ptx::warp_idx();
  if (item_idx >= items.end()) return;
  // Each item is looked up one ahead: the first while FC2 finishes, if the block has its own routes.
  if (!params.plan.sorts_in_every_block) wait_until_ready();
  SumItem next = look_up(params, block, chunk, item_idx);
  wait_until_ready();
#pragma unroll 1
  while (item_idx < items.end()) {
    const auto [token, column, own_row, own_weight] = next;
    item_idx += kNumMathWarps;
    if (item_idx < items.end()) next = look_up(params, block, chunk, item_idx);

    LaneSums sums{};
#pragma unroll 1
    for (int first_slot = 0; first_slot < top_k; first_slot += kBatch) {
      std::array<uint4, kBatch> batch{};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = __shfl_sync(ptx::kAllLanes, own_row, first_slot + i);
        if (first_slot + i < top_k && row != kNoRow && column < hidden) {
          batch[i] = __ldcg(reinterpret_cast<const uint4*>(partials + (row * hidden + column)));
        }
      }
      // The weight of a slot that names no expert may be anything, NaN included.
      const float live_weight = own_row == kNoRow ? 0 : own_weight;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = __shfl_sync(ptx::kAllLanes, live_weight, first_slot + i);
        if (first_slot + i < top_k) add_weighted(sums, weight, batch[i]);
      }
    }
    if (column < hidden) store_output(params, chunk.first + token, column, sums);
  }
}

}  // namespace moesaic::gpu
