// The stage and finish tasks. Each makes a GEMM's input: it rounds rows once, as the layer's input format
// asks, and stores them in the operand type. The stage task does so for x, whenever x cannot be gathered
// as it is, and the finish task for FC1's FP32 results.
//
// A warp takes an item at a time: some segments of a row, or the whole row if one scale spans it. 16-bit
// operands hold code x scale, and FP8 ones hold the codes, with a scale for each atom beside them.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "common/integers.h"
#include "cuda/parts/block.cuh"
#include "cuda/parts/columns.cuh"
#include "cuda/parts/route.cuh"
#include "format/block_scale.h"

namespace moesaic::gpu {

// The functions that load columns give zeros beyond the end of the row.

__device__ inline LaneColumns load_activations(const LayerParams& params, int row, int column) {
  if (column >= params.spec.layout.intermediate) return {};
  return load_columns(params.rows(params.plan.workspace.activations).row(row) + column * sizeof(float));
}

// Quantised tokens give the values of their codes.
__device__ inline LaneColumns load_x(const LayerParams& params, int token, int column) {
  const StridedMatrix& x = params.call.x;
  const int num_left = params.spec.layout.hidden - column;
  if (num_left <= 0) return {};
  if (params.is_x_in_vectors) {
    return widen_columns(reinterpret_cast<const uint4&>(x.at<uint16_t>(token, column)),
                         x.dtype == DType::kFp16);
  }
  LaneColumns values{};
#pragma unroll 1
  for (int i = kLaneColumns - 1; i >= 0; --i) {  // Rolled, so each value enters at the front.
    float value = 0;
    if (i < num_left && !params.call.has_quantized_tokens()) {
      value = load_float(x, token, column + i);
    } else if (i < num_left && has_fp4_codes(params.spec.input_format)) {
      value = e2m1_value(x.at<uint8_t>(token, (column + i) / 2) >> i % 2 * 4);
    } else if (i < num_left) {
      value = static_cast<float>(x.at<__nv_fp8_e4m3>(token, column + i));
    }
    values = {value, values[0], values[1], values[2], values[3], values[4], values[5], values[6]};
  }
  return values;
}

__device__ inline float load_token_scale(const LayerParams& params, int token, int column) {
  const StridedMatrix& scales = params.call.x_scales;
  const int size = block_size(params.spec.input_format);
  const int block_idx =
      size == kWholeRow ? 0 : quotient(std::min(column, params.spec.layout.hidden - 1), size);
  if (scales.dtype == DType::kUint8) return ue8m0_value(scales.at<uint8_t>(token, block_idx));
  if (scales.dtype == DType::kFloat8E4m3)
    return static_cast<float>(scales.at<__nv_fp8_e4m3>(token, block_idx));
  return load_float(scales, token, block_idx);
}

// Magnitudes as bits order as their values do, with NaN on top, so a NaN reaches the scale.
__device__ inline uint32_t lane_amax_bits(const LaneColumns& values) {
  uint32_t bits = 0;
#pragma unroll
  for (const float value : values) bits = std::max(bits, magnitude_bits(value));
  return bits;
}

__device__ inline uint32_t block_amax_bits(const LaneColumns& values, int block_columns) {
  uint32_t bits = lane_amax_bits(values);
#pragma unroll 1
  for (int distance = 1; distance * kLaneColumns < block_columns; distance *= 2) {
    bits = std::max(bits, __shfl_xor_sync(ptx::kAllLanes, bits, distance));
  }
  return bits;
}

// x / unit. One Newton step makes the product with the reciprocal round as the division would.
__device__ inline void divide(LaneColumns& values, const BlockScale& scale) {
  const float reciprocal = 1 / scale.unit;
#pragma unroll
  for (float& value : values) {
    const float estimate = value * reciprocal;
    const float refined = fmaf(fmaf(-estimate, scale.unit, value), reciprocal, estimate);
    value = scale.by_reciprocal || !is_finite(refined) ? estimate : refined;
  }
}

// To the value of the nearest code, saturating. Adding a number whose last place is the codes' spacing
// rounds to it, ties to even.
__device__ inline void round_to_codes(LaneColumns& values, bool is_fp4) {
  const float largest = is_fp4 ? kE2m1Max : kE4m3Max, least_normal = is_fp4 ? 1 : 0x1p-6F;
  const float shift = is_fp4 ? 0x1p22F : 0x1p20F;
#pragma unroll
  for (float& value : values) {
    const float size = fminf(fabsf(value), largest);
    const float rounder = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7F800000), least_normal) * shift;
    value = copysignf(size + rounder - rounder, value);
  }
}

template <ptx::Operand kOperand>
__device__ void store_operand(const GemmInput& input, int row, int column, LaneColumns values, float scale) {
  if constexpr (kOperand == ptx::Operand::kE4m3) {
    const auto codes = [&](int i) {
      return __nv_fp8x4_e4m3(float4{values[i], values[i + 1], values[i + 2], values[i + 3]}).__x;
    };
    *reinterpret_cast<uint2*>(input.values.row(row) + column) = {codes(0), codes(4)};
    if (column % kFp8AtomK == 0) reinterpret_cast<float*>(input.scales.row(row))[column / kFp8AtomK] = scale;
  } else {
#pragma unroll
    for (float& value : values) value *= scale;
    *reinterpret_cast<uint4*>(input.values.row(row) + 2 * column) =
        round_columns(values, kOperand == ptx::Operand::kFp16);
  }
}

template <ptx::Operand kOperand, bool kRounds>
__device__ void make_input(const LayerParams& params, Block& block, const Task& task) {
  const bool is_x = task.kind == TaskKind::kStage;
  const Gemm& gemm = params.gemms[is_x ? 0 : 1];
  const InputFormat format = kRounds ? params.spec.input_format : InputFormat::kNone;
  const int row_items = is_x ? params.plan.row_items.stage : params.plan.row_items.finish;
  const int end_column = round_up(gemm.layout.k, kFp8AtomK);
  const int item_columns =
      quotient(ceil_div(end_column, kSegmentColumns) + row_items - 1, row_items) * kSegmentColumns;
  const int lane_column = ptx::lane_idx() * kLaneColumns;
#pragma unroll 1
  for (int item = task.span.first + ptx::warp_idx(); item < task.span.end(); item += kNumMathWarps) {
    const int item_row = quotient(item, row_items), row = task.rows.first + item_row;
    const int first = (item - item_row * row_items) * item_columns,
              end = std::min(first + item_columns, end_column);
    const bool is_routed = is_x && params.plan.stages_rows;
    const int token = task.chunk.first + (is_routed ? routes_of(params, block).token_of_row[row] : row);
    const int expert_idx = is_routed ? expert_of_row(block, row) : task.expert_idx;
    const auto* scales =
        reinterpret_cast<const GemmScales*>(params.expert(expert_idx) + gemm.layout.scales_offset);
    const float stored_scale = has_stored_scale(format) ? scales->input : 1;
    const bool is_quantized = kRounds && is_x && params.call.has_quantized_tokens();

    // A scale that spans the row takes a pass of its own.
    uint32_t row_amax_bits = 0;
#pragma unroll 1
    for (int pass = format == InputFormat::kFp8Channel && !is_quantized ? 0 : 1; pass < 2; ++pass) {
#pragma unroll 1
      for (int segment = first; segment < end; segment += kSegmentColumns) {
        const int column = segment + lane_column;
        LaneColumns values =
            is_x || !kRounds ? load_x(params, token, column) : load_activations(params, row, column);
        if (pass == 0) {
          row_amax_bits = __reduce_max_sync(ptx::kAllLanes, std::max(row_amax_bits, lane_amax_bits(values)));
          continue;
        }
        float scale = is_quantized ? load_token_scale(params, token, column) : 1;
        if (!is_quantized && format != InputFormat::kNone) {
          const uint32_t amax_bits = std::max(row_amax_bits, block_amax_bits(values, block_size(format)));
          const BlockScale chosen = block_scale(format, __uint_as_float(amax_bits), stored_scale);
          divide(values, chosen);
          if constexpr (kOperand != ptx::Operand::kE4m3) round_to_codes(values, has_fp4_codes(format));
          scale = chosen.value;
        }
        if (column < end_column) store_operand<kOperand>(gemm.input, row, column, values, scale);
      }
    }
  }
}

}  // namespace moesaic::gpu
