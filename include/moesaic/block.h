// A model's whole expert block: its router, its routed experts and its shared ones. Bad arguments throw
// std::invalid_argument, and device failures std::runtime_error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "moesaic/moe.h"
#include "moesaic/plan.h"
#include "moesaic/route.h"
#include "moesaic/tensor.h"

#pragma GCC visibility push(default)
namespace moesaic {

struct RoutedExperts {
  Moe layer;
  TensorView packed{};
  TensorView expert_map{};  // Optional, as MoeInputs'. Without it, the layer has all the router's experts.
};

// Every token takes all of this layer's experts, and their outputs are added. So an MLP that is n times as
// wide as a routed expert is n such experts, and in that shape it can share their launch.
struct SharedExperts {
  Moe layer;
  TensorView packed{};
  TensorView weigher{};  // Optional, FP32, BF16 or FP16 [1, H]. The sigmoid of its product weighs the output.
};

struct BlockInputs {
  TensorView x{};  // [T, H]
  // Optional, FP32, BF16 or FP16 [T, E], in place of the router's own product. cuBLAS is faster for large
  // batches.
  TensorView logits{};
  TensorView is_padding{};  // Optional, contiguous kUint8 [T]. A token with a byte that is not 0 takes no
                            // routed expert.
};

struct BlockOutputs {
  TensorView out{};                       // [T, H]. It may be the very same view as x.
  TensorView topk_ids{}, topk_weights{};  // Each optional, as route() writes them.
};

struct BlockPlan {
  Plan experts{};           // Of the routed experts' launch. Its workspace_bytes are the whole block's.
  int num_launches = 0;     // On a CPU, steps.
  std::string why_apart{};  // A sentence for each part that is not inside that launch.
};

// It holds the views that it is given, and the caller owns their memory. Threads may share one. It is
// batch-invariant if its layers are.
class MoeBlock {
 public:
  MoeBlock(const Router& router, const RoutedExperts& experts,
           const std::optional<SharedExperts>& shared = {});

  // For contiguous tokens.
  [[nodiscard]] BlockPlan plan(int64_t num_tokens, bool has_logits = false) const;

  // `workspace` has at least plan().experts.workspace_bytes bytes, holding anything.
  void run(const BlockInputs& inputs, const BlockOutputs& outputs, const TensorView& workspace,
           Stream stream = nullptr) const;

 private:
  Router router_;
  RoutedExperts experts_;
  std::optional<SharedExperts> shared_;
};

}  // namespace moesaic
#pragma GCC visibility pop
