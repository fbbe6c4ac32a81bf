// The check of a QuantizedView.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "api/argument.h"
#include "common/call.h"
#include "format/stack.h"
#include "moesaic/quantize.h"

namespace moesaic {

// Matrices in any format, whose members agree with each other in dtype, shape and device. Like an
// Argument, it refers to `name` and `view`, and builds no string unless it refuses.
class QuantizedArgument {
 public:
  QuantizedArgument(std::string_view name, const QuantizedView& view);

  // [N, K] or [E, N, K], counting weights, not bytes.
  [[nodiscard]] std::span<const int64_t> shape() const { return std::span(shape_).last(view_.data.ndim); }
  // Those that the format has, of data, scales, and global_scale or zeros.
  [[nodiscard]] std::span<const Argument> members() const { return std::span(members_).first(num_members_); }
  [[nodiscard]] const MatrixStack& as_stack() const { return stack_; }

  // Refuses all but [T, K] tokens in `input_format`, and then sets the call's x, x_scales and x_global_scale.
  void pass_as_tokens(InputFormat input_format, LayerCall& call) const;

 private:
  void check_data();
  void check_block_scales(std::initializer_list<DType> dtypes);
  void check_row_scales();
  void check_groups();
  [[nodiscard]] StridedStack one_for_each_matrix(const Argument& scales, const TensorView& view) const;

  std::string_view name_;
  const QuantizedView& view_;
  std::array<Argument, 3> members_;
  size_t num_members_;
  std::array<int64_t, 3> shape_{1, 0, 0};
  MatrixStack stack_{};
};

}  // namespace moesaic
