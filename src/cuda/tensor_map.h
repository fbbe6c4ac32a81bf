// Describes weights and tokens to the copy engine.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace moesaic::gpu {

// The address and both strides are multiples of 16 bytes.
struct RowMajorStack {
  const void* data;
  int num_matrices, num_rows, k;
  int64_t matrix_bytes, row_bytes;
};

// For 16-bit numbers, or pairs of codes. A copy takes `box_rows` rows by one atom's K, and swizzles them as
// tokens are. Beyond the matrix it gives zeros.
CUtensorMap swizzled_tensor_map(const RowMajorStack& stack, int box_rows);

// For packed weights, whose rows are strips and whose `k` counts bytes. A copy takes them as they are.
constexpr int kStripMapElementBytes = 8;  // The largest, since a box has at most 256 in a row.
CUtensorMap strips_tensor_map(RowMajorStack stack, int box_rows, int box_bytes);

}  // namespace moesaic::gpu
