// This machine's GPUs. Host code includes this without CUDA's headers.
#pragma once

#include <string>

#include "moesaic/plan.h"

namespace moesaic::gpu {

// Each is a phrase for a person to read.
struct Versions {
  std::string runtime;        // The one that is linked in: "13.0".
  std::string driver;         // This machine's: "580.65.06 (CUDA 13.0)", or "none".
  std::string oldest_driver;  // That the runtime accepts: "580 (CUDA 13.0)".
};

Versions versions();

// Counts those that this build has no code for too. Throws std::runtime_error, saying why, if there is none.
int count_gpus();

// Throws std::runtime_error, saying why, unless the GPU exists and this build has code for it.
void check_usable(int device_idx);

// Of the current device.
bool has_dependent_launch();

DeviceSpec describe(int device_idx);

}  // namespace moesaic::gpu
