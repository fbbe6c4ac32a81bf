// A router's product, once it has been checked: what a back end is given.
#pragma once

#include <cstdint>

#include "common/call.h"
#include "route/call.h"

namespace moesaic::routing {

// logits = x weight^T + bias, in FP32. The shared experts' gate is one more row, in a matrix of its own.
struct Product {
  StridedMatrix x{};
  StridedMatrix weight{}, gate{};  // The data of either may be null.
  ExpertValues bias{};             // Its data is null if there is none.
  int num_tokens = 0, num_experts = 0, hidden = 0;
  bool is_in_vectors = false;    // All three matrices.
  float* logits = nullptr;       // [tokens, experts]
  float* gate_logits = nullptr;  // [tokens]

  [[nodiscard]] constexpr bool has_gate() const { return gate.data != nullptr; }
  [[nodiscard]] constexpr int num_rows() const { return num_experts + (has_gate() ? 1 : 0); }
};

}  // namespace moesaic::routing
