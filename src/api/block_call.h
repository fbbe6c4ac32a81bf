// One call of a whole block: its arguments are checked, and its launches made.
#pragma once

#include <optional>

#include "api/bound_layer.h"
#include "moesaic/block.h"
#include "plan/block_plan.h"
#include "route/product.h"

namespace moesaic {

// They have been checked against each other.
struct BlockParts {
  const Router& router;
  const RoutedExperts& experts;
  const std::optional<SharedExperts>& shared;
  const BoundLayer& layer;
  const BoundLayer* shared_layer;

  [[nodiscard]] routing::Product product(const StridedMatrix& x, int num_tokens) const;
  [[nodiscard]] BlockLaunches plan(const routing::Product& product, bool has_logits) const;
};

void run_block(const BlockParts& parts, const BlockInputs& inputs, const BlockOutputs& outputs,
               const TensorView& workspace, Stream stream);

}  // namespace moesaic
