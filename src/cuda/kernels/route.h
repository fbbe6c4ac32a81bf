// Routing on a GPU. Host code includes this without CUDA's headers.
#pragma once

#include "route/call.h"
#include "route/product.h"

namespace moesaic::gpu {

// Each is one launch, for at least one token.
void compute_logits(const routing::Product& product, int device_idx, Stream stream);
void route(const routing::Call& call, int device_idx, Stream stream);

}  // namespace moesaic::gpu
