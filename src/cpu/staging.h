// Makes a GEMM's input rows: FP32 numbers, rounded as the layer asks, in the order of the packed weights.
#pragma once

#include <span>

#include "common/call.h"

namespace moesaic::cpu {

// Each writes `row`, which has K elements and is followed by room for the rest of its last slice.
// `stored_scale` is GemmScales::input.
void stage_token(const LayerSpec& spec, const LayerCall& call, int token, float stored_scale,
                 std::span<float> row);

// `row` holds an expert's activations, in their natural order.
void stage_activations(const LayerSpec& spec, float stored_scale, std::span<float> row);

}  // namespace moesaic::cpu
