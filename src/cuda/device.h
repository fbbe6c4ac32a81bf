// This machine's GPUs. Host code includes this without CUDA's headers.
#pragma once

#include "moesaic/plan.h"

namespace moesaic::gpu {

// Throws std::runtime_error, saying why, unless the GPU exists and this build has code for it.
void check_usable(int device_idx);

DeviceSpec describe(int device_idx);

}  // namespace moesaic::gpu
