// Reads and writes the caller's matrices, whatever their types, as FP32.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "common/call.h"
#include "format/scalars.h"
#include "format/stack.h"

namespace moesaic::cpu {

// Of a token, a routing weight or a scale.
inline float value_at(const StridedMatrix& matrix, int64_t row, int64_t column) {
  const StridedStack stack{matrix.data, {0, matrix.row_stride, matrix.column_stride}, matrix.dtype};
  return stack.value({0, row, column});
}

// The usual rows take a loop that the compiler vectorises.
inline void read_values(const StridedMatrix& matrix, int64_t row, int64_t column, std::span<float> values) {
  if (matrix.dtype == DType::kBf16 && matrix.column_stride == 1) {
    const uint16_t* codes = &matrix.at<uint16_t>(row, column);
    for (float& value : values) value = bf16_value(*codes++);
  } else {
    for (float& value : values) value = value_at(matrix, row, column++);
  }
}

// Rounds to nearest, ties to even, and overflows to infinity.
constexpr uint16_t fp16_code(float value) {
  if (is_nan(value)) return 0x7FFF;
  const float size = std::min(magnitude(value), 0x1p16F);
  // Floats near 1/2 are 2^-24 apart, as the subnormals are, so adding it does the rounding.
  const uint32_t code = size < 0x1p-14F ? magnitude_bits(size + 0.5F) - magnitude_bits(0.5F)
                                        : round_off(magnitude_bits(size), 13) - ((127 - 15) << 10);
  return static_cast<uint16_t>(sign_bit(value) << 15 | code);
}

// `matrix` is BF16 or FP16.
inline void store_rounded(std::span<const float> values, const StridedMatrix& matrix, int64_t row,
                          int64_t column) {
  if (matrix.dtype == DType::kBf16 && matrix.column_stride == 1) {  // Likewise.
    uint16_t* codes = &matrix.at<uint16_t>(row, column);
    for (const float value : values) *codes++ = bf16_code(value);
    return;
  }
  for (const float value : values) {
    matrix.at<uint16_t>(row, column++) = matrix.dtype == DType::kFp16 ? fp16_code(value) : bf16_code(value);
  }
}

}  // namespace moesaic::cpu
