// How a block of numbers gets its scale: the one definition, for weights, for inputs and for the reference.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "format/scalars.h"
#include "moesaic/formats.h"

namespace moesaic {

constexpr int kWholeRow = 0;

// How many numbers along K share a scale.
constexpr int block_size(InputFormat format) {
  switch (format) {
    case InputFormat::kNvfp4: return 16;
    case InputFormat::kMxfp4:
    case InputFormat::kMxfp8: return 32;
    case InputFormat::kFp8Block:
    case InputFormat::kFp8BlockUe8m0: return 128;
    case InputFormat::kNone:
    case InputFormat::kFp8Channel:
    case InputFormat::kFp8Tensor: return kWholeRow;
  }
  __builtin_unreachable();
}

constexpr bool has_fp4_codes(InputFormat format) {
  return format == InputFormat::kNvfp4 || format == InputFormat::kMxfp4;
}
constexpr bool has_float_scales(InputFormat format) {
  return format == InputFormat::kFp8Block || format == InputFormat::kFp8BlockUe8m0 ||
         format == InputFormat::kFp8Channel || format == InputFormat::kFp8Tensor;
}
constexpr bool has_stored_scale(InputFormat format) {
  return format == InputFormat::kNvfp4 || format == InputFormat::kFp8Tensor;
}

// 2^(code - 127), with no zero, and NaN for 0xFF.
constexpr float ue8m0_value(uint32_t code) {
  return std::bit_cast<float>(code == 0 ? 0x00400000 : code == 0xFF ? 0x7FFFFFFF : code << 23);
}

// The least power of two that is no smaller. Saturates.
constexpr uint32_t ue8m0_code_up(float value) {
  const uint32_t bits = magnitude_bits(value);
  if (is_nan(value)) return 0xFF;
  return bits <= 0x00400000 ? 0 : std::min((bits + 0x7FFFFF) >> 23, 254U);
}

// A number x becomes the code of x / unit, and stands for that code's value x `value`, times NVFP4's
// stored scale.
struct BlockScale {
  uint32_t code;  // Where the scale is a byte.
  float value;
  float unit;
  bool by_reciprocal;  // The code is that of x * (1 / unit), which is not always the same.
};

// `amax` is the block's largest magnitude, or NaN if it holds one. The rules are ModelOpt's for NVFP4, rceil
// for MX, DeepGEMM's for FP8 blocks, and compressed-tensors' for FP8 rows.
constexpr BlockScale block_scale(InputFormat format, float amax, float stored_scale) {
  const auto power_of_two = [](float exact) {  // Whose reciprocal is exact.
    const uint32_t code = ue8m0_code_up(exact);
    return BlockScale{code, ue8m0_value(code), ue8m0_value(code), true};
  };
  const auto plain = [](float scale, bool by_reciprocal) {
    return BlockScale{0, scale, scale, by_reciprocal};
  };
  const float floored = amax < 1e-4F ? 1e-4F : amax;
  switch (format) {
    case InputFormat::kNvfp4: {
      const float exact = amax == 0 ? 1.0F : amax / (kE2m1Max * stored_scale);
      const uint32_t code = e4m3_code(exact < kE4m3Min ? kE4m3Min : exact);
      return {code, e4m3_value(code), e4m3_value(code) * stored_scale, false};
    }
    case InputFormat::kMxfp4: return power_of_two(amax / kE2m1Max);
    case InputFormat::kMxfp8: return power_of_two(amax / kE4m3Max);
    case InputFormat::kFp8Block: return plain(floored / kE4m3Max, true);
    case InputFormat::kFp8BlockUe8m0: return power_of_two(floored / kE4m3Max);
    case InputFormat::kFp8Channel: return plain(amax / kE4m3Max == 0 ? 0x1p-23F : amax / kE4m3Max, false);
    case InputFormat::kNone:
    case InputFormat::kFp8Tensor: return plain(stored_scale, false);
  }
  __builtin_unreachable();
}

// compressed-tensors' rule for symmetric integers, rounded to BF16 as it is for a model in that type.
constexpr BlockScale integer_scale(int middle_code, float amax) {
  const float rounded = bf16_value(bf16_code(amax / (static_cast<float>(middle_code) - 0.5F)));
  const float scale = rounded == 0 ? 0x1p-23F : rounded;
  return {bf16_code(scale), scale, scale, false};
}

}  // namespace moesaic
