// The tensor maps of a GEMM's weights.
#pragma once

#include <cuda.h>

#include "common/call.h"
#include "plan/launch_plan.h"

namespace moesaic::gpu {

struct WeightMaps {
  CUtensorMap shared, routed;  // The second is also a linear layer's.

  [[nodiscard]] constexpr const CUtensorMap& of(const LayerCall& call, int expert_idx) const {
    return call.is_shared(expert_idx) ? shared : routed;
  }
};

// A box of row-major weights has one atom of each strip. Without strips there are no maps.
WeightMaps weight_maps(const LayerCall& call, const ExpertLayout& layout, const GemmLayout& gemm,
                       WeightBox box);

}  // namespace moesaic::gpu
