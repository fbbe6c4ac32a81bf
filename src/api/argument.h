// Checks of the views that callers pass. They cost nanoseconds, and build no string unless they refuse.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <span>
#include <string_view>

#include "common/call.h"
#include "format/stack.h"
#include "moesaic/tensor.h"

namespace moesaic {

constexpr std::initializer_list<DType> kFloatingTypes{DType::kBf16, DType::kFp16, DType::kFp32, DType::kFp64};

// An optional argument that is left out is TensorView{}.
constexpr bool is_given(const TensorView& view) { return view.data != nullptr || view.ndim != 0; }

// Prints as [2, 3].
struct Shape {
  std::span<const int64_t> sizes;
};
std::ostream& operator<<(std::ostream& text, Shape shape);

// "x", or "gate.scales".
struct ArgumentName {
  std::string_view name, member{};
};
std::ostream& operator<<(std::ostream& text, ArgumentName name);

// A view, with the name that messages give it.
class Argument {
 public:
  // Refuses a malformed view.
  Argument(ArgumentName name, const TensorView& view);
  Argument(std::string_view name, const TensorView& view) : Argument(ArgumentName{name}, view) {}

  [[nodiscard]] std::span<const int64_t> shape() const { return std::span(view_.shape).first(view_.ndim); }
  [[nodiscard]] int64_t num_bytes() const;  // Without gaps.
  [[nodiscard]] bool is_same_view(const Argument& other) const;

  void expect_dtype(std::initializer_list<DType> allowed) const;
  // `owner` is what is on `device`.
  void expect_device(Device device, std::string_view owner) const;
  // `axes` names them, as in "[tokens, hidden]".
  void expect_ndim(int min_ndim, int max_ndim, std::string_view axes) const;
  // `reason` ends the sentence "... but must be [2, 3]".
  void expect_shape(std::span<const int64_t> sizes, std::string_view reason) const;
  void expect_contiguous() const;
  void expect_aligned(int64_t alignment) const;
  // No two elements share an address.
  void expect_writable() const;
  void expect_apart_from(const Argument& other) const;

  [[nodiscard]] StridedMatrix as_matrix() const;
  // For a view whose last `matrix_ndim` axes are those of one matrix, with or without an axis before them.
  [[nodiscard]] StridedStack as_stack(int matrix_ndim = 2) const;

 private:
  ArgumentName name_;
  const TensorView& view_;
};

}  // namespace moesaic
