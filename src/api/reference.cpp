#include "moesaic/reference.h"

#include <type_traits>

#include "api/checked_call.h"
#include "api/checked_weights.h"
#include "api/quantized_argument.h"
#include "plan/problem.h"
#include "reference/layer.h"

namespace moesaic {
namespace {

StridedStack as_stack(const StridedMatrix& matrix) {
  return {matrix.data, {0, matrix.row_stride, matrix.column_stride}, matrix.dtype};
}

template <class Config, class Weights, class Inputs>
void run_reference(const Config& config, const Weights& weights, const Inputs& inputs,
                   const TensorView& out) {
  constexpr Device kCpu{};
  const LayerSpec spec = checked_spec(config, describe(kCpu), {});
  CheckedCall checked(spec, kCpu);
  checked.add_tokens(inputs.x, inputs.quantized_x, kFloatingTypes);
  if constexpr (std::is_same_v<Inputs, MoeInputs>) checked.add_routing(inputs);
  checked.add_out(out, DType::kFp64);
  const LayerWeights layer = check_weights(weights, config, kCpu, {"out", out});

  const LayerCall& call = checked.call();
  reference::Inputs stacks{.num_tokens = call.num_tokens,
                           .top_k = call.top_k,
                           .x = as_stack(call.x),
                           .topk_ids = as_stack(call.topk_ids),
                           .topk_weights = as_stack(call.topk_weights),
                           .expert_map = call.expert_map,
                           .num_mapped_ids = call.num_mapped_ids};
  if (call.has_quantized_tokens()) stacks.quantized_x = QuantizedArgument("x", inputs.quantized_x).as_stack();
  reference::run_layer(layer, spec.input_format, spec.activation, stacks, as_stack(call.out));
}

}  // namespace

void reference_moe(const MoeConfig& config, const MoeWeights& weights, const MoeInputs& inputs,
                   const TensorView& out) {
  run_reference(config, weights, inputs, out);
}

void reference_linear(const LinearConfig& config, const LinearWeights& weights, const LinearInputs& inputs,
                      const TensorView& out) {
  run_reference(config, weights, inputs, out);
}

}  // namespace moesaic
