// Stacks of matrices, once their views have been checked: what quantising and packing are given.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "format/nvfp4.h"
#include "format/scalars.h"
#include "moesaic/tensor.h"

namespace moesaic {

// A place in a stack, or the size of one.
struct StackIndex {
  int64_t matrix, row, column;

  [[nodiscard]] constexpr int64_t size() const { return matrix * row * column; }

  // The place with `count` before it, in a stack of this size.
  [[nodiscard]] constexpr StackIndex nth(int64_t count) const {
    const int64_t num_rows = count / column;
    return {.matrix = num_rows / row, .row = num_rows % row, .column = count % column};
  }
  [[nodiscard]] constexpr int64_t count_before(StackIndex place) const {
    return (place.matrix * row + place.row) * column + place.column;
  }
};

// Matrices with any strides, aligned only to their element.
struct StridedStack {
  void* data;
  StackIndex strides;  // In elements.
  DType dtype;

  template <class Element>
  [[nodiscard]] constexpr Element& at(StackIndex index) const {
    return static_cast<Element*>(
        data)[index.matrix * strides.matrix + index.row * strides.row + index.column * strides.column];
  }

  // Floating-point elements along a row.
  template <class Real, size_t kCount>
  [[nodiscard]] constexpr std::array<Real, kCount> read(StackIndex first) const {
    std::array<Real, kCount> values{};
    const auto convert = [&](const auto& element, auto value_of) {
      for (size_t idx = 0; idx < kCount; ++idx) {
        values[idx] = static_cast<Real>(value_of((&element)[static_cast<int64_t>(idx) * strides.column]));
      }
    };
    switch (dtype) {
      case DType::kBf16: convert(at<uint16_t>(first), [](uint16_t code) { return bf16_value(code); }); break;
      case DType::kFp16: convert(at<uint16_t>(first), [](uint16_t code) { return fp16_value(code); }); break;
      case DType::kFp32: convert(at<float>(first), [](float value) { return value; }); break;
      default: convert(at<double>(first), [](double value) { return value; }); break;
    }
    return values;
  }
};

// NVFP4 matrices as checkpoints hold them. A block is the weights of a row that share a scale.
struct Nvfp4Stack {
  static constexpr int kBlockWeights = Nvfp4::kWeightsPerScale;
  static constexpr int kBlockBytes = kBlockWeights / 2;

  StackIndex num_blocks;
  StridedStack data, scales, global_scales;

  // The codes of the block's weights 2 * byte_idx, in the low nibble, and 2 * byte_idx + 1.
  [[nodiscard]] constexpr uint8_t& code_pair(StackIndex block, int byte_idx) const {
    return data.at<uint8_t>({block.matrix, block.row, block.column * kBlockBytes + byte_idx});
  }
  [[nodiscard]] constexpr uint32_t code(StackIndex block, int weight_idx) const {
    return code_pair(block, weight_idx / 2) >> (weight_idx % 2 * 4) & 15;
  }
  [[nodiscard]] constexpr uint8_t& scale(StackIndex block) const { return scales.at<uint8_t>(block); }
  [[nodiscard]] constexpr float& global_scale(int64_t matrix_idx) const {
    return global_scales.at<float>({matrix_idx, 0, 0});
  }
};

constexpr StackIndex first_weight_of(StackIndex block) {
  return {block.matrix, block.row, block.column * Nvfp4Stack::kBlockWeights};
}

struct ExpertStacks {
  Nvfp4Stack gate, up, down;
};

}  // namespace moesaic
