// Loading, rounding and widening neighbouring numbers of a row. Which 16-bit type is a run-time choice.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cstdint>

#include "common/call.h"
#include "cuda/ptx/fp8.cuh"
#include "plan/task.h"

namespace moesaic::gpu {

constexpr int kLaneColumns = kSegmentColumns / kWarpLanes;
using LaneColumns = std::array<float, kLaneColumns>;  // A lane's share of a segment.

__device__ inline uint32_t round_pair(float low, float high, bool is_fp16) {
  return is_fp16 ? __builtin_bit_cast(uint32_t, __half2_raw(__floats2half2_rn(low, high)))
                 : __builtin_bit_cast(uint32_t, __nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
}

__device__ inline float2 widen_pair(uint32_t pair, bool is_fp16) {
  return is_fp16 ? __half22float2(__builtin_bit_cast(__half2_raw, pair))
                 : float2{__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

__device__ inline uint4 round_columns(const LaneColumns& values, bool is_fp16) {
  return {round_pair(values[0], values[1], is_fp16), round_pair(values[2], values[3], is_fp16),
          round_pair(values[4], values[5], is_fp16), round_pair(values[6], values[7], is_fp16)};
}

__device__ inline LaneColumns widen_columns(uint4 words, bool is_fp16) {
  const float2 a = widen_pair(words.x, is_fp16), b = widen_pair(words.y, is_fp16);
  const float2 c = widen_pair(words.z, is_fp16), d = widen_pair(words.w, is_fp16);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

__device__ inline uint2 fp8_codes(const LaneColumns& values) {
  const auto four = [&](int i) {
    return ptx::round_to_fp8(values[i], values[i + 1]) | ptx::round_to_fp8(values[i + 2], values[i + 3])
                                                             << 16;
  };
  return {four(0), four(4)};
}

__device__ inline LaneColumns widen_fp8(uint2 codes) {
  const auto two = [](uint32_t word) { return __half22float2(ptx::widen_fp8_pair(word)); };
  const float2 a = two(codes.x), b = two(codes.x >> 16), c = two(codes.y), d = two(codes.y >> 16);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

// With its magnitude at the low end of a float's exponent, a code is its value x 2^-126.
__device__ inline LaneColumns widen_fp4(uint32_t codes) {
  LaneColumns values;
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) {
    const auto top = static_cast<int32_t>(codes << (28 - 4 * i));
    values[i] = __uint_as_float(top >> 6 & 0x81C00000) * 0x1p126F;
  }
  return values;
}

// Eight floats that another block has written.
__device__ inline LaneColumns load_columns(const std::byte* from) {
  const float4 low = __ldcg(reinterpret_cast<const float4*>(from));
  const float4 high = __ldcg(reinterpret_cast<const float4*>(from) + 1);
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

// An element of a kFp32, kBf16 or kFp16 matrix.
__device__ inline float load_float(const StridedMatrix& matrix, int row, int column) {
  if (matrix.dtype == DType::kFp32) return matrix.at<float>(row, column);
  return widen_pair(matrix.at<uint16_t>(row, column), matrix.dtype == DType::kFp16).x;
}

}  // namespace moesaic::gpu
