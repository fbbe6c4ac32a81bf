// The GEMV kernel, as its launcher sees it.
#pragma once

#include <array>

#include "common/call.h"
#include "cuda/counters.h"
#include "cuda/prefetch.h"
#include "cuda/weight_maps.h"
#include "plan/gemv_plan.h"
#include "route/call.h"
#include "route/product.h"

namespace moesaic::gpu {

struct GemvParams {
  EarlyPrefetches prefetches;
  GemvPlan plan;
  std::array<GemmLayout, 2> matrices;
  LayerCall call;
  LayerSpec spec;
  bool has_tokens_in_vectors;
  Counters* counters;  // These two are null for a linear layer.
  Published* published;
  routing::Product product;  // These two, if the launch routes for itself.
  routing::Call router;
  std::array<WeightMaps, 2> weight_maps;  // Of row-major weights.

  [[nodiscard]] constexpr bool routes() const { return plan.router_rows > 0; }
};

// If has_gemv().
const void* gemv_kernel(const ExpertLayout& layout);
const void* gemv_fp8_kernel(const ExpertLayout& layout);

}  // namespace moesaic::gpu
