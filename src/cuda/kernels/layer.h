// The layer kernel, as its launcher sees it.
#pragma once

#include <cstdint>
#include <span>

#include "common/call.h"
#include "cuda/counters.h"
#include "format/layout.h"
#include "plan/launch_plan.h"
#include "plan/task.h"

namespace moesaic::gpu {

constexpr int kNumTokenWarps = 2;
constexpr int kNumLayerWarps = kNumMathWarps + kNumTokenWarps + 2;  // And the scheduler and the publisher.
constexpr int kNumLayerThreads = kNumLayerWarps * kWarpLanes;

struct LayerParams {
  MoeCall call;
  ExpertLayout layout;
  LaunchPlan plan;
  Counters* counters;
  int* group_counters;
  bool stages_tokens;  // x cannot be read in 16-byte vectors.
  bool is_out_in_vectors;

  template <class Element>
  [[nodiscard]] constexpr Element* workspace(int64_t offset) const {
    return static_cast<Element*>(static_cast<void*>(call.workspace + offset));
  }
  [[nodiscard]] constexpr const GemmLayout& gemm(TaskKind kind) const {
    return kind == TaskKind::kFc1 ? layout.fc1 : layout.fc2;
  }
  [[nodiscard]] constexpr const std::byte* expert(int expert_idx) const {
    return call.packed + expert_idx * layout.expert_bytes;
  }
};

struct LayerKernel {
  Engine engine;
  const void* function;
};

// Every instantiation.
std::span<const LayerKernel> layer_kernels();

}  // namespace moesaic::gpu
