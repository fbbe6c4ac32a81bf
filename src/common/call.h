// One call of an expert layer, once its arguments have been checked: what a back end is given.
#pragma once

#include <cstddef>
#include <cstdint>

#include "moesaic/tensor.h"

namespace moesaic {

// A matrix with any strides, aligned only to its element.
struct StridedMatrix {
  void* data;
  int64_t row_stride, column_stride;  // In elements.
  DType dtype;

  template <class Element>
  [[nodiscard]] constexpr Element& at(int64_t row, int64_t column) const {
    return static_cast<Element*>(data)[row * row_stride + column * column_stride];
  }
};

constexpr int kWorkspaceAlignment = 256;

struct MoeCall {
  const std::byte* packed;  // [E][ExpertLayout::expert_bytes], aligned to 16 bytes or more.
  int num_tokens;           // At least one.
  int top_k;
  StridedMatrix x, topk_ids, topk_weights;
  StridedMatrix out;     // May be the very same view as x, and otherwise overlaps nothing.
  std::byte* workspace;  // Holds anything. Aligned to kWorkspaceAlignment.
};

}  // namespace moesaic
