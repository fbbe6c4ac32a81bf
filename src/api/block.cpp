#include "moesaic/block.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "api/block_call.h"
#include "api/bound_layer.h"
#include "api/checked_router.h"
#include "common/message.h"
#include "plan/block_plan.h"

namespace moesaic {
namespace {

void check_shared(const SharedExperts& shared, const BoundLayer& layer, const BoundLayer& experts) {
  const ExpertLayout& layout = layer.spec().layout;
  const Argument packed = check_packed(shared.packed, layout, layer.device());
  packed.expect_device(experts.device(), "the routed experts' layer");
  if (const int hidden = experts.spec().layout.hidden; layout.hidden != hidden)
    refuse("The shared experts' hidden size is ", layout.hidden, ", but must be the routed experts', ",
           hidden, ".");
  if (layout.num_experts > kMaxTopK)
    refuse("The shared experts are ", layout.num_experts, ", but a token takes at most ", kMaxTopK,
           ". Join them into wider ones.");
  if (layer.options().batch_invariant != experts.options().batch_invariant)
    refuse(
        "batch_invariant is set for only one of the routed and the shared experts. Set it for both, or for "
        "neither.");
  if (!is_given(shared.weigher)) return;
  const Argument weigher("weigher", shared.weigher);
  weigher.expect_dtype(kLogitTypes);
  weigher.expect_device(experts.device(), "the layer");
  weigher.expect_shape(std::array<int64_t, 2>{1, layout.hidden}, ": one row of the hidden size");
}

}  // namespace

MoeBlock::MoeBlock(const Router& router, const RoutedExperts& experts,
                   const std::optional<SharedExperts>& shared)
    : router_(router), experts_(experts), shared_(shared) {
  const BoundLayer& layer = *experts.layer.layer_;
  const ExpertLayout& layout = layer.spec().layout;
  const routing::Product product = checked_product(router);
  const Argument weight("weight", router_.weight);
  weight.expect_device(layer.device(), "the layer");
  checked_settings(router, "weight", product.num_experts, layer.device());
  if (is_given(experts.expert_map)) {
    weight.expect_shape(std::array<int64_t, 2>{experts.expert_map.shape[0], layout.hidden},
                        ": a row for each id of the expert_map");
  } else {
    weight.expect_shape(std::array<int64_t, 2>{layout.num_experts, layout.hidden},
                        ": a row for each of the layer's experts");
  }
  if (shared_) check_shared(*shared_, *shared_->layer.layer_, layer);
}

BlockPlan MoeBlock::plan(int64_t num_tokens, bool has_logits) const {
  const BoundLayer& layer = *experts_.layer.layer_;
  check_batch({num_tokens, router_.top_k});
  const BlockParts parts{router_, experts_, shared_, layer, shared_ ? shared_->layer.layer_.get() : nullptr};
  const StridedMatrix x{nullptr, layer.spec().layout.hidden, 1, layer.spec().dtype};
  const routing::Product product = parts.product(x, static_cast<int>(std::max<int64_t>(num_tokens, 1)));
  const BlockLaunches launches = parts.plan(product, has_logits);

  BlockPlan plan{
      .experts = moesaic::plan(launches.spec, launches.batch, layer.device_spec(), layer.options()),
      .num_launches = 1};
  plan.experts.workspace_bytes = num_tokens == 0 ? 0 : with_alignment_slack(launches.workspace.bytes);
  if (!launches.routes_inside()) {
    plan.num_launches += has_logits && !product.has_gate() ? 1 : 2;
    plan.why_apart = message("The router runs apart, because ", launches.why_router_is_apart, ".");
  }
  if (!launches.why_shared_are_apart.empty()) {
    ++plan.num_launches;
    plan.why_apart += message(plan.why_apart.empty() ? "" : " ", "The shared experts run apart, because ",
                              launches.why_shared_are_apart, ".");
  }
  return plan;
}

void MoeBlock::run(const BlockInputs& inputs, const BlockOutputs& outputs, const TensorView& workspace,
                   Stream stream) const {
  const BlockParts parts{router_, experts_, shared_, *experts_.layer.layer_,
                         shared_ ? shared_->layer.layer_.get() : nullptr};
  run_block(parts, inputs, outputs, workspace, stream);
}

}  // namespace moesaic
