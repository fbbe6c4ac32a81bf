// Whether this build can use a device.
#pragma once

#include "moesaic/tensor.h"

namespace moesaic {

// Throws std::runtime_error, saying why, if it cannot. So a GPU that passes implies build::kWithCuda.
void check_usable(Device device);

}  // namespace moesaic
