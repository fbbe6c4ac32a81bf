// From a router's logits to each token's experts and their weights. docs/routers.md has the formulas.
#pragma once

#include <cstdint>
#include <optional>

#include "moesaic/tensor.h"

#pragma GCC visibility push(default)
namespace moesaic {

// How logits z become scores: softmax(z) over all experts, sigmoid(z), or sqrt(ln(1 + exp(z))).
enum class Scoring : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

struct Router {
  int64_t top_k = 0;
  bool renormalize = false;  // Divides the chosen scores by their sum.
  Scoring scoring = Scoring::kSoftmax;
  // [E], added to the scores for choosing. It never enters the weights.
  std::optional<TensorView> selection_bias{};
  // Experts are chosen from the best `top_groups` of `num_groups` consecutive runs. A run counts as the sum
  // of its two best.
  int64_t num_groups = 1, top_groups = 1;
  float scale = 1;  // Multiplies the weights last.

  // logits = x weight^T + bias, for compute_logits() and MoeBlock. route() reads neither. Each is FP32, BF16
  // or FP16.
  TensorView weight{};  // [E, H]
  TensorView bias{};    // Optional, [E].
};

// From `x`, BF16 or FP16 [T, H], to `logits`, which are FP32 [T, E] and contiguous. A token's bits depend on
// nothing else in its batch. On a GPU this is one launch.
void compute_logits(const Router& router, const TensorView& x, const TensorView& logits,
                    Stream stream = nullptr);

// `logits` is [..., E] with any strides. It and the bias are FP32, BF16 or FP16. `topk_ids` (int32) and
// `topk_weights` (FP32) are [..., top_k] and contiguous. Whatever the logits, a token's ids are distinct and
// in range, with the best first and ties to the lower id.
//
// On a GPU this is one launch on `stream`, and neither allocates nor synchronises.
void route(const Router& router, const TensorView& logits, const TensorView& topk_ids,
           const TensorView& topk_weights, Stream stream = nullptr);

}  // namespace moesaic
#pragma GCC visibility pop
