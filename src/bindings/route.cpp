// Routers and whole blocks, as the Python package calls them.

#include "moesaic/route.h"

#include <tvm/ffi/string.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "bindings/conversions.h"
#include "bindings/layers.h"
#include "common/names.h"
#include "moesaic/block.h"

namespace moesaic {

constexpr auto names_of(Scoring /*type*/) {
  return std::to_array<std::string_view>({"softmax", "sigmoid", "sqrtsoftplus"});
}

namespace bindings {
namespace {

Router to_router(int64_t top_k, bool renormalize, const std::string& scoring, ffi::AnyView selection_bias,
                 int64_t num_groups, int64_t top_groups, double scale) {
  Router router{.top_k = top_k,
                .renormalize = renormalize,
                .scoring = parse<Scoring>("scoring", scoring),
                .num_groups = num_groups,
                .top_groups = top_groups,
                .scale = static_cast<float>(scale)};
  if (selection_bias != nullptr)
    router.selection_bias = to_view("selection_bias", selection_bias.cast<Tensor>());
  return router;
}

void route_tokens(const Tensor& logits, int64_t top_k, bool renormalize, const std::string& scoring,
                  ffi::AnyView selection_bias, int64_t num_groups, int64_t top_groups, double scale,
                  const Tensor& topk_ids, const Tensor& topk_weights) {
  const TensorView view = to_view("logits", logits);
  route(to_router(top_k, renormalize, scoring, selection_bias, num_groups, top_groups, scale), view,
        to_view("topk_ids", topk_ids), to_view("topk_weights", topk_weights), current_stream(view.device));
}

void router_logits(const Tensor& x, const Tensor& weight, ffi::AnyView bias, const Tensor& logits) {
  const Router router{.weight = to_view("weight", weight), .bias = to_optional_view("bias", bias)};
  compute_logits(router, to_view("x", x), to_view("logits", logits), current_stream(router.weight.device));
}

// From moesaic._modules.block_call.BlockCall.fields().
MoeBlock to_block(const Fields& fields) {
  const RoutedExperts experts{moe_at(fields[0].cast<int64_t>()), to_optional_view("packed", fields[1]),
                              to_optional_view("expert_map", fields[2])};
  Router router =
      to_router(fields[6].cast<int64_t>(), fields[7].cast<bool>(), fields[8].cast<std::string>(), fields[9],
                fields[10].cast<int64_t>(), fields[11].cast<int64_t>(), fields[12].cast<double>());
  router.weight = to_optional_view("weight", fields[13]), router.bias = to_optional_view("bias", fields[14]);
  if (fields[3] == nullptr) return {router, experts};
  return {router, experts,
          SharedExperts{moe_at(fields[3].cast<int64_t>()), to_optional_view("shared.packed", fields[4]),
                        to_optional_view("weigher", fields[5])}};
}

Fields block_plan(const Fields& block, int64_t num_tokens, bool has_logits) {
  const BlockPlan plan = to_block(block).plan(num_tokens, has_logits);
  return {to_fields(plan.experts), plan.num_launches, ffi::String(plan.why_apart)};
}

void block_run(const Fields& block, const Tensor& x, ffi::AnyView logits, ffi::AnyView is_padding,
               const Tensor& out, ffi::AnyView topk_ids, ffi::AnyView topk_weights, const Tensor& workspace) {
  const TensorView tokens = to_view("x", x);
  to_block(block).run(
      {tokens, to_optional_view("logits", logits), to_optional_view("is_padding", is_padding)},
      {to_view("out", out), to_optional_view("topk_ids", topk_ids),
       to_optional_view("topk_weights", topk_weights)},
      to_view("workspace", workspace), current_stream(tokens.device));
}

}  // namespace

MOESAIC_EXPORT(route_tokens)
MOESAIC_EXPORT(router_logits)
MOESAIC_EXPORT(block_plan)
MOESAIC_EXPORT(block_run)

}  // namespace bindings
}  // namespace moesaic
