// Makes a GEMM's input rows: rounded as the layer asks, in the loop's type and the packed weights' order.
#pragma once

#include <span>

#include "common/call.h"
#include "cpu/strip.h"

namespace moesaic::cpu {

// Each writes `row`, which has K elements and is followed by room for the rest of its last slice.
// `stored_scale` is GemmScales::input.
void stage_token(const LayerSpec& spec, const MainLoop& loop, const LayerCall& call, int token,
                 float stored_scale, std::span<float> row);

// `row` holds an expert's activations, in their natural order.
void stage_activations(const LayerSpec& spec, const MainLoop& loop, float stored_scale, std::span<float> row);

}  // namespace moesaic::cpu
