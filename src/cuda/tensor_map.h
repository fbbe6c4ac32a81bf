// Describes row-major weights to the copy engine.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace moesaic::gpu {

// Matrices of 16-bit numbers. The address and both strides are multiples of 16 bytes.
struct RowMajorStack {
  const void* data;
  int num_matrices, num_rows, k;
  int64_t matrix_bytes, row_bytes;
};

// A copy takes `box_rows` rows by one atom's K, and swizzles them as tokens are. Beyond the matrix it
// gives zeros.
CUtensorMap swizzled_tensor_map(const RowMajorStack& stack, int box_rows);

}  // namespace moesaic::gpu
