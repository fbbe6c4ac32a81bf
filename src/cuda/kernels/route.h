// Routing on a GPU. Host code includes this without CUDA's headers.
#pragma once

#include "route/call.h"

namespace moesaic::gpu {

// The call has at least one token.
void route(const routing::Call& call, int device_idx, Stream stream);

}  // namespace moesaic::gpu
