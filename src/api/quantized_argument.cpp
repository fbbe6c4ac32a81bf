#include "api/quantized_argument.h"

#include <algorithm>

#include "common/message.h"
#include "common/names.h"

namespace moesaic {
namespace {

constexpr std::initializer_list<DType> kFp8ScaleTypes{DType::kFp32, DType::kBf16, DType::kFp16,
                                                      DType::kUint8};
constexpr ScaleBlock kTokenBlock{.log2_rows = 0, .log2_columns = 7};

bool has_zeros(const QuantizedView& view) { return is_integer(view.format) && is_given(view.zeros); }

size_t num_members_of(const QuantizedView& view) {
  return view.format == Format::kNvfp4 || has_zeros(view) ? 3 : is_quantized(view.format) ? 2 : 1;
}

// The data stands in for a member that the format lacks.
Argument member_of(ArgumentName name, const QuantizedView& view, const TensorView& member, bool is_expected) {
  if (is_expected) return {name, member};
  if (member.data != nullptr) refuse(name, " is given, but ", view.format, " has none. Leave it out.");
  return {name, view.data};
}

Argument last_member_of(std::string_view name, const QuantizedView& view) {
  const Argument global_scale =
      member_of({name, "global_scale"}, view, view.global_scale, view.format == Format::kNvfp4);
  const Argument zeros = member_of({name, "zeros"}, view, view.zeros, has_zeros(view));
  return has_zeros(view) ? zeros : global_scale;
}

}  // namespace

QuantizedArgument::QuantizedArgument(std::string_view name, const QuantizedView& view)
    : name_(name),
      view_(view),
      members_{Argument({name, is_quantized(view.format) ? "data" : ""}, view.data),
               member_of({name, "scales"}, view, view.scales, is_quantized(view.format)),
               last_member_of(name, view)},
      num_members_(num_members_of(view)) {
  check_data();
  for (const Argument& member : members()) member.expect_device(view.data.device, "data");
  switch (view.format) {
    case Format::kNvfp4:
      check_block_scales({DType::kFloat8E4m3});
      members_[2].expect_dtype({DType::kFp32});
      stack_.global_scales = one_for_each_matrix(members_[2], view.global_scale);
      break;
    case Format::kMxfp4:
    case Format::kMxfp8: check_block_scales({DType::kUint8}); break;
    case Format::kFp8Block: check_block_scales(kFp8ScaleTypes); break;
    case Format::kFp8Channel: check_row_scales(); break;
    case Format::kFp8Tensor:
      members_[1].expect_dtype(kFp8ScaleTypes);
      stack_.global_scales = one_for_each_matrix(members_[1], view.scales);
      break;
    case Format::kInt4:
    case Format::kInt8: check_groups(); break;
    case Format::kBf16:
    case Format::kFp16: break;
  }
}

void QuantizedArgument::check_data() {
  const FormatTraits traits = traits_of(view_.format);
  const Argument& data = members_[0];
  data.expect_dtype({traits.data_dtype});
  data.expect_ndim(2, 3, traits.code_bits == 4 ? "[N, K / 2] or [E, N, K / 2]" : "[N, K] or [E, N, K]");
  std::ranges::copy_backward(data.shape(), shape_.end());
  if (traits.code_bits == 4) shape_[2] *= 2;
  if (shape_[2] % traits.k_multiple != 0) {
    refuse(name_, " has ", shape_[2], " weights in a row, but ", view_.format, " needs a multiple of ",
           traits.k_multiple, ", its scale block. Pad the rows with zeros.");
  }
  stack_ = {.format = view_.format,
            .shape = {shape_[0], shape_[1], shape_[2]},
            .block = traits.block,
            .data = data.as_stack()};
}

void QuantizedArgument::check_block_scales(std::initializer_list<DType> dtypes) {
  const Argument& scales = members_[1];
  scales.expect_dtype(dtypes);
  const size_t ndim = shape().size();
  const bool is_fp8 = view_.format == Format::kFp8Block;
  if (is_fp8 && scales.shape().size() == ndim && scales.shape()[ndim - 2] == shape_[1]) {
    stack_.block = kTokenBlock;
  }
  const std::array grid{shape_[0], ceil_div(shape_[1], stack_.block.rows()),
                        ceil_div(shape_[2], stack_.block.columns())};
  scales.expect_shape(std::span(grid).last(ndim),
                      is_fp8                ? ": one for every 128 x 128 weights, or for every 128 of a token"
                      : is_mx(view_.format) ? ": one for every 32 weights of a row, not swizzled"
                                            : ": one for every 16 weights of a row, not swizzled");
  stack_.scales = scales.as_stack();
}

void QuantizedArgument::check_row_scales() {
  const Argument& scales = members_[1];
  scales.expect_dtype(kFp8ScaleTypes);
  const size_t ndim = shape().size();
  const bool is_column = scales.shape().size() == ndim;
  const std::array<int64_t, 3> grid{shape_[0], shape_[1], 1};
  scales.expect_shape(std::span(grid).last(ndim).first(is_column ? ndim : ndim - 1), ": one for each row");
  stack_.scales = scales.as_stack(is_column ? 2 : 1);
  stack_.scales.strides.column = 0;
}

// The number of scales in a row tells the size of a group.
void QuantizedArgument::check_groups() {
  const Argument& scales = members_[1];
  scales.expect_dtype({DType::kFp32, DType::kBf16, DType::kFp16});
  const auto count_for = [&](ScaleBlock block) { return ceil_div(shape_[2], block.columns()); };
  const int64_t count = scales.shape().empty() ? 0 : scales.shape().back();
  const auto* found = std::ranges::find(kGroupBlocks, count, count_for);
  stack_.block = found == kGroupBlocks.end() ? kGroupBlocks[1] : *found;
  const std::array grid{shape_[0], shape_[1], count_for(stack_.block)};
  scales.expect_shape(std::span(grid).last(shape().size()),
                      ": one for every 128 weights of a row, or else for every 32, 64 or all of them");
  stack_.scales = scales.as_stack();
  if (!has_zeros(view_)) return;
  members_[2].expect_dtype({DType::kUint8});
  members_[2].expect_shape(scales.shape(), ", like the scales");
  stack_.zeros = members_[2].as_stack();
}

// Axes of size 1 may follow.
StridedStack QuantizedArgument::one_for_each_matrix(const Argument& scales, const TensorView& view) const {
  const std::span<const int64_t> sizes = scales.shape();
  const bool fits = sizes.empty()
                        ? shape_[0] == 1
                        : sizes[0] == shape_[0] &&
                              std::ranges::all_of(sizes.subspan(1), [](int64_t size) { return size == 1; });
  if (!fits) scales.expect_shape(shape().first(shape().size() - 2), ": one for each matrix");
  return {view.data, {sizes.empty() ? 0 : view.strides[0], 0, 0}, view.dtype};
}

void QuantizedArgument::pass_as_tokens(InputFormat input_format, LayerCall& call) const {
  if (is_integer(view_.format)) {
    refuse(name_, " is in ", view_.format, ", which is for weights alone. Pass 16-bit tokens.");
  }
  const InputFormat rule =
      input_format == InputFormat::kFp8BlockUe8m0 ? InputFormat::kFp8Block : input_format;
  if (traits_of(view_.format).rule != rule) {
    refuse(name_, " is in ", view_.format, ", but the layer's input_format is ", input_format,
           ". Pass 16-bit tokens, or quantise them to the layer's input_format.");
  }
  members_[0].expect_ndim(2, 2, "a matrix with a row for each token");
  if (view_.format == Format::kFp8Block && stack_.block.rows() > 1) {
    refuse(name_, " has a scale for every 128 x 128, as weights do, but tokens need one for every 1 x 128. ",
           "Quantise them with block=(1, 128).");
  }
  const StridedStack& scales = view_.format == Format::kFp8Tensor ? stack_.global_scales : stack_.scales;
  call.x = members_[0].as_matrix();
  call.x_scales = {scales.data, scales.strides.row, scales.strides.column, scales.dtype};
  if (view_.format == Format::kNvfp4) call.x_global_scale = &stack_.global_scales.at<float>({});
}

}  // namespace moesaic
