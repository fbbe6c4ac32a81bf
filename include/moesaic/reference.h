// What the layers should compute, for checking them: FP64 on exactly decoded weights, with inputs rounded as
// the configuration says. Every view is on the CPU, `x` may be of any floating-point type, and `out` is
// kFp64.
#pragma once

#include "moesaic/linear.h"
#include "moesaic/moe.h"

#pragma GCC visibility push(default)
namespace moesaic {

void reference_moe(const MoeConfig& config, const MoeWeights& weights, const MoeInputs& inputs,
                   const TensorView& out);

// It reads 16-bit weights from `weights` like any others, and has no use for `inputs.weight`.
void reference_linear(const LinearConfig& config, const LinearWeights& weights, const LinearInputs& inputs,
                      const TensorView& out);

}  // namespace moesaic
#pragma GCC visibility pop
