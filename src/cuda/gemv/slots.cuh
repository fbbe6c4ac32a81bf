// Finds one token's experts: the caller's ids, or the router's choice. Each block multiplies a few of the
// router's rows and publishes those logits, and its last warp then reads them all.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/gemv/shared_state.cuh"
#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/rows/ids.cuh"
#include "cuda/router/lanes.cuh"
#include "cuda/router/product.cuh"
#include "cuda/router/published.cuh"
#include "route/token.h"

namespace moesaic::gpu {

// Of a row of the router with x, over the columns from `first_column` that a warp takes at a time.
__device__ inline float multiply_columns(const routing::Product& product, int row, int first_column) {
  constexpr int kSegments = kGemvRouterColumns / kSegmentColumns;
  const StridedMatrix& matrix = row < product.num_experts ? product.weight : product.gate;
  const bool is_fp32 = matrix.dtype == DType::kFp32;
  const int column = first_column + own_lane() * kLaneColumns, width = is_fp32 ? 2 : 1;
  const int64_t first_weight = (row < product.num_experts ? row * matrix.row_stride : 0) + column;
  const auto* weights =
      reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(matrix.data) + first_weight * width);
  const auto* tokens = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(product.x.data) + column);
  std::array<std::array<uint4, 2>, kSegments> weight_words{};
  std::array<uint4, kSegments> token_words{};
#pragma unroll
  for (int i = 0; i < kSegments; ++i) {
    if (column + i * kSegmentColumns >= product.hidden) continue;
    token_words[i] = tokens[i * kWarpLanes], weight_words[i][0] = weights[i * kWarpLanes * width];
    if (is_fp32) weight_words[i][1] = weights[i * kWarpLanes * width + 1];
  }
  std::array<float, kSegments> sums{};
#pragma unroll
  for (int i = 0; i < kSegments; ++i) {
    const LaneColumns x = widen_columns(token_words[i], product.x.dtype == DType::kFp16);
    const LaneColumns w = is_fp32 ? __builtin_bit_cast(LaneColumns, weight_words[i])
                                  : widen_columns(weight_words[i][0], matrix.dtype == DType::kFp16);
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) sums[i] = fmaf(x[j], w[j], sums[i]);
  }
  static_assert(kSegments == 4);
  return WarpLanes::sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Those of any block.
__device__ inline void publish_logits(const GemvParams& params, GemvShared& shared, int block_idx) {
  const routing::Product& product = params.product;
  const int row_items = ceil_div<unsigned>(product.hidden, kGemvRouterColumns),
            first_row = block_idx * params.plan.router_rows;
  const int num_rows = std::min(params.plan.router_rows, product.num_rows() - first_row);
  const int own_row = static_cast<int>(threadIdx.x);
  const float bias = own_row < num_rows ? bias_of(product, first_row + own_row) : 0;
#pragma unroll 1
  for (int idx = own_warp(); idx < num_rows * row_items; idx += kGemvWarps) {
    const int row = quotient(idx, row_items);
    const float part =
        multiply_columns(product, first_row + row, (idx - row * row_items) * kGemvRouterColumns);
    if (own_lane() == 0) shared.logit_parts[idx] = part;
  }
  GemvBarrier::sync();
  if (own_row >= num_rows) return;
  float logit = 0;
#pragma unroll 4
  for (int idx = 0; idx < row_items; ++idx) logit += shared.logit_parts[own_row * row_items + idx];
  publish(logit_word(*params.published, product, 0, first_row + own_row), routing::key_of(logit + bias));
}

class Slots {
 public:
  __device__ Slots(const GemvParams& params, GemvShared& shared)
      : params_(params),
        shared_(shared),
        router_(params.router,
                {shared.at<routing::Quad>(params.plan.scratch_offset), params.router.num_experts}) {}

  // Fills the live slots, and ends with a barrier. The warps call meanwhile() while they would otherwise
  // wait.
  template <class Action>
  __device__ void find(Action meanwhile) {
    const bool is_last_warp = own_warp() == kLastWarp;
    const LayerCall& call = params_.call;
    const int slot = own_lane();
    int expert_idx =
        slot < call.top_k ? slot : kNoExpert;  // All are shared, unless there are ids or a router.
    if (is_last_warp && slot < call.top_k && call.topk_ids.data != nullptr)
      expert_idx = expert_of(call, params_.spec.layout, 0, slot);
    const bool is_padding = params_.router.slots.pads(0);
    // This ends however few blocks are running: one that has waited for long multiplies the missing rows
    // itself.
#pragma unroll 1
    for (int block_idx = blockIdx.x, patience = kPatience;; block_idx = shared_.missing, patience = 1) {
      if (params_.routes()) publish_logits(params_, shared_, block_idx);
      if (patience == kPatience) meanwhile();
      const bool has_come = !is_last_warp || !params_.routes() || wait_for_logits(patience);
      if (is_last_warp && has_come) {
        if (params_.routes()) {
          router_.choose(0, is_padding, shared_.slot_experts.data());
          expert_idx = slot < call.top_k ? shared_.slot_experts[slot] : kNoExpert;
        }
        const uint32_t live = __ballot_sync(ptx::kAllLanes, expert_idx != kNoExpert);
        if (expert_idx != kNoExpert) shared_.live[__popc(live & ((1U << slot) - 1))] = {slot, expert_idx};
        if (slot == 0) shared_.num_live = __popc(live);
      }
      if (GemvBarrier::all(has_come)) return;
    }
  }

  // Only the output needs the weights, so this can wait until the block has published its activations.
  __device__ void weigh() const {
    if (own_warp() != kLastWarp) return;
    if (params_.routes())
      return router_.weigh(0, routing::value_of(gate_), shared_.slot_weights.data(),
                           /*tells_caller=*/blockIdx.x == 0);
    const LayerCall& call = params_.call;
    if (const int slot = own_lane(); slot < call.top_k + (call.shared_results.data != nullptr ? 1 : 0))
      shared_.slot_weights[slot] =
          call.topk_weights.data != nullptr ? load_float(call.topk_weights, 0, slot) : 1;
  }

 private:
  __device__ bool wait_for_logits(int patience) {
    const routing::Product& product = params_.product;
    router_.load_biases();
#pragma unroll 1
    for (int trips = 0; trips < patience; ++trips) {
      gate_ = read_logits(*params_.published, product, 0, router_.logits());
      if (gate_ != routing::kUnavailable) return true;
    }
    const int num_rows = product.num_rows(), block_rows = params_.plan.router_rows;
    const int missing = missing_share(params_.plan.num_blocks, [&](int block_idx) {
      return block_idx * block_rows < num_rows &&
             peek(logit_word(*params_.published, product, 0, block_idx * block_rows)) == 0;
    });
    if (own_lane() == 0) shared_.missing = missing;
    return false;
  }

  const GemvParams& params_;
  GemvShared& shared_;
  routing::TokenRouter<WarpLanes> router_;
  uint32_t gate_ = routing::kUnavailable;
};

}  // namespace moesaic::gpu
