// Makes a GEMM's input from x, whenever that cannot be gathered as it is, or from FC1's FP32 results. The
// quantize tasks do so once for all tiles. In a small batch, each tile does so for itself instead.
//
// A warp takes an item at a time: some segments of a row, or the whole row if one scale spans it.
#pragma once

#include <algorithm>

#include "common/integers.h"
#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/rows/operand_rows.cuh"
#include "cuda/layer/rows/rounding.cuh"
#include "cuda/layer/rows/source_rows.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/layer/tasks/sort.cuh"
#include "format/block_scale.h"

namespace moesaic::gpu {

// Some columns of a row.
struct InputItem {
  bool is_x;
  int source_row;  // Of x or of the activations.
  int row;         // Of the OperandRows.
  int first_column, end_column;
  float stored_scale;
};

template <class Weights, Operand kOperand>
__device__ void make_item(const LayerParams& params, const InputItem& item, int k,
                          const OperandRows<kOperand>& to) {
  const InputFormat format = input_format_of<Weights>(params);
  constexpr bool kRounds = takes_rounded_inputs(Weights::kPacking);
  const SourceRows& source = params.sources[item.is_x ? 0 : 1];
  const bool is_quantized = format != InputFormat::kNone && source.scales.data != nullptr;
  const int lane_column = ptx::lane_idx() * kLaneColumns;

  // A scale that spans the row takes a pass of its own.
  float row_amax = 0;
#pragma unroll 1
  for (int pass = format == InputFormat::kFp8Channel && !is_quantized ? 0 : 1; pass < 2; ++pass) {
#pragma unroll 1
    for (int first = item.first_column; first < item.end_column; first += kBatchColumns) {
      SegmentBatch batch = load_segments<SourceKinds{.fp32 = kRounds, .codes = kRounds, .strided = true}>(
          source, item.source_row, first + lane_column, std::min(item.end_column, k));
      if (pass == 0) {
        row_amax = warp_amax(batch, row_amax);
        continue;
      }
#pragma unroll
      for (int i = 0, segment = first; i < kBatchSegments; ++i, segment += kSegmentColumns) {
        if (segment >= item.end_column) break;
        const int column = segment + lane_column;
        const float scale = format == InputFormat::kNone ? 1
                            : is_quantized
                                ? load_scale(source.scales, format, item.source_row, column, k)
                                : round_segment<kOperand>(format, batch[i], row_amax, item.stored_scale);
        store_operand<Weights::kPacking>(to, item.row, column, column < item.end_column, batch[i], scale);
      }
    }
  }
}

template <class Weights>
__device__ bool makes_input(const LayerParams& params, TaskKind kind) {
  if (is_tile(kind)) return takes_rounded_inputs(Weights::kPacking) && params.plan.rounds_in_tiles;
  return kind == TaskKind::kQuantizeInput || kind == TaskKind::kQuantizeHidden;
}

template <class Weights, Operand kOperand, class Wait, BlockShape kShape>
__device__ void make_input(const LayerParams& params, SharedState<kShape>& shared, const Task& task,
                           TaskKind kind, Wait wait_until_ready) {
  constexpr bool kRounds = takes_rounded_inputs(Weights::kPacking);
  const bool is_own = kRounds && is_tile(kind);
  const bool is_x = !kRounds || kind == TaskKind::kQuantizeInput || kind == TaskKind::kFc1;
  const bool is_routed = is_x && (is_own ? !params.spec.layout.is_linear() : params.plan.quantizes_each_row);
  const Gemm& gemm = params.gemms[is_x ? 0 : 1];
  const auto to = is_own ? tile_operands<kOperand>(shared, task)
                         : workspace_operands<kOperand>(gemm.input, task.rows.first);
  const int row_items = is_x ? params.plan.row_items.input : params.plan.row_items.hidden;
  const Span items = is_own ? Span{0, task.rows.count * row_items} : task.span;
  const int end_column = gemm.layout.num_atoms * atom_shape(Weights::kPacking).k;
  const int item_columns =
      quotient(ceil_div(end_column, kSegmentColumns) + row_items - 1, row_items) * kSegmentColumns;

  if (is_own) MathBarrier<kShape>::sync();  // A slower warp may still be reading the last tile's tokens.
  wait_until_ready();
#pragma unroll 1
  for (int item_idx = items.first + ptx::warp_idx(); item_idx < items.end(); item_idx += kShape.math_warps) {
    const int item_row = quotient(item_idx, row_items), row = task.rows.first + item_row;
    const int first_column = (item_idx - item_row * row_items) * item_columns;
    const int token = task.chunk.first + (is_routed ? routes_of(params, shared).token_of_row[row] : row);
    const int expert_idx = is_routed && !is_own ? expert_of_row(shared, row) : task.expert_idx;
    const auto* scales =
        reinterpret_cast<const GemmScales*>(params.expert(expert_idx) + gemm.layout.scales_offset);
    const InputItem item{
        .is_x = is_x,
        .source_row = is_x ? token : row,
        .row = item_row,
        .first_column = first_column,
        .end_column = std::min(first_column + item_columns, end_column),
        .stored_scale = has_stored_scale(input_format_of<Weights>(params)) ? scales->input : 1};
    make_item<Weights>(params, item, gemm.layout.k, to);
  }
  if (!is_own) return;
  ptx::fence_async_proxy();
  MathBarrier<kShape>::sync();
}

}  // namespace moesaic::gpu
