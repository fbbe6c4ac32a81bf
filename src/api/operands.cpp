#include "api/operands.h"

#include <algorithm>

#include "common/message.h"
#include "common/names.h"

namespace moesaic {

QuantizedArgument::QuantizedArgument(std::string_view name, const QuantizedView& view)
    : data_({name, "data"}, view.data),
      scales_({name, "scales"}, view.scales),
      global_scale_({name, "global_scale"}, view.global_scale) {
  data_.expect_dtype({DType::kUint8});
  scales_.expect_dtype({DType::kFloat8E4m3});
  global_scale_.expect_dtype({DType::kFp32});
  scales_.expect_device(view.data.device, "data");
  global_scale_.expect_device(view.data.device, "data");

  data_.expect_ndim(2, 3, "[N, K / 2] or [E, N, K / 2]");
  const size_t ndim = data_.shape().size();
  std::ranges::copy(data_.shape(), shape_.begin());
  const int64_t k = shape_[ndim - 1] *= 2;
  if (k % Nvfp4::kWeightsPerScale != 0) {
    refuse(name, " has ", k, " weights in a row, but nvfp4 needs a multiple of ", Nvfp4::kWeightsPerScale,
           ", its scale block. Pad the rows with zeros.");
  }
  std::array<int64_t, 3> num_blocks = shape_;
  num_blocks[ndim - 1] /= Nvfp4::kWeightsPerScale;
  scales_.expect_shape(std::span(num_blocks).first(ndim),
                       ": one for every 16 weights of a row, not swizzled");
  global_scale_.expect_shape(shape().first(ndim - 2), ": one for each matrix");
}

Nvfp4Stack QuantizedArgument::as_stack() const {
  const std::span<const int64_t> blocks = scales_.shape();
  return {.num_blocks = {blocks.size() == 3 ? blocks[0] : 1, blocks[blocks.size() - 2], blocks.back()},
          .data = data_.as_stack(),
          .scales = scales_.as_stack(),
          .global_scales = global_scale_.as_stack(/*matrix_ndim=*/0)};
}

ExpertStacks check_weights(const MoeWeights& weights, const MoeConfig& config, Device device) {
  const auto check = [&](std::string_view name, const QuantizedView& view, int64_t num_rows, int64_t k,
                         std::string_view axes) {
    const QuantizedArgument matrices(name, view);
    for (const Argument& member : matrices.members()) member.expect_device(device, "the layer");
    const std::array shape{config.num_experts, num_rows, k};
    if (!std::ranges::equal(matrices.shape(), shape)) {
      refuse(name, " has shape ", Shape{matrices.shape()}, ", but must be ", Shape{shape}, ", which is ",
             axes, ".");
    }
    return matrices.as_stack();
  };
  return {
      .gate =
          check("gate", weights.gate, config.intermediate, config.hidden, "[experts, intermediate, hidden]"),
      .up = check("up", weights.up, config.intermediate, config.hidden, "[experts, intermediate, hidden]"),
      .down =
          check("down", weights.down, config.hidden, config.intermediate, "[experts, hidden, intermediate]")};
}

InputArguments::InputArguments(const MoeInputs& inputs, int64_t hidden, Device device)
    : x("x", inputs.x),
      topk_ids("topk_ids", inputs.topk_ids),
      topk_weights("topk_weights", inputs.topk_weights),
      batch{inputs.x.shape[0], inputs.topk_ids.shape[1]} {
  for (const Argument* argument : {&x, &topk_ids, &topk_weights})
    argument->expect_device(device, "the layer");
  topk_ids.expect_dtype({DType::kInt32, DType::kInt64});
  topk_weights.expect_dtype({DType::kFp32, DType::kBf16, DType::kFp16});
  x.expect_ndim(2, 2, "[tokens, hidden]");
  x.expect_shape(std::array{batch.num_tokens, hidden}, ", to match the layer's hidden size");
  topk_ids.expect_ndim(2, 2, "[tokens, top_k]");
  topk_ids.expect_shape(std::array{batch.num_tokens, batch.top_k}, ": a row for each token of x");
  topk_weights.expect_shape(topk_ids.shape(), ", like topk_ids");
}

}  // namespace moesaic
