// A layer's weights, checked against its configuration and gathered into what packing and the reference take.
#pragma once

#include "api/argument.h"
#include "format/layer_weights.h"
#include "moesaic/linear.h"
#include "moesaic/moe.h"

namespace moesaic {

// The weights are on `device`, and apart from `destination`, which will be written.
LayerWeights check_weights(const MoeWeights& weights, const MoeConfig& config, Device device,
                           const Argument& destination);
LayerWeights check_weights(const LinearWeights& weights, const LinearConfig& config, Device device,
                           const Argument& destination);

}  // namespace moesaic
