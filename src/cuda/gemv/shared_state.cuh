// The start of a GEMV block's shared memory. GemvPlan says where the rest lies.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/gemv/params.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/warp.cuh"
#include "plan/launch_plan.h"

namespace moesaic::gpu {

constexpr int kGemvThreads = kGemvWarps * kWarpLanes;
using GemvBarrier = ptx::NamedBarrier<0, kGemvThreads>;

// It routes and clears up, since it has the fewest pieces.
constexpr int kLastWarp = kGemvWarps - 1;

struct GemvShared {
  std::array<std::array<ptx::Barrier, kGemvStages>, kGemvWarps> landed;
  // By slot. The last weight may be that of the shared experts' given results.
  std::array<int32_t, kMaxGemvSlots + 1> slot_experts;
  std::array<float, kMaxGemvSlots + 1> slot_weights;
  // The *live* slots are those that have an expert here.
  struct LiveSlot {
    int slot, expert_idx;
  };
  std::array<LiveSlot, kMaxGemvSlots> live;
  int num_live;
  int missing;  // A block whose share this one is to do too.
  std::array<float, kMaxGemvRouterItems> logit_parts;

  template <class Element = std::byte>
  __device__ Element* at(int offset) {
    return reinterpret_cast<Element*>(reinterpret_cast<std::byte*>(this) + offset);
  }
};

__device__ inline GemvShared& gemv_shared() {
  static_assert(sizeof(GemvShared) <= kGemvControlBytes);
  extern __shared__ __align__(kStageAlignment) std::byte shared_memory[];
  return *reinterpret_cast<GemvShared*>(shared_memory);
}

__device__ inline int own_lane() { return static_cast<int>(threadIdx.x % kWarpLanes); }
__device__ inline int own_warp() { return ptx::uniform(static_cast<int>(threadIdx.x / kWarpLanes)); }

}  // namespace moesaic::gpu
