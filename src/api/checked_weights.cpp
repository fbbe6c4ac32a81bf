#include "api/checked_weights.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "api/quantized_argument.h"
#include "common/message.h"
#include "common/names.h"
#include "format/block_scale.h"
#include "plan/problem.h"

namespace moesaic {
namespace {

// The checks of single members, each of which returns what it has checked.
struct MemberChecks {
  Format format;
  InputFormat input_format;
  Device device;
  const Argument& destination;

  void expect_readable(const Argument& member) const {
    member.expect_device(device, "the layer");
    destination.expect_apart_from(member);
  }

  [[nodiscard]] MatrixStack matrices(std::string_view name, const QuantizedView& view,
                                     std::span<const int64_t> shape, std::string_view axes) const {
    if (view.format != format) {
      refuse(name, " is in ", view.format, ", but the layer's weights are all in ", format,
             ". Use that format, or build another layer.");
    }
    const QuantizedArgument source(name, view);
    for (const Argument& member : source.members()) expect_readable(member);
    if (!std::ranges::equal(source.shape(), shape)) {
      refuse(name, " has shape ", Shape{source.shape()}, ", but must be ", Shape{shape}, ", which is ", axes,
             ".");
    }
    return source.as_stack();
  }

  [[nodiscard]] StridedStack biases(std::string_view name, const TensorView& view, bool is_expected,
                                    std::span<const int64_t> shape) const {
    if (is_given(view) != is_expected) {
      refuse(name, is_expected ? " is missing" : " is given", ", but the layer was built ",
             is_expected ? "with one. Pass it" : "without one. Leave it out", ", or build another layer.");
    }
    if (!is_expected) return {};
    const Argument source(name, view);
    expect_readable(source);
    source.expect_dtype({DType::kFp32, DType::kBf16, DType::kFp16});
    source.expect_shape(shape, ": one for each row of the weights");
    return source.as_stack(/*matrix_ndim=*/1);
  }

  // One value, or `count` of them. `reason` says why there may be no others.
  [[nodiscard]] StridedStack input_scales(std::string_view name, const TensorView& view, int64_t count,
                                          std::string_view reason) const {
    if (!has_stored_scale(input_format)) {
      if (!is_given(view)) return {};
      refuse(name, " is given, but input_format ", input_format, " takes no stored scale. Leave it out.");
    }
    if (!is_given(view)) {
      refuse(name, " is missing, but input_format ", input_format,
             " needs a stored scale. Pass the checkpoint's, or leave input_format unset.");
    }
    const Argument source(name, view);
    expect_readable(source);
    source.expect_dtype({DType::kFp32});
    if (view.ndim != 0) source.expect_shape(std::array{count}, reason);
    StridedStack scales = source.as_stack(/*matrix_ndim=*/0);
    if (count == 1) scales.strides = {};
    return scales;
  }
};

}  // namespace

LayerWeights check_weights(const MoeWeights& weights, const MoeConfig& config, Device device,
                           const Argument& destination) {
  const MemberChecks check{config.format, config.input_format, device, destination};
  const bool is_gated = has_gate(config.activation);
  if (is_given(weights.gate.data) != is_gated) {
    refuse("gate is ", is_gated ? "missing" : "given", ", but ", config.activation.kind,
           is_gated ? " needs one. Pass it, in the shape of up." : " has none. Leave it out.");
  }
  const auto projection = [&](const std::string& name, const QuantizedView& matrices,
                              const TensorView& biases, bool has_biases) {
    const bool is_down = &matrices == &weights.down;
    const std::array shape{config.num_experts, is_down ? config.hidden : config.intermediate,
                           is_down ? config.intermediate : config.hidden};
    const char* axes = is_down ? "[experts, hidden, intermediate]" : "[experts, intermediate, hidden]";
    return Projection{name, check.matrices(name, matrices, shape, axes),
                      check.biases(name + "_bias", biases, has_biases, std::span(shape).first(2))};
  };

  LayerWeights layer{.kind = spec_of(config).layout.kind};
  if (is_gated) {
    layer.fc1.projections.push_back(
        projection("gate", weights.gate, weights.gate_bias, config.has_gate_bias));
  } else if (is_given(weights.gate_bias)) {
    refuse("gate_bias is given, but ", config.activation.kind, " has no gate. Leave it out.");
  }
  layer.fc1.projections.push_back(projection("up", weights.up, weights.up_bias, config.has_up_bias));
  layer.fc2.projections.push_back(projection("down", weights.down, weights.down_bias, config.has_down_bias));

  constexpr std::string_view kForEachExpert = ", one for each expert, or [] for all";
  layer.fc1.input_scales =
      config.has_expert_input_scales
          ? check.input_scales("input_scales[0]", weights.input_scales[0], config.num_experts, kForEachExpert)
          : check.input_scales("input_scales[0]", weights.input_scales[0], 1,
                               " or [], since the layer was built with one for all experts");
  layer.fc2.input_scales =
      check.input_scales("input_scales[1]", weights.input_scales[1], config.num_experts, kForEachExpert);
  return layer;
}

LayerWeights check_weights(const LinearWeights& weights, const LinearConfig& config, Device device,
                           const Argument& destination) {
  const MemberChecks check{config.format, config.input_format, device, destination};
  if (std::ssize(weights.parts) != config.num_parts) {
    refuse("weight has ", weights.parts.size(), " parts, but the layer was built with ", config.num_parts,
           ". Pass as many, or build another layer.");
  }

  LayerWeights layer{.kind = LayerKind::kLinear};
  int64_t total_rows = 0;
  for (const QuantizedView& part : weights.parts) {
    const std::string name =
        config.num_parts == 1 ? "weight" : message("weight[", layer.fc1.projections.size(), "]");
    const int64_t num_rows =
        config.num_parts == 1 ? config.out_features : std::max<int64_t>(part.data.shape[0], 1);
    const std::array shape{num_rows, config.in_features};
    layer.fc1.projections.push_back({name, check.matrices(name, part, shape, "[rows, in_features]")});
    total_rows += num_rows;
  }
  if (total_rows != config.out_features) {
    refuse("weight's parts have ", total_rows, " rows in all, but must have ", config.out_features,
           ", which is out_features.");
  }
  share_out_biases(layer.fc1.projections,
                   check.biases("bias", weights.bias, config.has_bias, std::array{config.out_features}));
  layer.fc1.input_scales = check.input_scales("input_scale", weights.input_scale, 1, " or []");
  return layer;
}

}  // namespace moesaic
