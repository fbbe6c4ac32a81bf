#include "api/block_call.h"

#include <array>
#include <cstddef>
#include <cstdint>

#include "api/checked_router.h"

namespace moesaic {
namespace {

void add_inputs(CheckedCall& call, const BlockParts& parts, const BlockInputs& inputs) {
  const Router& router = parts.router;
  const int64_t num_tokens = call.batch().num_tokens;
  const auto add_if_given = [&](const char* name, const TensorView& view) {
    if (is_given(view)) call.add({name, view});
  };
  call.add_packed(parts.experts.packed);
  call.add_expert_map(parts.experts.expert_map);
  add_if_given("weight", router.weight), add_if_given("bias", router.bias);
  if (router.selection_bias) add_if_given("selection_bias", *router.selection_bias);
  if (parts.shared)
    add_if_given("shared.packed", parts.shared->packed), add_if_given("weigher", parts.shared->weigher);
  if (is_given(inputs.logits)) {
    const Argument& logits = call.add({"logits", inputs.logits});
    logits.expect_dtype(kLogitTypes);
    logits.expect_shape(std::array{num_tokens, router.weight.shape[0]}, ": a row for each token of x");
  }
  if (is_given(inputs.is_padding)) {
    const Argument& is_padding = call.add({"is_padding", inputs.is_padding});
    is_padding.expect_dtype({DType::kUint8});
    is_padding.expect_shape(std::array{num_tokens}, ": an entry for each token of x");
    is_padding.expect_contiguous();
  }
}

void add_choices(CheckedCall& call, const char* name, const TensorView& view, DType dtype, int64_t top_k) {
  if (!is_given(view)) return;
  const Argument choices(name, view);
  choices.expect_dtype({dtype});
  choices.expect_shape(std::array{call.batch().num_tokens, top_k}, ", with top_k for each token of x");
  choices.expect_contiguous();
  call.add_written(choices);
}

// Leaves their unweighted sum in `results`.
void run_shared_apart(const BlockParts& parts, LayerCall call, const StridedMatrix& results, Stream stream) {
  LayerSpec spec = parts.shared_layer->spec();
  spec.dtype = call.x.dtype;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a block with a shared layer has shared experts.
  call.packed = static_cast<const std::byte*>(parts.shared->packed.data);
  call.top_k = spec.layout.num_experts, call.out = results;
  parts.shared_layer->launch(spec, call, stream);
}

}  // namespace

routing::Product BlockParts::product(const StridedMatrix& x, int num_tokens) const {
  routing::Product product = checked_product(router);
  if (shared && is_given(shared->weigher)) product.gate = Argument("weigher", shared->weigher).as_matrix();
  add_tokens(product, x, num_tokens);
  return product;
}

BlockLaunches BlockParts::plan(const routing::Product& product, bool has_logits) const {
  const BlockSpec spec{.experts = layer.spec(),
                       .shared = shared ? &shared_layer->spec() : nullptr,
                       .num_ids = product.num_experts,
                       .top_k = static_cast<int>(router.top_k),
                       .has_gate = product.has_gate(),
                       .has_logits = has_logits,
                       .is_in_vectors = product.is_in_vectors};
  return plan_block(spec, product.num_tokens, layer.device_spec(), layer.options(),
                    (shared ? *shared_layer : layer).options());
}

void run_block(const BlockParts& parts, const BlockInputs& inputs, const BlockOutputs& outputs,
               const TensorView& workspace, Stream stream) {
  const BoundLayer& layer = parts.layer;
  CheckedCall checked = layer.start_call(inputs.x, {});
  add_inputs(checked, parts, inputs);
  checked.add_out(outputs.out, layer.spec().dtype);
  add_choices(checked, "topk_ids", outputs.topk_ids, DType::kInt32, parts.router.top_k);
  add_choices(checked, "topk_weights", outputs.topk_weights, DType::kFp32, parts.router.top_k);
  const int num_tokens = checked.call().num_tokens;
  if (num_tokens == 0) return;
  routing::Product product = parts.product(checked.call().x, num_tokens);
  const BlockLaunches launches = parts.plan(product, is_given(inputs.logits));
  checked.add_workspace(workspace, launches.workspace.bytes);

  LayerCall call = checked.call();
  const auto scratch = [first = call.workspace](int64_t offset) -> void* { return first + offset; };
  routing::Call router = checked_settings(parts.router, "weight", product.num_experts, layer.device());
  router.num_tokens = num_tokens;
  router.topk_ids = static_cast<int32_t*>(outputs.topk_ids.data),
  router.topk_weights = static_cast<float*>(outputs.topk_weights.data);
  router.slots = {.width = launches.slots_width,
                  .num_shared = launches.num_shared_inside,
                  .num_routed = layer.spec().layout.num_experts,
                  .expert_map = call.expert_map,
                  .num_mapped_ids = call.num_mapped_ids,
                  .is_padding = static_cast<const uint8_t*>(inputs.is_padding.data)};
  call.expert_map = nullptr, call.workspace += launches.workspace.layers;

  if (!launches.why_shared_are_apart.empty()) {
    const StridedMatrix results{scratch(launches.workspace.shared_results), launches.shared_row_bytes / 2, 1,
                                DType::kBf16};
    LayerCall shared_call = call;
    if (launches.shared_blocks > 0) {
      shared_call.workspace = static_cast<std::byte*>(scratch(launches.workspace.shared_beside));
      shared_call.beside = Beside::kNextLaunch, shared_call.num_blocks = launches.shared_blocks;
      call.beside = Beside::kLaunchBefore, call.num_blocks = launches.routed_blocks;
    }
    run_shared_apart(parts, shared_call, results, stream);
    call.shared_results = results;
  } else if (parts.shared) {
    call.shared_packed = static_cast<const std::byte*>(parts.shared->packed.data),
    call.num_shared = launches.num_shared_inside;
  }
  call.top_k = static_cast<int>(launches.batch.top_k);
  if (launches.routes_inside()) {
    const routing::InLaunch inside{product, router, launches.logit_tile};
    return layer.launch(launches.spec, call, stream, &inside);
  }

  product.logits = static_cast<float*>(scratch(launches.workspace.logits));
  product.gate_logits = static_cast<float*>(scratch(launches.workspace.gate_logits));
  router.logits = {product.logits, 1}, router.token_axes[0] = {num_tokens, product.num_experts};
  if (is_given(inputs.logits)) {
    router.logits = along_last_axis(inputs.logits), router.token_axes[0].stride = inputs.logits.strides[0];
    product.weight.data = nullptr;
  }
  if (product.weight.data != nullptr || product.has_gate()) run_product(product, layer.device(), stream);
  if (product.has_gate()) router.gate_logits = product.gate_logits;
  router.slots.experts = static_cast<int32_t*>(scratch(launches.workspace.slot_experts));
  router.slots.weights = static_cast<float*>(scratch(launches.workspace.slot_weights));
  run_router(router, layer.device(), stream);
  call.topk_ids = {router.slots.experts, launches.slots_width, 1, DType::kInt32};
  call.topk_weights = {router.slots.weights, launches.slots_width, 1, DType::kFp32};
  layer.launch(launches.spec, call, stream);
}

}  // namespace moesaic
