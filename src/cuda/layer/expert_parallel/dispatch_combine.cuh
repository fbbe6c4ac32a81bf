// The first and the last part of an expert-parallel layer: both work on the rank's own tokens.
//
//   dispatch   sends each token once to each rank that has any of its experts, and its routing to all
//   combine    adds the rows that those ranks have sent back, in their order
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/layer/expert_parallel/rank_barrier.cuh"
#include "cuda/layer/expert_parallel/row_codec.cuh"
#include "cuda/layer/rows/source_rows.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/layer/tasks/sort.cuh"
#include "cuda/layer/tasks/sum.cuh"
#include "cuda/ptx/launch.cuh"

namespace moesaic::gpu {

// Deals the items of some tokens to the first `num_warps` of every block, and calls visit(token, first
// column).
template <class Visitor>
__device__ void for_each_own_item(const LayerParams& params, int num_tokens, int row_items, int num_warps,
                                  Visitor visit) {
  const int num_blocks = params.plan.num_blocks;
#pragma unroll 1
  for (int idx = ptx::warp_idx() * num_blocks + static_cast<int>(blockIdx.x); idx < num_tokens * row_items;
       idx += num_warps * num_blocks) {
    visit(idx / row_items, idx % row_items * kBatchColumns);
  }
}

// In lane j, the rank that has the expert of a token's slot j, and which of its own that is. Or neither.
struct Owner {
  int rank = -1, expert = kNoExpert;

  // A bit for each rank that the token goes to.
  [[nodiscard]] __device__ uint32_t all_ranks() const {
    return __reduce_or_sync(ptx::kAllLanes, rank < 0 ? 0U : 1U << rank);
  }
};

__device__ inline Owner owner_of(const LayerParams& params, int token) {
  const StridedMatrix& ids = params.own.topk_ids;
  const int slot = ptx::lane_idx();
  if (slot >= params.call.top_k || token >= params.own.num_tokens) return {};
  const uint2 id = load_id(ids, id_address(ids, token, slot));
  const auto& firsts = params.exchange.first_experts;
  Owner owner;
#pragma unroll 1
  for (int rank = 0; rank < params.exchange.num_ranks; ++rank) {
    if (id.y == 0 && firsts[rank] <= id.x && id.x < firsts[rank + 1])
      owner = {rank, static_cast<int>(id.x - firsts[rank])};
  }
  return owner;
}

__device__ inline void send_routing(const LayerParams& params, int token, Owner owner) {
  const ExchangeSpec& exchange = params.exchange;
  const int slot = ptx::lane_idx(),
            idx = (token * exchange.num_ranks + exchange.rank) * params.call.top_k + slot;
  if (slot >= params.call.top_k) return;
#pragma unroll 1
  for (int rank = 0; rank < exchange.num_ranks; ++rank)
    reinterpret_cast<int*>(exchange.buffers[rank] + exchange.layout.ids_offset)[idx] =
        rank == owner.rank ? owner.expert : kNoExpert;
  if (owner.rank < 0) return;
  reinterpret_cast<float*>(exchange.buffers[owner.rank] + exchange.layout.weights_offset)[idx] =
      load_float(params.own.topk_weights, token, slot);
}

// `num_stale` tokens of the last call still have their ids in the others' slots.
__device__ inline void send_tokens(const LayerParams& params, InputFormat format, float stored_scale,
                                   int num_stale, int num_warps) {
  const ExchangeSpec& exchange = params.exchange;
  const int hidden = params.spec.layout.hidden, lane_column = ptx::lane_idx() * kLaneColumns;
  const int row_items = params.plan.row_items.sum, num_tokens = params.own.num_tokens;
  const auto load = [&](int token, int first_column) {
    return load_segments<SourceKinds{.fp32 = false, .codes = false, .strided = true}>(
        params.own.x, token, first_column + lane_column, hidden);
  };
  for_each_own_item(
      params, std::max(num_tokens, num_stale), row_items, num_warps, [&](int token, int first_column) {
        SegmentBatch batch{};
        float row_amax = 0;
    // A scale that spans the row takes a pass over all of it, which ends at this item.
#pragma unroll 1
        for (int items_left = token >= num_tokens                  ? 0
                              : format == InputFormat::kFp8Channel ? row_items
                                                                   : 1;
             items_left > 0; --items_left) {
          const int column = first_column + (items_left - 1) * kBatchColumns;
          batch = load(token, column < hidden ? column : column - row_items * kBatchColumns);
          if (format == InputFormat::kFp8Channel) row_amax = warp_amax(batch, row_amax);
        }
        const Owner owner = owner_of(params, token);
        if (first_column == 0) send_routing(params, token, owner);
        __syncwarp();
        const uint32_t ranks = owner.all_ranks();
        const int64_t row_offset =
            exchange.layout.tokens_offset +
            int64_t{token * exchange.num_ranks + exchange.rank} * exchange.layout.row_bytes;
#pragma unroll 1
        for (int segment = first_column;
             ranks != 0 && segment < std::min(first_column + kBatchColumns, hidden);
             segment += kSegmentColumns) {
          LaneColumns values = pop_front(batch);
          const float scale = format == InputFormat::kNone
                                  ? 1
                                  : round_segment<Operand::kE4m3>(format, values, row_amax, stored_scale);
          const WireColumns columns(values, scale, format, params.spec.dtype == DType::kFp16);
          for_each_bit(ranks, [&](int rank) {
            if (segment + lane_column < hidden)
              columns.store(exchange.buffers[rank] + row_offset, exchange.layout, segment + lane_column);
          });
        }
      });
}

// So that the output of a call that gave up is never taken for a good one.
__device__ inline void fill_with_nan(const LayerParams& params, int num_warps) {
  constexpr uint16_t kNan = 0x7FFF;  // In BF16 and in FP16.
  for_each_own_item(params, params.own.num_tokens, 1, num_warps, [&](int token, int) {
#pragma unroll 1
    for (int column = ptx::lane_idx(); column < params.spec.layout.hidden; column += kWarpLanes)
      params.call.out.at<uint16_t>(token, column) = kNan;
  });
}

// For the whole block. Returns whether the layer is to run.
template <class Weights, BlockShape kShape>
__device__ bool dispatch(const LayerParams& params, SharedState<kShape>& shared) {
  ptx::wait_for_earlier_kernels();
  const ExchangeSpec& exchange = params.exchange;
  const ExchangeHeader& header = header_of(exchange, exchange.rank);
  const Flag last =
      header.verdicts[kResultsSent];  // Neither changes until every block has come to the barrier.
  const int num_stale = ptx::uniform(header.num_tokens_sent);
  if (ptx::uniform(last.outcome) == Outcome::kMet) {
    const InputFormat format = exchange.token_format == InputFormat::kNone
                                   ? InputFormat::kNone
                                   : input_format_of<Weights>(params.spec);
    const float stored_scale = has_stored_scale(format) ? *params.call.x_global_scale : 1;
    send_tokens(params, format, stored_scale, num_stale, kShape.num_warps());
    // A receiver takes the tokens to have its own stored scale, so ranks must agree on that too.
    const Flag own{exchange.tag ^ __float_as_uint(stored_scale), static_cast<uint16_t>(params.own.num_tokens),
                   static_cast<uint8_t>(last.epoch + 1), Outcome::kMet};
    sync_ranks<BlockBarrier<kShape>>(params, shared, kTokensSent, own);
    if (ptx::uniform(shared.verdicts[kTokensSent].outcome) == Outcome::kMet) return true;
  }
  fill_with_nan(params, kShape.num_warps());
  return false;
}

// For the math warps, after their last task.
template <BlockShape kShape>
__device__ void combine(const LayerParams& params, SharedState<kShape>& shared) {
  const ExchangeSpec& exchange = params.exchange;
  Flag own = shared.verdicts[kTokensSent];
  own.num_tokens = params.own.num_tokens;
  sync_ranks<MathBarrier<kShape>>(params, shared, kResultsSent, own);
  if (ptx::uniform(shared.verdicts[kResultsSent].outcome) != Outcome::kMet)
    return fill_with_nan(params, kShape.math_warps);

  const SourceRows& results = params.own.results;
  const int hidden = params.spec.layout.hidden, lane_column = ptx::lane_idx() * kLaneColumns;
  for_each_own_item(
      params, params.own.num_tokens, params.plan.row_items.sum, kShape.math_warps,
      [&](int token, int first_column) {
        SegmentBatch sums{};
        for_each_bit(owner_of(params, token).all_ranks(), [&](int rank) {
          const int slot = token * exchange.num_ranks + rank;
          const SegmentBatch terms =
              load_segments<SourceKinds{.fp32 = false, .codes = true, .strided = false}>(
                  results, slot, first_column + lane_column, hidden);
#pragma unroll
          for (int i = 0; i < kBatchSegments; ++i) {
            const int column = std::min(first_column + i * kSegmentColumns + lane_column, hidden - 1);
            add_weighted(sums[i], result_scale(params, slot, column), terms[i]);
          }
        });
#pragma unroll 1
        for (int i = 0; i < kBatchSegments; ++i)
          store_output(params, token, first_column + i * kSegmentColumns + lane_column, pop_front(sums));
      });
}

}  // namespace moesaic::gpu
