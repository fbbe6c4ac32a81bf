// The functions behind the Python layers. Each converts its arguments and calls the public interface.

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "api/cut_expert.h"
#include "api/upgrade.h"
#include "bindings/conversions.h"
#include "bindings/layers.h"
#include "common/build_info.h"
#include "common/names.h"
#include "format/block_scale.h"
#include "moesaic/linear.h"
#include "moesaic/moe.h"
#include "moesaic/reference.h"
#include "plan/problem.h"

namespace moesaic::bindings {
namespace {

using Config = ffi::Map<ffi::String, ffi::Any>;  // From moesaic._settings.config.config_fields().

template <class Value>
Value field(const Config& config, const char* name) {
  if constexpr (Named<Value>) {
    return parse<Value>(name, config.at(name).cast<std::string>());
  } else {
    return config.at(name).cast<Value>();
  }
}

bool is_linear(const Config& config) { return config.count("in_features") > 0; }

MoeConfig to_moe_config(const Config& config) {
  const auto activation = field<Fields>(config, "activation");
  return {
      .format = field<Format>(config, "format"),
      .hidden = field<int64_t>(config, "hidden"),
      .intermediate = field<int64_t>(config, "intermediate"),
      .num_experts = field<int64_t>(config, "num_experts"),
      .activation = {parse<ActivationKind>("activation", activation[0].cast<std::string>()),
                     activation[1].cast<float>(), activation[2].cast<float>(), activation[3].cast<float>()},
      .dtype = field<DType>(config, "dtype"),
      .input_format = field<InputFormat>(config, "input_format"),
      .has_expert_input_scales = field<bool>(config, "has_expert_input_scales"),
      .has_gate_bias = field<bool>(config, "has_gate_bias"),
      .has_up_bias = field<bool>(config, "has_up_bias"),
      .has_down_bias = field<bool>(config, "has_down_bias"),
      .has_small_groups = field<bool>(config, "has_small_groups")};
}

LinearConfig to_linear_config(const Config& config) {
  return {.format = field<Format>(config, "format"),
          .in_features = field<int64_t>(config, "in_features"),
          .out_features = field<int64_t>(config, "out_features"),
          .num_parts = field<int64_t>(config, "num_parts"),
          .dtype = field<DType>(config, "dtype"),
          .input_format = field<InputFormat>(config, "input_format"),
          .has_bias = field<bool>(config, "has_bias"),
          .has_small_groups = field<bool>(config, "has_small_groups")};
}

// From moesaic._weights.matrices.MoeWeights.fields().
MoeWeights to_moe_weights(const Fields& fields) {
  return {.gate = fields[0] == nullptr ? QuantizedView{} : to_quantized(fields[0].cast<Fields>()),
          .up = to_quantized(fields[1].cast<Fields>()),
          .down = to_quantized(fields[2].cast<Fields>()),
          .gate_bias = to_optional_view("gate_bias", fields[3]),
          .up_bias = to_optional_view("up_bias", fields[4]),
          .down_bias = to_optional_view("down_bias", fields[5]),
          .input_scales = {to_optional_view("input_scales[0]", fields[6]),
                           to_optional_view("input_scales[1]", fields[7])}};
}

// From moesaic._weights.matrices.LinearWeights.fields().
LinearWeights to_linear_weights(const Fields& fields) {
  LinearWeights weights{.bias = to_optional_view("bias", fields[1]),
                        .input_scale = to_optional_view("input_scale", fields[2])};
  for (const ffi::Any& part : fields[0].cast<Fields>())
    weights.parts.push_back(to_quantized(part.cast<Fields>()));
  return weights;
}

// `x` is a tensor, or the fields of a QuantizedTensor.
template <class Inputs>
Inputs with_tokens(ffi::AnyView x, Inputs inputs) {
  if (const auto tensor = x.try_cast<Tensor>()) {
    inputs.x = to_view("x", *tensor);
  } else {
    inputs.quantized_x = to_quantized(x.cast<Fields>());
  }
  return inputs;
}

MoeInputs to_moe_inputs(ffi::AnyView x, const Tensor& topk_ids, const Tensor& topk_weights,
                        ffi::AnyView expert_map) {
  return with_tokens(x, MoeInputs{.topk_ids = to_view("topk_ids", topk_ids),
                                  .topk_weights = to_view("topk_weights", topk_weights),
                                  .expert_map = to_optional_view("expert_map", expert_map)});
}

LinearInputs to_linear_inputs(ffi::AnyView x, ffi::AnyView weight) {
  return with_tokens(x, LinearInputs{.weight = to_optional_view("weight", weight)});
}

PlanOptions to_options(ffi::AnyView engine, ffi::AnyView max_sms) {
  PlanOptions options;
  if (engine != nullptr) options.engine = parse<Engine>("engine", engine.cast<std::string>());
  if (max_sms != nullptr) options.max_sms = max_sms.cast<int64_t>();
  return options;
}

// From moesaic._files.tuning.
PlanHints to_hints(const Config& fields) {
  const auto hint = [&]<class Value>(std::optional<Value>& value, const char* name) {
    if (fields.count(name) > 0) value = field<Value>(fields, name);
  };
  PlanHints hints{.min_tokens = field<int64_t>(fields, "min_tokens"),
                  .max_tokens = field<int64_t>(fields, "max_tokens"),
                  .top_k = field<int64_t>(fields, "top_k")};
  hint(hints.engine, "engine");
  hint(hints.deals_tasks, "deals_tasks");
  hint(hints.rounds_in_tiles, "rounds_in_tiles");
  hint(hints.stages, "stages");
  hint(hints.tile_tokens, "tile_tokens");
  hint(hints.tile_rows, "tile_rows");
  hint(hints.k_parts, "k_parts");
  return hints;
}

const Linear& linear_at(int64_t handle) { return std::get<Linear>(layer_at(handle)); }
bool is_linear(int64_t handle) { return std::holds_alternative<Linear>(layer_at(handle)); }

std::string version() { return std::string(build::kVersion); }

std::string device_name(int64_t device_idx) { return describe(device_at(device_idx)).name; }

Fields plan_layer(const Config& config, int64_t num_tokens, int64_t top_k, ffi::AnyView gpu,
                  ffi::AnyView engine) {
  const DeviceSpec device = to_device_spec(gpu);
  const PlanOptions options = to_options(engine, nullptr);
  if (is_linear(config)) return to_fields(plan(to_linear_config(config), num_tokens, device, options));

  // With no weights to go by, plan for the input scales that need the larger workspace.
  MoeConfig experts = to_moe_config(config);
  experts.has_expert_input_scales = has_stored_scale(experts.input_format);
  return to_fields(plan(experts, {num_tokens, top_k}, device, options));
}

// A handle for the functions below, which the caller gives to layer_destroy in the end.
int64_t layer_create(const Config& config, int64_t device_idx, ffi::AnyView engine, ffi::AnyView max_sms,
                     bool deterministic, const ffi::Array<Config>& hints, bool batch_invariant) {
  const Device device = device_at(device_idx);
  PlanOptions options = to_options(engine, max_sms);
  options.deterministic = deterministic, options.batch_invariant = batch_invariant;
  for (const Config& fields : hints) options.hints.push_back(to_hints(fields));
  return reinterpret_cast<int64_t>(is_linear(config)
                                       ? new Layer(Linear(to_linear_config(config), device, options))
                                       : new Layer(Moe(to_moe_config(config), device, options)));
}

void layer_destroy(int64_t handle) { delete &layer_at(handle); }

// Of one expert, or of a linear layer.
int64_t layer_packed_bytes(int64_t handle) {
  return is_linear(handle) ? linear_at(handle).packed_bytes() : moe_at(handle).packed_expert_bytes();
}

LayerSpec to_spec(const Config& config) {
  return is_linear(config) ? spec_of(to_linear_config(config)) : spec_of(to_moe_config(config));
}

// Of a configuration that a layer has been built with.
int64_t layout_version(const Config& config) {
  return traits_of(to_spec(config).layout.atom.packing).layout_version;
}

// From layout 1. Both tensors are contiguous bytes on the CPU, and `packed` has the size of today's layout.
void upgrade_packed(const Config& config, const Tensor& old_packed, const Tensor& packed) {
  const ExpertLayout layout = to_spec(config).layout;
  const int64_t num_parts = is_linear(config) ? field<int64_t>(config, "num_parts") : 1;
  const ExpertLayout old_layout =
      first_layout(layout, needs_row_scales(field<Format>(config, "format"), num_parts));
  const TensorView old_view = to_view("packed", old_packed);
  if (old_view.shape[0] != layout.num_experts || old_view.shape[1] != old_layout.expert_bytes) {
    refuse("The saved weights have ", old_view.shape[0], " x ", old_view.shape[1],
           " bytes, but their stamp is that of ", layout.num_experts, " x ", old_layout.expert_bytes,
           ". Build the layer from the model's checkpoint instead.");
  }
  upgrade(old_layout, static_cast<const std::byte*>(old_view.data), layout,
          static_cast<std::byte*>(to_view("packed", packed).data));
}

int64_t count_expert_cuts(const Config& whole, int64_t intermediate) {
  return count_cuts(to_spec(whole), static_cast<int>(intermediate));
}

// Both tensors are contiguous bytes on the CPU, of their configurations' sizes.
void cut_packed(const Config& whole, const Tensor& from, const Config& cut, const Tensor& to) {
  cut_expert(to_spec(whole).layout, static_cast<const std::byte*>(to_view("packed", from).data),
             to_spec(cut).layout, static_cast<std::byte*>(to_view("packed", to).data));
}

void layer_pack(int64_t handle, const Fields& weights, const Tensor& packed) {
  const TensorView view = to_view("packed", packed);
  if (is_linear(handle)) {
    linear_at(handle).pack(to_linear_weights(weights), view, current_stream(view.device));
  } else {
    moe_at(handle).pack(to_moe_weights(weights), view, current_stream(view.device));
  }
}

Fields layer_plan(int64_t handle, int64_t num_tokens, int64_t top_k) {
  return to_fields(is_linear(handle) ? linear_at(handle).plan(num_tokens)
                                     : moe_at(handle).plan({num_tokens, top_k}));
}

void moe_run(int64_t handle, const Tensor& packed, ffi::AnyView x, const Tensor& topk_ids,
             const Tensor& topk_weights, ffi::AnyView expert_map, const Tensor& out,
             const Tensor& workspace) {
  const TensorView view = to_view("packed", packed);
  moe_at(handle).run(view, to_moe_inputs(x, topk_ids, topk_weights, expert_map), to_view("out", out),
                     to_view("workspace", workspace), current_stream(view.device));
}

void linear_run(int64_t handle, const Tensor& packed, ffi::AnyView x, ffi::AnyView weight, const Tensor& out,
                const Tensor& workspace) {
  const TensorView view = to_view("packed", packed);
  linear_at(handle).run(view, to_linear_inputs(x, weight), to_view("out", out),
                        to_view("workspace", workspace), current_stream(view.device));
}

void linear_check(int64_t handle, ffi::AnyView x, ffi::AnyView weight, const Tensor& out) {
  linear_at(handle).check(to_linear_inputs(x, weight), to_view("out", out));
}

void moe_reference(const Config& config, const Fields& weights, ffi::AnyView x, const Tensor& topk_ids,
                   const Tensor& topk_weights, ffi::AnyView expert_map, const Tensor& out) {
  reference_moe(to_moe_config(config), to_moe_weights(weights),
                to_moe_inputs(x, topk_ids, topk_weights, expert_map), to_view("out", out));
}

void linear_reference(const Config& config, const Fields& weights, ffi::AnyView x, const Tensor& out) {
  reference_linear(to_linear_config(config), to_linear_weights(weights), to_linear_inputs(x, nullptr),
                   to_view("out", out));
}

}  // namespace

MOESAIC_EXPORT(version)
MOESAIC_EXPORT(device_name)
MOESAIC_EXPORT(plan_layer)
MOESAIC_EXPORT(layer_create)
MOESAIC_EXPORT(layer_destroy)
MOESAIC_EXPORT(layer_packed_bytes)
MOESAIC_EXPORT(layout_version)
MOESAIC_EXPORT(upgrade_packed)
MOESAIC_EXPORT(count_expert_cuts)
MOESAIC_EXPORT(cut_packed)
MOESAIC_EXPORT(layer_pack)
MOESAIC_EXPORT(layer_plan)
MOESAIC_EXPORT(moe_run)
MOESAIC_EXPORT(linear_run)
MOESAIC_EXPORT(linear_check)
MOESAIC_EXPORT(moe_reference)
MOESAIC_EXPORT(linear_reference)

}  // namespace moesaic::bindings
