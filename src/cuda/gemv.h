// The kernel for the fewest tokens. Host code includes this without CUDA's headers.
#pragma once

#include "common/call.h"
#include "plan/gemv_plan.h"
#include "route/in_launch.h"

namespace moesaic::gpu {

// Loads the layer's kernel, if it has one, on the current device.
void prepare_gemv(const ExpertLayout& layout, const DeviceSpec& gpu);

// One launch, and nothing else on the stream.
void run_gemv(const LayerSpec& spec, const GemvPlan& plan, const LayerCall& call, int device_idx,
              Stream stream, const routing::InLaunch* router);

}  // namespace moesaic::gpu
