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

// What all of a task's items share.
template <Operand kOperand>
struct Conversion {
  SourceRows source;
  InputFormat format;
  int k;
  OperandRows<kOperand> to;
};

// Some columns of a row.
struct InputItem {
  int source_row;  // Of x or of the activations.
  int row;         // Of the OperandRows.
  int first_column, end_column;
  float stored_scale;
  int rows_ahead;  // To a row that will soon be wanted, or zero.
};

// With FP32 scales, four lanes take a whole block. A lane then works out one scale for its four runs, whose
// two exact divisions would otherwise take most of the time.
__device__ __forceinline__ void make_by_blocks(const Conversion<Operand::kE4m3>& conversion,
                                               const InputItem& item) {
  constexpr int kBlockLanes = kFp8AtomK / kLaneColumns / kBatchSegments, kStride = kBlockLanes * kLaneColumns;
  const auto& [source, format, k, to] = conversion;
  const bool is_quantized = source.scales.data != nullptr,
             spans_row = format == InputFormat::kFp8Channel && !is_quantized;
  const int lane = ptx::lane_idx(), lane_in_block = lane % kBlockLanes, end = std::min(item.end_column, k);

  // A scale that spans a long row takes a pass over the rest of it first.
  const int num_batches =
      format == InputFormat::kFp8Channel ? ceil_div<unsigned>(item.end_column, kBatchColumns) : 1;
  float amax = 0;
#pragma unroll 1
  for (int idx = spans_row ? 1 - num_batches : 0; idx < num_batches; ++idx) {
    const int block_column = item.first_column + abs(idx) * kBatchColumns + lane / kBlockLanes * kFp8AtomK;
    const int column = block_column + lane_in_block * kLaneColumns;
    SegmentBatch batch = load_segments<SourceKinds{.fp32 = true, .codes = true, .strided = true}, kStride>(
        source, item.source_row, column, end);
    // A warp has too few loads in flight to hide a trip to memory.
    if (const int ahead = block_column + lane_in_block * kStride;
        item.rows_ahead > 0 && idx <= 0 && ahead < end) {
      const int64_t element_idx = (item.source_row + item.rows_ahead) * source.values.row_stride + ahead;
      ptx::prefetch_line(static_cast<const std::byte*>(source.values.data) +
                         element_idx * element_bytes(source.values.dtype));
    }
    float scale = 0;
    if (is_quantized) {
      scale = load_scale(source.scales, format, item.source_row, column, k);
    } else {
      amax = spans_row ? warp_amax(batch, amax) : max_over_lanes<kBlockLanes>(batch_amax(batch));
      if (idx < 0) continue;
      const BlockScale chosen = block_scale(format, amax, item.stored_scale);
      divide(batch, chosen, 1 / chosen.unit), scale = chosen.value;
    }
    if (block_column >= item.end_column) continue;
#pragma unroll
    for (int i = 0; i < kBatchSegments; ++i)
      *reinterpret_cast<uint2*>(to.value(item.row, column + i * kStride)) = fp8_codes(batch[i]);
    if (lane_in_block == 0) *reinterpret_cast<float*>(to.scale(item.row, block_column / kFp8AtomK)) = scale;
  }
}

// A lane has eight columns of each segment. No scale may span the row, and with FP32 scales the item is one
// segment.
template <class Weights, Operand kOperand>
__device__ __forceinline__ void make_by_segments(const Conversion<kOperand>& conversion,
                                                 const InputItem& item) {
  constexpr bool kRounds = takes_rounded_inputs(Weights::kPacking);
  const auto& [source, format, k, to] = conversion;
  const bool is_quantized = format != InputFormat::kNone && source.scales.data != nullptr;
  const int first = item.first_column + ptx::lane_idx() * kLaneColumns;
  SegmentBatch batch = load_segments<SourceKinds{.fp32 = kRounds, .codes = kRounds, .strided = true}>(
      source, item.source_row, first, std::min(item.end_column, k));
#pragma unroll
  for (int i = 0; i < (kOperand == Operand::kE4m3 ? 1 : kBatchSegments); ++i) {
    if (item.first_column + i * kSegmentColumns >= item.end_column) break;
    const int column = first + i * kSegmentColumns;
    const float scale = format == InputFormat::kNone ? 1
                        : is_quantized ? load_scale(source.scales, format, item.source_row, column, k)
                                       : round_segment<kOperand>(format, batch[i], 0, item.stored_scale);
    store_operand<Weights::kPacking>(to, item.row, column, column < item.end_column, batch[i], scale);
  }
}

// Calls visit(a function that makes an item, whether its source is plain). The general code is a chain of
// branches, each of which waits for its instructions. So the usual FP8 cases get copies in which the types
// and formats are constants. Single segments share one short copy, which FC2 then finds in the cache.
template <class Weights, Operand kOperand, class Visitor>
__device__ __forceinline__ void with_maker(const Conversion<kOperand>& conversion, bool has_single_segments,
                                           Visitor visit) {
  if constexpr (kOperand == Operand::kE4m3) {
    const SourceRows& source = conversion.source;
    const auto by_blocks = [&](const Conversion<kOperand>& known,
                               bool is_plain) __attribute__((always_inline)) {
      visit([&](const InputItem& item) __attribute__((always_inline)) { make_by_blocks(known, item); },
            is_plain);
    };
    const auto visit_if = [&](DType dtype, InputFormat format) __attribute__((always_inline)) {
      if (source.values.dtype != dtype || conversion.format != format || !source.is_in_vectors) return false;
      by_blocks({{{source.values.data, source.values.row_stride, 1, dtype}, {}, true},
                 format,
                 conversion.k,
                 conversion.to},
                true);
      return true;
    };
    if (!has_single_segments || conversion.format == InputFormat::kFp8Channel) {
      if (!visit_if(DType::kBf16, InputFormat::kFp8Block) &&
          !visit_if(DType::kFp32, InputFormat::kFp8Block) &&
          !visit_if(DType::kBf16, InputFormat::kFp8Channel) &&
          !visit_if(DType::kFp32, InputFormat::kFp8Channel))
        by_blocks(conversion, false);
      return;
    }
  }
  visit([&](const InputItem& item)
            __attribute__((always_inline)) { make_by_segments<Weights>(conversion, item); },
        false);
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

  const Conversion<kOperand> conversion{params.sources[is_x ? 0 : 1], input_format_of<Weights>(params),
                                        gemm.layout.k, to};
  const int first_row = task.rows.first, first_token = is_x ? task.chunk.first : 0;
  const int rows_ahead = quotient(2 * kShape.math_warps + row_items - 1, row_items);

  if (is_own) MathBarrier<kShape>::sync();  // A slower warp may still be reading the last tile's tokens.
  wait_until_ready();
  const bool has_single_segments = is_own && item_columns == kSegmentColumns;
  with_maker<Weights>(
      conversion, has_single_segments, [&](auto make_item, bool is_plain) __attribute__((always_inline)) {
#pragma unroll 1
        for (int item_idx = items.first + ptx::warp_idx(); item_idx < items.end();
             item_idx += kShape.math_warps) {
          const int item_row = quotient(item_idx, row_items), row = first_row + item_row;
          const int first_column = (item_idx - item_row * row_items) * item_columns;
          float stored_scale = 1;
          if (has_stored_scale(conversion.format)) {
            const int expert_idx = is_routed && !is_own ? expert_of_row(shared, row) : task.expert_idx;
            stored_scale =
                reinterpret_cast<const GemmScales*>(params.expert(expert_idx) + gemm.layout.scales_offset)
                    ->input;
          }
          const bool looks_ahead = is_plain && !is_routed && item_idx + rows_ahead * row_items < items.end();
          make_item(
              {.source_row = first_token + (is_routed ? routes_of(params, shared).token_of_row[row] : row),
               .row = item_row,
               .first_column = first_column,
               .end_column = std::min(first_column + item_columns, end_column),
               .stored_scale = stored_scale,
               .rows_ahead = looks_ahead ? rows_ahead : 0});
        }
      });
  if (!is_own) return;
  ptx::fence_async_proxy();
  MathBarrier<kShape>::sync();
}

}  // namespace moesaic::gpu
