// The expert layer on a GPU. Host code includes this without CUDA's headers.
#pragma once

#include "common/call.h"
#include "format/layout.h"
#include "plan/launch_plan.h"

namespace moesaic::gpu {

// Loads the kernels and sets aside their counters, once for each device. Throws std::runtime_error if
// this build has no code for it.
void prepare_layer(int device_idx);

// One launch, and nothing else on the stream.
void run_moe(const ExpertLayout& layout, const LaunchPlan& plan, const MoeCall& call, int device_idx,
             Stream stream);

}  // namespace moesaic::gpu
