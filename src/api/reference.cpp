#include "moesaic/reference.h"

#include "api/operands.h"
#include "reference/moe.h"

namespace moesaic {

void reference_moe(const MoeWeights& weights, const MoeInputs& inputs, const TensorView& out) {
  constexpr Device kCpu{};
  Argument("up.data", weights.up.data).expect_ndim(3, 3, "[experts, intermediate, hidden / 2]");
  const auto& up_shape = weights.up.data.shape;
  const MoeConfig config{.hidden = 2 * up_shape[2], .intermediate = up_shape[1], .num_experts = up_shape[0]};
  const ExpertStacks stacks = check_weights(weights, config, kCpu);
  const auto [x, topk_ids, topk_weights, batch] = InputArguments(inputs, config.hidden, kCpu);
  x.expect_dtype(kFloatingTypes);

  const Argument result("out", out);
  result.expect_device(kCpu, "the reference");
  result.expect_dtype({DType::kFp64});
  result.expect_shape(x.shape(), ", like x");
  result.expect_writable();
  for (const Argument* input : {&x, &topk_ids, &topk_weights}) result.expect_apart_from(*input);

  reference::moe(stacks, {batch, x.as_stack(), topk_ids.as_stack(), topk_weights.as_stack()},
                 result.as_stack());
}

}  // namespace moesaic
