// Expert and linear layers on a GPU. Host code includes this without CUDA's headers.
#pragma once

#include "common/call.h"
#include "plan/exchange.h"
#include "plan/launch_plan.h"
#include "route/in_launch.h"

namespace moesaic::gpu {

// Loads the layer's kernels and sets aside counters.
void prepare_layer(const LayerSpec& spec, const DeviceSpec& gpu, int device_idx);

// One launch, and nothing else on the stream.
void run_layer(const LayerSpec& spec, const LaunchPlan& plan, const LayerCall& call, int device_idx,
               Stream stream, const ExchangeSpec* exchange = nullptr,
               const routing::InLaunch* router = nullptr);

}  // namespace moesaic::gpu
