// Loads some segments of a row as floats. Codes give their own values, and have their scales loaded apart.
#pragma once

#include <cuda_fp8.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/integers.h"
#include "cuda/layer/params.h"
#include "cuda/layer/rows/columns.cuh"
#include "format/block_scale.h"

namespace moesaic::gpu {

using SegmentBatch = std::array<LaneColumns, kBatchSegments>;

// For a loop over a batch that is not unrolled, and so cannot index it.
__device__ inline LaneColumns pop_front(SegmentBatch& batch) {
  const LaneColumns front = batch[0];
  batch = {batch[1], batch[2], batch[3], LaneColumns{}};
  return front;
}

// What a kernel's source can hold. The others are not compiled.
struct SourceKinds {
  bool fp32, codes, strided;
};

// For any strides.
template <bool kMayBeCodes>
__device__ LaneColumns load_slowly(const StridedMatrix& from, int row, int column, int end_column) {
  const int num_left = end_column - column;
  LaneColumns values{};
#pragma unroll 1
  for (int i = kLaneColumns - 1; i >= 0; --i) {  // Rolled, so each value enters at the front.
    float value = 0;
    if (i < num_left && kMayBeCodes && from.dtype == DType::kUint8) {
      value = e2m1_value(from.at<uint8_t>(row, (column + i) / 2) >> i % 2 * 4);
    } else if (i < num_left && kMayBeCodes && from.dtype == DType::kFloat8E4m3) {
      value = ptx::widen_fp8(from.at<uint8_t>(row, column + i));
    } else if (i < num_left) {
      value = load_float(from, row, column + i);
    }
    values = {value, values[0], values[1], values[2], values[3], values[4], values[5], values[6]};
  }
  return values;
}

// A Vector holds a lane's columns. All the loads start before the first is widened.
template <class Vector, int kStride = kSegmentColumns, class Widen>
__device__ SegmentBatch load_vectors(const void* row, int column, int end_column, Widen widen) {
  const Vector* from = static_cast<const Vector*>(row) + static_cast<unsigned>(column) / kLaneColumns;
  std::array<Vector, kBatchSegments> vectors{};
#pragma unroll
  for (int i = 0; i < kBatchSegments; ++i) {
    if (column + i * kStride < end_column) vectors[i] = from[i * kStride / kLaneColumns];
  }
  return {widen(vectors[0]), widen(vectors[1]), widen(vectors[2]), widen(vectors[3])};
}

// The lane's runs of columns, kStride apart from `column` on, with zeros from `end_column`.
template <SourceKinds kKinds, int kStride = kSegmentColumns>
__device__ SegmentBatch load_segments(const SourceRows& source, int row, int column, int end_column) {
  const StridedMatrix& from = source.values;
  SegmentBatch batch{};
  if (kKinds.strided && !source.is_in_vectors) {
#pragma unroll 1
    for (int i = kBatchSegments - 1; i >= 0; --i) {
      batch = {load_slowly<kKinds.codes>(from, row, column + i * kStride, end_column), batch[0], batch[1],
               batch[2]};
    }
  } else if (kKinds.fp32 && from.dtype == DType::kFp32) {
    const auto* first = reinterpret_cast<const std::byte*>(&from.at<float>(row, 0) + column);
#pragma unroll
    for (int i = 0; i < kBatchSegments; ++i) {
      if (column + i * kStride < end_column) batch[i] = load_columns(first + i * kStride * sizeof(float));
    }
  } else if (kKinds.codes && from.dtype == DType::kUint8) {
    batch = load_vectors<uint32_t, kStride>(&from.at<uint8_t>(row, 0), column, end_column,
                                            [](uint32_t codes) { return widen_fp4(codes); });
  } else if (kKinds.codes && from.dtype == DType::kFloat8E4m3) {
    batch = load_vectors<uint2, kStride>(&from.at<uint8_t>(row, 0), column, end_column,
                                         [](uint2 codes) { return widen_fp8(codes); });
  } else if (const void* words = &from.at<uint16_t>(row, 0); from.dtype == DType::kFp16) {
    batch = load_vectors<uint4, kStride>(words, column, end_column,
                                         [](uint4 pairs) { return widen_columns(pairs, true); });
  } else {
    batch = load_vectors<uint4, kStride>(words, column, end_column,
                                         [](uint4 pairs) { return widen_columns(pairs, false); });
  }
  return batch;
}

// Of the block that holds `column`, or of the row's last.
__device__ inline float load_scale(const StridedMatrix& scales, InputFormat format, int row, int column,
                                   int row_columns) {
  const int size = block_size(format);
  const int block_idx = size == kWholeRow ? 0 : quotient(std::min(column, row_columns - 1), size);
  if (scales.dtype == DType::kUint8) return ue8m0_value(scales.at<uint8_t>(row, block_idx));
  if (scales.dtype == DType::kFloat8E4m3) return ptx::widen_fp8(scales.at<uint8_t>(row, block_idx));
  return load_float(scales, row, block_idx);
}

}  // namespace moesaic::gpu
