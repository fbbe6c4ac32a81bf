// The sum task. For experts it weighs a token's partial rows and adds them in slot order; for a linear
// layer it adds the parts of K in order. Both are in FP32. A warp takes a segment or two of a token at a
// time.
//
// Under expert parallelism, the sum goes to the token's own rank. Few of a token's experts are
// here, so a warp then takes a batch of segments, to have as many loads in flight.
#pragma once

#include <array>
#include <cstdint>

#include "common/integers.h"
#include "cuda/layer/expert_parallel/row_codec.cuh"
#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/rows/source_rows.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/layer/tasks/sentinels.cuh"
#include "cuda/layer/tasks/sort.cuh"
#include "cuda/ptx/chip.cuh"
#include "cuda/ptx/launch.cuh"

namespace moesaic::gpu {

// Where the lane's columns lie, and, in lane j, the row and the weight of the token's slot j.
struct SumItem {
  int token, column;
  int row;
  float weight;
  float shared_weight = 0;  // If the shared experts' results are given.
};

template <BlockShape kShape>
__device__ SumItem look_up(const LayerParams& params, SharedState<kShape>& shared, Span chunk, int item_idx) {
  const int top_k = params.call.top_k, lane = ptx::lane_idx();
  const int item_columns =
      params.is_expert_parallel() ? int{kBatchColumns} : sum_segments(kShape.math_warps) * kSegmentColumns;
  const int token = quotient(item_idx, params.plan.row_items.sum);
  const int column = (item_idx - token * params.plan.row_items.sum) * item_columns + lane * kLaneColumns;
  SumItem item{token, column, kNoRow, 0};
  if (params.spec.layout.is_linear()) return item;
  if (lane < top_k) {
    item.row = routes_of(params, shared).row_of_pair[token * top_k + lane];
    item.weight = weight_of(params, shared, chunk.first + token, lane);
  }
  if (params.call.shared_results.data != nullptr)
    item.shared_weight = weight_of(params, shared, chunk.first + token, top_k);
  return item;
}

__device__ inline void add_weighted(LaneColumns& sums, float weight, const LaneColumns& terms) {
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) sums[i] = fmaf(weight, terms[i], sums[i]);
}

// Calls meanwhile() while the rows are on their way.
template <int kSegments, class Action>
__device__ std::array<LaneColumns, kSegments> add_slots(const LayerParams& params, Span chunk,
                                                        const SumItem& item, Action meanwhile) {
  // Rows in flight: one trip to memory for a top-k up to this, shared experts included. With more,
  // Blackwell would spill what its main loops need.
  constexpr int kBatch = ptx::kIsBlackwell ? 8 : kSegments == 1 ? 12 : 10;
  const int top_k = params.call.top_k, columns_left = params.spec.layout.hidden - item.column;
  const Rows partials{params.gemms[1].output.rows.data + 2 * item.column,
                      params.gemms[1].output.rows.row_bytes};
  std::array<LaneColumns, kSegments> sums{};
  if (const StridedMatrix& given = params.call.shared_results; given.data != nullptr) {
    ptx::wait_for_earlier_kernels();  // Their launch may be running beside this one.
    const auto* row =
        reinterpret_cast<const uint4*>(&given.at<uint16_t>(chunk.first + item.token, 0) + item.column);
#pragma unroll
    for (int j = 0; j < kSegments; ++j) {
      if (j * kSegmentColumns < columns_left)
        add_weighted(sums[j], item.shared_weight, widen_columns(row[j * kWarpLanes], false));
    }
  }
#pragma unroll 1
  for (int first_slot = 0; first_slot < top_k; first_slot += kBatch) {
    // A shuffle wraps round to the lanes of earlier slots. The weight of a slot with no expert may be
    // anything, even NaN.
    const int own_row = ptx::lane_idx() < first_slot ? kNoRow : item.row;
    const float own_weight = own_row == kNoRow ? 0 : item.weight;
    std::array<int, kBatch> rows;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows[i] = __shfl_sync(ptx::kAllLanes, own_row, first_slot + i);
    std::array<uint4, std::size_t{kBatch} * kSegments> batch{};
    // This ends: the rows are those of earlier tasks, whose stores are as strong as these loads.
    do {
#pragma unroll
      for (int i = 0; i < kBatch * kSegments; ++i) {
        const int row = rows[i / kSegments], column = i % kSegments * kSegmentColumns;
        ptx::load_relaxed_if(row != kNoRow && column < columns_left, partials.row(row) + 2 * column,
                             batch[i]);
      }
    } while (params.plan.polls_partials() && warp_has_sentinel(batch));
    meanwhile();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i % 4 == 0 && first_slot + i >= top_k) break;
      const float weight = __shfl_sync(ptx::kAllLanes, own_weight, first_slot + i);
#pragma unroll
      for (int j = 0; j < kSegments; ++j)
        add_weighted(sums[j], weight, widen_columns(batch[i * kSegments + j], false));
    }
  }
  return sums;
}

template <int kSegments>
__device__ std::array<LaneColumns, kSegments> add_k_parts(const LayerParams& params, const SumItem& item) {
  const GemmOutput& parts = params.gemms[0].output;
  std::array<LaneColumns, kSegments> sums{};
#pragma unroll
  for (int j = 0, column = item.column; j < kSegments; ++j, column += kSegmentColumns) {
    const std::byte* columns = parts.rows.row(item.token) + column * sizeof(float);
    std::array<LaneColumns, kMaxKParts> loaded{};
#pragma unroll
    for (int part = 0; part < kMaxKParts; ++part) {
      if (part < params.plan.k_parts && column < params.spec.layout.intermediate) {
        loaded[part] = load_columns(columns + part * parts.k_part_bytes);
      }
    }
#pragma unroll
    for (const LaneColumns& part : loaded) add_weighted(sums[j], 1, part);
  }
  return sums;
}

__device__ inline void store_output(const LayerParams& params, int token, int column,
                                    const LaneColumns& sums) {
  const StridedMatrix& out = params.call.out;
  const int end_column = params.spec.layout.output_columns();
  uint4 words = round_columns(sums, out.dtype == DType::kFp16);
  if (params.is_out_in_vectors) {
    if (column < end_column) reinterpret_cast<uint4&>(out.at<uint16_t>(token, column)) = words;
    return;
  }
#pragma unroll 1
  for (int i = column; i < std::min(column + kLaneColumns, end_column); ++i) {  // Each leaves from the front.
    out.at<uint16_t>(token, i) = words.x;
    words = {__funnelshift_r(words.x, words.y, 16), __funnelshift_r(words.y, words.z, 16),
             __funnelshift_r(words.z, words.w, 16), words.w >> 16};
  }
}

__device__ inline void add_slots_and_send(const LayerParams& params, Span chunk, const SumItem& item) {
  const uint32_t live_slots = __ballot_sync(ptx::kAllLanes, item.row != kNoRow);
  if (live_slots == 0) return;
  SegmentBatch sums{};
  for_each_bit(live_slots, [&](int slot) {
    const std::byte* row = params.gemms[1].output.rows.row(__shfl_sync(ptx::kAllLanes, item.row, slot));
    const SegmentBatch terms = load_vectors<uint4>(row, item.column, params.spec.layout.hidden,
                                                   [](uint4 pairs) { return widen_columns(pairs, false); });
    const float weight = __shfl_sync(ptx::kAllLanes, item.weight, slot);
#pragma unroll
    for (int i = 0; i < kBatchSegments; ++i) add_weighted(sums[i], weight, terms[i]);
  });
  send_results(params, chunk.first + item.token, item.column, sums);
}

template <class Wait, BlockShape kShape>
__device__ void sum(const LayerParams& params, SharedState<kShape>& shared, const Task& task,
                    Wait wait_until_ready) {
  constexpr int kSegments = sum_segments(kShape.math_warps);
  const Span chunk = task.chunk, items = task.span;
  int item_idx = items.first + ptx::warp_idx();
  if (item_idx >= items.end()) return;
  // Each item is looked up one ahead: the first while FC2 finishes, if the block has its own routes.
  if (params.plan.sorting == Sorting::kByTasks) wait_until_ready();
  SumItem next = look_up(params, shared, chunk, item_idx);
  wait_until_ready();
#pragma unroll 1
  while (item_idx < items.end()) {
    const SumItem item = next;
    item_idx += kShape.math_warps;
    const auto look_ahead = [&] {
      if (item_idx < items.end()) next = look_up(params, shared, chunk, item_idx);
    };
    if (params.is_expert_parallel() || params.spec.layout.is_linear()) look_ahead();
    if (params.is_expert_parallel()) {
      add_slots_and_send(params, chunk, item);
      continue;
    }
    const auto sums = params.spec.layout.is_linear() ? add_k_parts<kSegments>(params, item)
                                                     : add_slots<kSegments>(params, chunk, item, look_ahead);
#pragma unroll
    for (int j = 0; j < kSegments; ++j)
      store_output(params, chunk.first + item.token, item.column + j * kSegmentColumns, sums[j]);
  }
}

}  // namespace moesaic::gpu
