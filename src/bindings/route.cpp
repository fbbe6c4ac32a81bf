// route(), as the Python package calls it.

#include "moesaic/route.h"

#include <tvm/ffi/string.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "bindings/conversions.h"
#include "common/names.h"

namespace moesaic {

constexpr auto names_of(Scoring /*type*/) {
  return std::to_array<std::string_view>({"softmax", "sigmoid", "sqrtsoftplus"});
}

namespace bindings {
namespace {

void route_tokens(const ffi::TensorView& logits, int64_t top_k, bool renormalize, const std::string& scoring,
                  ffi::AnyView selection_bias, int64_t num_groups, int64_t top_groups, double scale,
                  const ffi::TensorView& topk_ids, const ffi::TensorView& topk_weights) {
  Router router{.top_k = top_k,
                .renormalize = renormalize,
                .scoring = parse<Scoring>("scoring", scoring),
                .num_groups = num_groups,
                .top_groups = top_groups,
                .scale = static_cast<float>(scale)};
  if (selection_bias != nullptr)
    router.selection_bias = to_view("selection_bias", selection_bias.cast<ffi::TensorView>());
  const TensorView view = to_view("logits", logits);
  route(router, view, to_view("topk_ids", topk_ids), to_view("topk_weights", topk_weights),
        current_stream(view.device));
}

}  // namespace

MOESAIC_EXPORT(route_tokens)

}  // namespace bindings
}  // namespace moesaic
