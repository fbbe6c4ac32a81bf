// The formats of checkpoints, as a table.
#pragma once

#include <array>
#include <cstdint>

#include "moesaic/formats.h"
#include "moesaic/tensor.h"

namespace moesaic {

// How many rows and columns share a scale, as powers of two.
struct ScaleBlock {
  static constexpr int kWhole = 40;  // More than any matrix has.

  int log2_rows, log2_columns;

  [[nodiscard]] constexpr int64_t rows() const { return int64_t{1} << log2_rows; }
  [[nodiscard]] constexpr int64_t columns() const { return int64_t{1} << log2_columns; }
};

struct FormatTraits {
  DType data_dtype;
  int code_bits;
  ScaleBlock block;  // Integer weights may have any of kGroupBlocks, and this is the smallest.
  int k_multiple;
  InputFormat rule;  // By which block_scale() quantises to it, if tokens can be in it.
};

// The longest first.
constexpr std::array<ScaleBlock, 4> kGroupBlocks{{{0, ScaleBlock::kWhole}, {0, 7}, {0, 6}, {0, 5}}};

constexpr FormatTraits traits_of(Format format) {
  constexpr int kWhole = ScaleBlock::kWhole;
  switch (format) {
    case Format::kNvfp4: return {DType::kUint8, 4, {0, 4}, 16, InputFormat::kNvfp4};
    case Format::kMxfp4: return {DType::kUint8, 4, {0, 5}, 32, InputFormat::kMxfp4};
    case Format::kMxfp8: return {DType::kFloat8E4m3, 8, {0, 5}, 32, InputFormat::kMxfp8};
    case Format::kFp8Block: return {DType::kFloat8E4m3, 8, {7, 7}, 1, InputFormat::kFp8Block};
    case Format::kFp8Channel: return {DType::kFloat8E4m3, 8, {0, kWhole}, 1, InputFormat::kFp8Channel};
    case Format::kFp8Tensor: return {DType::kFloat8E4m3, 8, {kWhole, kWhole}, 1, InputFormat::kFp8Tensor};
    case Format::kInt4: return {DType::kUint8, 4, {0, 5}, 2, InputFormat::kNone};
    case Format::kInt8: return {DType::kUint8, 8, {0, 5}, 1, InputFormat::kNone};
    case Format::kBf16: return {DType::kBf16, 16, {kWhole, kWhole}, 1, InputFormat::kNone};
    case Format::kFp16: return {DType::kFp16, 16, {kWhole, kWhole}, 1, InputFormat::kNone};
  }
  __builtin_unreachable();
}

constexpr bool is_quantized(Format format) { return traits_of(format).code_bits < 16; }
constexpr bool is_integer(Format format) { return format == Format::kInt4 || format == Format::kInt8; }
constexpr bool is_mx(Format format) { return format == Format::kMxfp4 || format == Format::kMxfp8; }

// For LayoutRequest. Only a linear layer has more than one part, and each may have a scale for all of it.
constexpr bool needs_row_scales(Format format, int64_t num_parts) {
  return format == Format::kFp8Channel ||
         (num_parts > 1 && is_quantized(format) && format != Format::kFp8Block);
}

}  // namespace moesaic
