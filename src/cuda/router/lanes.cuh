// A warp, as the lanes that route a token (route/lanes.h).
#pragma once

#include <cstdint>

#include "cuda/layer/rows/columns.cuh"
#include "cuda/ptx/warp.cuh"

namespace moesaic::gpu {

struct WarpLanes {
  static constexpr int kCount = kWarpLanes;

  __device__ static int idx() { return static_cast<int>(threadIdx.x % kCount); }
  __device__ static uint32_t max(uint32_t value) { return __reduce_max_sync(ptx::kAllLanes, value); }
  __device__ static uint32_t min(uint32_t value) { return __reduce_min_sync(ptx::kAllLanes, value); }
  __device__ static float sum(float value) {
    for (int distance = kCount / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(ptx::kAllLanes, value, distance);
    return value;
  }
  __device__ static uint32_t ballot(bool is_true) { return __ballot_sync(ptx::kAllLanes, is_true); }
  __device__ static int count(uint32_t bits) { return __popc(bits); }
  template <class Value>
  __device__ static Value from(int lane, Value value) {
    return __shfl_sync(ptx::kAllLanes, value, lane);
  }
  __device__ static void sync() { __syncwarp(); }
  __device__ static float widen_fp16(uint32_t bits) { return widen_pair(bits, true).x; }
};

}  // namespace moesaic::gpu
