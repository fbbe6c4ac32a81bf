// Checking a layer's values and packing them, on any device.
#pragma once

#include <cstddef>

#include "format/layer_weights.h"
#include "format/layout.h"
#include "moesaic/tensor.h"

namespace moesaic {

// Writes every byte of `packed`, [E][layout.expert_bytes], and waits for `stream`. First it refuses, leaving
// `packed` as it was:
//   - NaN or infinite weights, scales and biases, negative block scales, and weights too large for BF16
//   - integer weights with a zero point that is no code, or in smaller groups than the packing holds
//   - an input scale that is not positive and finite
//   - an MX matrix whose weights span too much to decode exactly
//   - FP8 blocks of 1 x 128, and a block-FP8 part that does not start on a strip
//
// The caller has checked formats, shapes, devices and overlaps. `layout` has row scales where
// needs_row_scales() says so, and biases for each GEMM that has any. A matrix that it borrows is not copied.
void pack_layer(const LayerWeights& weights, const ExpertLayout& layout, std::byte* packed, Device device,
                Stream stream);

}  // namespace moesaic
