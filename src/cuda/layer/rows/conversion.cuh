// Makes some columns of a GEMM's input from a row of x, or of FC1's FP32 results. A warp does it.
#pragma once

#include <algorithm>

#include "common/integers.h"
#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/rows/operand_rows.cuh"
#include "cuda/layer/rows/rounding.cuh"
#include "cuda/layer/rows/source_rows.cuh"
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

}  // namespace moesaic::gpu
