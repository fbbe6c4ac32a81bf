// Scales and rounds a segment of a row, as an input format asks.
#pragma once

#include <cstdint>

#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/rows/source_rows.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/warp.cuh"
#include "format/block_scale.h"

namespace moesaic::gpu {

// NaN if any of them is, so that a NaN reaches the scale.
__device__ inline float lane_amax(const LaneColumns& values) {
  float amax = fabsf(values[0]);
#pragma unroll
  for (int i = 1; i < kLaneColumns; ++i) amax = ptx::max_or_nan(amax, fabsf(values[i]));
  return amax;
}

__device__ inline float batch_amax(const SegmentBatch& batch) {
  return ptx::max_or_nan(ptx::max_or_nan(lane_amax(batch[0]), lane_amax(batch[1])),
                         ptx::max_or_nan(lane_amax(batch[2]), lane_amax(batch[3])));
}

// Over each run of kLanes.
template <int kLanes>
__device__ float max_over_lanes(float amax) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    amax = ptx::max_or_nan(amax, __shfl_xor_sync(ptx::kAllLanes, amax, distance));
  return amax;
}

template <int kBlockColumns>
__device__ float block_amax(const LaneColumns& values) {
  return max_over_lanes<kBlockColumns / kLaneColumns>(lane_amax(values));
}

// Of the warp's segments, and `amax` so far.
__device__ inline float warp_amax(const SegmentBatch& batch, float amax) {
  return __uint_as_float(
      __reduce_max_sync(ptx::kAllLanes, magnitude_bits(ptx::max_or_nan(amax, batch_amax(batch)))));
}

// The E4M3 or UE8M0 byte of a scale that one holds exactly, less any sign.
__device__ inline std::byte scale_byte(bool is_e4m3, float scale) {
  return static_cast<std::byte>(is_e4m3 ? ptx::round_to_fp8(fabsf(scale)) : __float_as_uint(scale) >> 23);
}

// With all that the packing tells of it, so that no other format's code is compiled.
template <class Weights>
__device__ InputFormat input_format_of(const LayerSpec& spec) {
  if constexpr (is_block_scaled(Weights::kPacking)) return Weights::kInputFormat;
  const InputFormat format = spec.input_format;
  if (!takes_rounded_inputs(Weights::kPacking)) return InputFormat::kNone;
  const bool is_fp8 = has_float_scales(format);
  __builtin_assume(is_fp8);
  return format;
}

// x / unit. One Newton step makes the product with the reciprocal round as the division would.
template <size_t kRuns>
__device__ void divide(std::array<LaneColumns, kRuns>& runs, const BlockScale& scale, float reciprocal) {
  const auto replace_each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kRuns * kLaneColumns; ++i)
      runs[i / kLaneColumns][i % kLaneColumns] = function(runs[i / kLaneColumns][i % kLaneColumns]);
  };
  if (scale.by_reciprocal) return replace_each([&](float value) { return value * reciprocal; });
  replace_each([&](float value) {
    const float estimate = value * reciprocal;
    const float refined = fmaf(fmaf(-estimate, scale.unit, value), reciprocal, estimate);
    return fabsf(refined) < INFINITY ? refined : estimate;
  });
}

// To the value of the nearest code, saturating. Adding a number whose last place is the codes' spacing
// rounds to it, ties to even.
__device__ inline void round_to_codes(LaneColumns& values, bool is_fp4) {
  const float largest = is_fp4 ? kE2m1Max : kE4m3Max, least_normal = is_fp4 ? 1 : 0x1p-6F;
  const float shift = is_fp4 ? 0x1p22F : 0x1p20F;
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) {
    const float size = fminf(fabsf(values[i]), largest);
    const float rounder = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7F800000), least_normal) * shift;
    values[i] = copysignf(size + rounder - rounder, values[i]);
  }
}

// Divides the lane's values by their block's scale, and returns it. `row_amax` is for a block that is a row.
template <Operand kOperand>
__device__ float round_segment(InputFormat format, LaneColumns& values, float row_amax, float stored_scale) {
  const int size = block_size(format);
  const float amax = size == 128  ? block_amax<128>(values)
                     : size == 32 ? block_amax<32>(values)
                     : size == 16 ? block_amax<16>(values)
                                  : row_amax;
  const BlockScale chosen = block_scale(format, amax, stored_scale);
  std::array<LaneColumns, 1> run{values};
  divide(run, chosen, 1 / chosen.unit);
  values = run[0];
  if constexpr (kOperand == Operand::kBf16) round_to_codes(values, has_fp4_codes(format));
  return chosen.value;
}

}  // namespace moesaic::gpu
