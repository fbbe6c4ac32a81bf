// The functions that the Python package calls. Each converts its arguments and calls the public interface.

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/string.h>

#include <cstdint>
#include <string>

#include "bindings/conversions.h"
#include "common/build_info.h"
#include "common/names.h"
#include "moesaic/moe.h"
#include "moesaic/reference.h"

namespace moesaic::bindings {
namespace {

using Tensor = ffi::TensorView;
using Fields = ffi::Array<ffi::Any>;  // A Python tuple.

// (format, data, scales, global_scale)
QuantizedView to_quantized(const Fields& fields) {
  const auto member = [&](std::string_view name, int idx) {
    const auto tensor = fields[idx].cast<ffi::Tensor>();
    return to_view(name, tensor);
  };
  return {parse<Format>("format", fields[0].cast<std::string>()), member("data", 1), member("scales", 2),
          member("global_scale", 3)};
}

// (format, hidden, intermediate, num_experts, activation, dtype)
MoeConfig to_config(const Fields& fields) {
  return {.format = parse<Format>("format", fields[0].cast<std::string>()),
          .hidden = fields[1].cast<int64_t>(),
          .intermediate = fields[2].cast<int64_t>(),
          .num_experts = fields[3].cast<int64_t>(),
          .activation = parse<Activation>("activation", fields[4].cast<std::string>()),
          .dtype = parse<DType>("dtype", fields[5].cast<std::string>())};
}

MoeInputs to_inputs(const Tensor& x, const Tensor& topk_ids, const Tensor& topk_weights) {
  return {to_view("x", x), to_view("topk_ids", topk_ids), to_view("topk_weights", topk_weights)};
}

// A GPU's index, or -1 for the CPU.
Device device_at(int64_t index) {
  return index < 0 ? Device{} : Device{DeviceType::kCuda, static_cast<int>(index)};
}

Fields to_fields(const Plan& plan) {
  return {ffi::String(message(plan.engine)),
          plan.tile.weight_rows,
          plan.tile.tokens,
          plan.tile.k,
          plan.stages,
          plan.shared_bytes,
          plan.num_blocks,
          plan.workspace_bytes};
}

const Moe& moe_at(int64_t handle) { return *reinterpret_cast<const Moe*>(handle); }

std::string version() { return std::string(build::kVersion); }

std::string device_name(int64_t device_idx) { return describe(device_at(device_idx)).name; }

// `gpu` is a name or an index.
Fields plan_layer(const Fields& config, int64_t num_tokens, int64_t top_k, ffi::AnyView gpu) {
  const auto device_idx = gpu.as<int64_t>();
  const DeviceSpec device = device_idx ? describe(device_at(*device_idx)) : describe(gpu.cast<std::string>());
  return to_fields(plan(to_config(config), {num_tokens, top_k}, device));
}

void quantize_weights(const Tensor& weights, const Fields& out) {
  const TensorView view = to_view("weights", weights);
  quantize(view, to_quantized(out), current_stream(view.device));
}

void dequantize_weights(const Fields& weights, const Tensor& out) {
  const TensorView view = to_view("out", out);
  dequantize(to_quantized(weights), view, current_stream(view.device));
}

void run_reference(const Fields& gate, const Fields& up, const Fields& down, const Tensor& x,
                   const Tensor& topk_ids, const Tensor& topk_weights, const Tensor& out) {
  reference_moe({to_quantized(gate), to_quantized(up), to_quantized(down)},
                to_inputs(x, topk_ids, topk_weights), to_view("out", out));
}

// A handle for the functions below, which the caller gives to moe_destroy in the end.
int64_t moe_create(const Fields& config, int64_t device_idx, ffi::AnyView engine, ffi::AnyView max_sms) {
  PlanOptions options;
  if (engine != nullptr) options.engine = parse<Engine>("engine", engine.cast<std::string>());
  if (max_sms != nullptr) options.max_sms = max_sms.cast<int64_t>();
  return reinterpret_cast<int64_t>(new Moe(to_config(config), device_at(device_idx), options));
}

void moe_destroy(int64_t handle) { delete &moe_at(handle); }

int64_t moe_expert_bytes(int64_t handle) { return moe_at(handle).packed_expert_bytes(); }

void moe_pack(int64_t handle, const Fields& gate, const Fields& up, const Fields& down,
              const Tensor& packed) {
  const TensorView view = to_view("packed", packed);
  moe_at(handle).pack({to_quantized(gate), to_quantized(up), to_quantized(down)}, view,
                      current_stream(view.device));
}

Fields moe_plan(int64_t handle, int64_t num_tokens, int64_t top_k) {
  return to_fields(moe_at(handle).plan({num_tokens, top_k}));
}

void moe_run(int64_t handle, const Tensor& packed, const Tensor& x, const Tensor& topk_ids,
             const Tensor& topk_weights, const Tensor& out, const Tensor& workspace) {
  const TensorView view = to_view("packed", packed);
  moe_at(handle).run(view, to_inputs(x, topk_ids, topk_weights), to_view("out", out),
                     to_view("workspace", workspace), current_stream(view.device));
}

}  // namespace

MOESAIC_EXPORT(version)
MOESAIC_EXPORT(device_name)
MOESAIC_EXPORT(plan_layer)
MOESAIC_EXPORT(quantize_weights)
MOESAIC_EXPORT(dequantize_weights)
MOESAIC_EXPORT(run_reference)
MOESAIC_EXPORT(moe_create)
MOESAIC_EXPORT(moe_destroy)
MOESAIC_EXPORT(moe_expert_bytes)
MOESAIC_EXPORT(moe_pack)
MOESAIC_EXPORT(moe_plan)
MOESAIC_EXPORT(moe_run)

}  // namespace moesaic::bindings
