// The formats of checkpoints, as a table.
#pragma once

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
  DType data_dtype;  // kUint8 is two E2M1 codes.
  ScaleBlock block;
  int k_multiple;
  InputFormat rule;  // By which block_scale() quantises to it.

  [[nodiscard]] constexpr bool has_fp4_codes() const { return data_dtype == DType::kUint8; }
};

constexpr FormatTraits traits_of(Format format) {
  constexpr int kWhole = ScaleBlock::kWhole;
  switch (format) {
    case Format::kNvfp4: return {DType::kUint8, {0, 4}, 16, InputFormat::kNvfp4};
    case Format::kMxfp4: return {DType::kUint8, {0, 5}, 32, InputFormat::kMxfp4};
    case Format::kMxfp8: return {DType::kFloat8E4m3, {0, 5}, 32, InputFormat::kMxfp8};
    case Format::kFp8Block: return {DType::kFloat8E4m3, {7, 7}, 1, InputFormat::kFp8Block};
    case Format::kFp8Channel: return {DType::kFloat8E4m3, {0, kWhole}, 1, InputFormat::kFp8Channel};
    case Format::kFp8Tensor: return {DType::kFloat8E4m3, {kWhole, kWhole}, 1, InputFormat::kFp8Tensor};
    case Format::kBf16: return {DType::kBf16, {kWhole, kWhole}, 1, InputFormat::kNone};
    case Format::kFp16: return {DType::kFp16, {kWhole, kWhole}, 1, InputFormat::kNone};
  }
  __builtin_unreachable();
}

constexpr bool is_quantized(Format format) { return traits_of(format).rule != InputFormat::kNone; }
constexpr bool is_mx(Format format) { return format == Format::kMxfp4 || format == Format::kMxfp8; }

// For LayoutRequest. Only a linear layer has more than one part, and each may have a scale for all of it.
constexpr bool needs_row_scales(Format format, int64_t num_parts) {
  return format == Format::kFp8Channel ||
         (num_parts > 1 && is_quantized(format) && format != Format::kFp8Block);
}

}  // namespace moesaic
