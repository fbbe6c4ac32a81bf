// Stacks of matrices, once their views have been checked: what quantising and packing are given.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/integers.h"
#include "format/block_scale.h"
#include "format/scalars.h"
#include "format/traits.h"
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

// Rows are walked in runs of this many numbers, which never cross a block of any format.
constexpr int kRunLength = 16;

constexpr StackIndex start_of(StackIndex run) { return {run.matrix, run.row, run.column * kRunLength}; }

// Matrices with any strides, aligned only to their element. One that is absent has no data.
struct StridedStack {
  void* data = nullptr;
  StackIndex strides{};  // In elements.
  DType dtype = DType::kUint8;

  [[nodiscard]] constexpr bool is_present() const { return data != nullptr; }

  template <class Element>
  [[nodiscard]] constexpr Element& at(StackIndex index) const {
    return static_cast<Element*>(
        data)[index.matrix * strides.matrix + index.row * strides.row + index.column * strides.column];
  }

  // Returns visit(the element, a function that gives such an element's value). A plain byte is UE8M0.
  template <class Visitor>
  [[nodiscard]] constexpr auto with_element(StackIndex index, Visitor visit) const {
    switch (dtype) {
      case DType::kUint8: return visit(at<uint8_t>(index), [](uint8_t code) { return ue8m0_value(code); });
      case DType::kFloat8E4m3:
        return visit(at<uint8_t>(index), [](uint8_t code) { return e4m3_value(code); });
      case DType::kBf16: return visit(at<uint16_t>(index), [](uint16_t code) { return bf16_value(code); });
      case DType::kFp16: return visit(at<uint16_t>(index), [](uint16_t code) { return fp16_value(code); });
      case DType::kFp32: return visit(at<float>(index), [](float value) { return value; });
      default: return visit(at<double>(index), [](double value) { return value; });
    }
  }

  // The stack that starts at `first`.
  [[nodiscard]] constexpr StridedStack from(StackIndex first) const {
    if (!is_present()) return *this;
    return {with_element(first, [](auto& element, auto) -> void* { return &element; }), strides, dtype};
  }

  template <class Real = float>
  [[nodiscard]] constexpr Real value(StackIndex index) const {
    return with_element(index,
                        [](auto element, auto value_of) { return static_cast<Real>(value_of(element)); });
  }
  [[nodiscard]] constexpr float value_or(StackIndex index, float if_absent) const {
    return is_present() ? value(index) : if_absent;
  }
};

// Matrices in any format, as checkpoints hold them. A weight is element x (scale x global_scale), and a
// scale that the format lacks is 1. Per-tensor FP8's only scale counts as its global scale. An integer
// element is its code less its block's zero point.
struct MatrixStack {
  Format format = Format::kNvfp4;
  StackIndex shape{};  // Counting weights, not bytes.
  ScaleBlock block{};
  StridedStack data{}, scales{}, global_scales{}, zeros{};

  [[nodiscard]] constexpr bool has_nibbles() const {
    return data.dtype == DType::kUint8 && format != Format::kInt8;
  }
  [[nodiscard]] constexpr bool has_fp4_codes() const { return has_nibbles() && !is_integer(format); }
  // Of integers: the zero point of symmetric weights, and half the number of codes.
  [[nodiscard]] constexpr int middle_code() const { return has_nibbles() ? 8 : 128; }

  [[nodiscard]] constexpr MatrixStack slice(int64_t first_matrix, int64_t num_matrices) const {
    const StackIndex first{first_matrix, 0, 0}, size{num_matrices, shape.row, shape.column};
    return {format,           size, block, data.from(first), scales.from(first), global_scales.from(first),
            zeros.from(first)};
  }

  [[nodiscard]] constexpr StackIndex num_runs() const {
    return {shape.matrix, shape.row, ceil_div(shape.column, kRunLength)};
  }
  // Only a row's last run can be short.
  [[nodiscard]] constexpr int length_of(StackIndex run) const {
    return static_cast<int>(std::min(shape.column - start_of(run).column, int64_t{kRunLength}));
  }

  [[nodiscard]] constexpr StackIndex num_blocks() const {
    return {shape.matrix, ceil_div(shape.row, block.rows()), ceil_div(shape.column, block.columns())};
  }
  [[nodiscard]] constexpr StackIndex block_of(StackIndex weight) const {
    return {weight.matrix, weight.row >> block.log2_rows, weight.column >> block.log2_columns};
  }

  // Of a quantised weight.
  [[nodiscard]] constexpr uint8_t& byte_of(StackIndex weight) const {
    return data.at<uint8_t>({weight.matrix, weight.row, weight.column >> (has_nibbles() ? 1 : 0)});
  }
  [[nodiscard]] constexpr uint32_t code(StackIndex weight) const {
    return has_nibbles() ? byte_of(weight) >> (weight.column & 1) * 4 & 15 : byte_of(weight);
  }

  [[nodiscard]] constexpr int zero(StackIndex weight) const {
    return zeros.is_present() ? zeros.at<uint8_t>(block_of(weight)) : middle_code();
  }

  [[nodiscard]] constexpr float element(StackIndex weight) const {
    if (is_integer(format)) return static_cast<float>(static_cast<int>(code(weight)) - zero(weight));
    return has_fp4_codes() ? e2m1_value(code(weight)) : data.value(weight);
  }
  [[nodiscard]] constexpr float scale(StackIndex weight) const {
    return scales.value_or(block_of(weight), 1);
  }
  [[nodiscard]] constexpr float global_scale(int64_t matrix_idx) const {
    return global_scales.value_or({matrix_idx, 0, 0}, 1);
  }
};

}  // namespace moesaic
