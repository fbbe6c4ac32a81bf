// The expert layer in FP64, from the checkpoint's tensors. It shares nothing with packing or the back ends.
#pragma once

#include "format/stack.h"
#include "moesaic/plan.h"

namespace moesaic::reference {

// Each stack is one matrix, with a row for each token.
struct Inputs {
  Batch batch;
  StridedStack x, topk_ids, topk_weights;
};

void moe(const ExpertStacks& weights, const Inputs& inputs, const StridedStack& out);

}  // namespace moesaic::reference
