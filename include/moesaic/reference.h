// What the layer should compute, for checking it.
#pragma once

#include "moesaic/moe.h"

namespace moesaic {

// The SwiGLU expert layer in FP64, on exactly decoded weights. Every view is on the CPU, `x` may be of any
// floating-point type, and `out` is kFp64 [T, H].
void reference_moe(const MoeWeights& weights, const MoeInputs& inputs, const TensorView& out);

}  // namespace moesaic
