// Rows as they travel between ranks: tokens on their way out, and results on their way back.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/rows/rounding.cuh"
#include "cuda/layer/rows/source_rows.cuh"
#include "cuda/ptx/block_scaled.cuh"
#include "plan/exchange.h"

namespace moesaic::gpu {

// A lane's columns.
class WireColumns {
 public:
  // With a format, `values` have been divided by `scale`.
  __device__ WireColumns(const LaneColumns& values, float scale, InputFormat format, bool is_fp16)
      : format_(format), scale_(scale) {
    if (format == InputFormat::kNone) {
      words_ = round_columns(values, is_fp16);
      return;
    }
    const uint2 codes = has_fp4_codes(format) ? uint2{ptx::fp4_codes(values), 0} : fp8_codes(values);
    words_ = {codes.x, codes.y, 0, 0};
  }

  __device__ void store(std::byte* row, const ExchangeLayout& layout, unsigned column) const {
    if (format_ == InputFormat::kNone) {
      *reinterpret_cast<uint4*>(row + 2 * column) = words_;
      return;
    }
    if (has_fp4_codes(format_)) {
      *reinterpret_cast<uint32_t*>(row + column / 2) = words_.x;
    } else {
      *reinterpret_cast<uint2*>(row + column) = {words_.x, words_.y};
    }
    const int size = block_size(format_),
              block_idx = size == kWholeRow ? 0 : quotient(static_cast<int>(column), size);
    if (column != block_idx * size) return;
    if (has_byte_scales(format_)) {
      row[layout.scales_offset + block_idx] = scale_byte(format_ == InputFormat::kNvfp4, scale_);
    } else {
      reinterpret_cast<float*>(row + layout.scales_offset)[block_idx] = scale_;
    }
  }

 private:
  InputFormat format_;
  float scale_;
  uint4 words_{};
};

// NVFP4 results have no stored scale, so each segment's largest value gives it a second one.
struct ResultScales {
  float block = 1, segment = 1;
};

// Divides the lane's values by their scales. No reference has to be matched, and an exact division is a call,
// which here would cost the whole loop over tasks its uniform registers.
__device__ inline ResultScales scale_results(LaneColumns& values, InputFormat format) {
  ResultScales scales;
  if (format == InputFormat::kNone) return scales;
  if (format == InputFormat::kMxfp8) {
    const float amax = block_amax<block_size(InputFormat::kMxfp8)>(values);
    scales.block = ue8m0_value(ue8m0_code_up(ptx::max_or_nan(amax * (1 / kE4m3Max), 0x1p-126F)));
  } else {
    scales.segment =
        ptx::max_or_nan(block_amax<kSegmentColumns>(values) * (1 / (kE2m1Max * kE4m3Max)), 0x1p-100F);
    const float exact =
        block_amax<block_size(InputFormat::kNvfp4)>(values) * ptx::reciprocal(kE2m1Max * scales.segment);
    scales.block = ptx::widen_fp8(ptx::round_to_fp8(ptx::max_or_nan(exact, kE4m3Min)));
  }
  const float factor = ptx::reciprocal(scales.block * scales.segment);
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) values[i] *= factor;
  return scales;
}

// For the whole warp. `slot` is the one in which the token came.
__device__ inline void send_results(const LayerParams& params, int slot, int column, SegmentBatch sums) {
  const ExchangeSpec& exchange = params.exchange;
  const InputFormat format = exchange.result_format;
  const int first_slot = quotient(slot, exchange.num_ranks) * exchange.num_ranks;
  std::byte* row = exchange.buffers[slot - first_slot] + exchange.layout.results_offset +
                   int64_t{first_slot + exchange.rank} * exchange.layout.row_bytes;
  auto* segment_scales = reinterpret_cast<float*>(row + exchange.layout.segment_scales_offset);
#pragma unroll 1
  for (int i = 0; i < kBatchSegments; ++i, column += kSegmentColumns) {
    LaneColumns values = pop_front(sums);
    const ResultScales scales = scale_results(values, format);
    if (column < params.spec.layout.hidden) {
      WireColumns(values, scales.block, format, false).store(row, exchange.layout, column);
      if (format == InputFormat::kNvfp4 && column % kSegmentColumns == 0)
        segment_scales[column / kSegmentColumns] = scales.segment;
    }
    __syncwarp();
  }
}

// What a value that has come back is to be multiplied by.
__device__ inline float result_scale(const LayerParams& params, int slot, unsigned column) {
  const ExchangeLayout& layout = params.exchange.layout;
  const InputFormat format = params.exchange.result_format;
  if (format == InputFormat::kNone) return 1;
  const SourceRows& results = params.own.results;
  const float block =
      load_scale(results.scales, format, slot, static_cast<int>(column), params.spec.layout.hidden);
  if (format == InputFormat::kMxfp8) return block;
  const uint8_t* segments = &results.values.at<uint8_t>(slot, 0) + layout.segment_scales_offset;
  return block * reinterpret_cast<const float*>(segments)[column / kSegmentColumns];
}

// Calls visit(the index of each bit that is set), from the lowest.
template <class Visitor>
__device__ void for_each_bit(uint32_t bits, Visitor visit) {
#pragma unroll 1
  for (; bits != 0; bits &= bits - 1) visit(__ffs(static_cast<int>(bits)) - 1);
}

}  // namespace moesaic::gpu
