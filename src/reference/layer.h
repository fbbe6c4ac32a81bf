// Expert and linear layers in FP64, from the checkpoint's tensors. Of the back ends' code it shares only
// block_scale() and the scalar types.
#pragma once

#include <cstdint>
#include <optional>

#include "format/layer_weights.h"
#include "format/stack.h"
#include "moesaic/formats.h"

namespace moesaic::reference {

// Each stack is one matrix on the CPU, with a row for each token.
struct Inputs {
  int64_t num_tokens = 0, top_k = 1;
  StridedStack x{};                          // Of any floating-point type.
  std::optional<MatrixStack> quantized_x{};  // In place of x. It is not rounded again.
  StridedStack topk_ids{}, topk_weights{};   // A linear layer has none.
  const int32_t* expert_map = nullptr;       // As in LayerCall.
  int64_t num_mapped_ids = 0;
};

// Writes `out`, which is kFp64. Each GEMM's input is rounded from FP32 to `input_format`. Without one, FP16
// tokens are rounded to BF16 if the weights are quantised. Nothing else is rounded.
void run_layer(const LayerWeights& weights, InputFormat input_format, const Activation& activation,
               const Inputs& inputs, const StridedStack& out);

}  // namespace moesaic::reference
