// Quantising to NVFP4 by ModelOpt's rule, and back, a block at a time.
//
// The CPU and the GPU run this same code, and both match ModelOpt bit for bit. That rests on FP32 operations
// in the order written, with true division, and on no product feeding a sum, which a compiler might fuse.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "format/scalars.h"
#include "format/stack.h"

namespace moesaic {

using BlockValues = std::array<float, Nvfp4Stack::kBlockWeights>;

constexpr BlockValues read_block(const StridedStack& weights, StackIndex block) {
  return weights.read<float, Nvfp4Stack::kBlockWeights>(first_weight_of(block));
}

// The largest magnitude, as bits. They order as the values do, with NaN on top, so a NaN is never lost.
constexpr uint32_t amax_bits(const BlockValues& values) {
  uint32_t bits = 0;
  for (const float value : values) bits = std::max(bits, magnitude_bits(value));
  return bits;
}

// Maps the largest weight to the largest code times the largest scale. Zeros take any scale: they get 1.
constexpr float global_scale_for(uint32_t matrix_amax_bits) {
  const float scale = std::bit_cast<float>(matrix_amax_bits) / (kE2m1Max * kE4m3Max);
  return scale == 0 ? 1.0F : scale;
}

// Reads the global scale of `out`, and writes the block's scale and codes.
struct QuantizeBlock {
  StridedStack weights;
  Nvfp4Stack out;

  constexpr void operator()(StackIndex block) const {
    const BlockValues values = read_block(weights, block);
    const float global_scale = out.global_scale(block.matrix);
    const auto amax = std::bit_cast<float>(amax_bits(values));
    const float exact_scale = amax == 0 ? 1.0F : amax / (kE2m1Max * global_scale);
    const uint32_t scale = e4m3_code(exact_scale < kE4m3Min ? kE4m3Min : exact_scale);
    const float unit = e4m3_value(scale) * global_scale;

    std::array<uint32_t, Nvfp4Stack::kBlockWeights> codes{};
    for (int idx = 0; idx < Nvfp4Stack::kBlockWeights; ++idx) {
      // Zero stays zero even where `unit` has underflowed.
      codes[idx] = e2m1_code(values[idx] / unit) & (magnitude_bits(values[idx]) == 0 ? 0 : 15);
    }
    out.scale(block) = static_cast<uint8_t>(scale);
    for (int idx = 0; idx < Nvfp4Stack::kBlockWeights; idx += 2) {
      out.code_pair(block, idx / 2) = static_cast<uint8_t>(codes[idx] | codes[idx + 1] << 4);
    }
  }
};

struct DequantizeBlock {
  Nvfp4Stack weights;
  StridedStack out;

  constexpr void operator()(StackIndex block) const {
    const float unit = e4m3_value(weights.scale(block)) * weights.global_scale(block.matrix);
    StackIndex weight = first_weight_of(block);
    for (int idx = 0; idx < Nvfp4Stack::kBlockWeights; ++idx, ++weight.column) {
      out.at<float>(weight) = e2m1_value(weights.code(block, idx)) * unit;
    }
  }
};

}  // namespace moesaic
