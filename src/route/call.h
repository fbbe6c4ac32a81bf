// A call of route(), once it has been checked: what a back end is given.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "common/limits.h"
#include "moesaic/route.h"

namespace moesaic::routing {

// A number for each expert, in FP32, BF16 or FP16.
struct ExpertValues {
  const void* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::kFp32;

  [[nodiscard]] constexpr uint32_t bits_at(int64_t idx) const {
    return dtype == DType::kFp32 ? std::bit_cast<uint32_t>(static_cast<const float*>(data)[idx])
                                 : static_cast<const uint16_t*>(data)[idx];
  }
};

struct TokenAxis {
  int size = 1;
  int64_t stride = 0;
};

struct Call {
  ExpertValues logits{};
  std::array<TokenAxis, TensorView::kMaxDims - 1> token_axes{};  // Of the logits, the innermost first.
  ExpertValues bias{};                                           // Its data is null if there is none.
  int num_tokens = 0, num_experts = 0, top_k = 0;
  int num_groups = 1, top_groups = 1;
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = false;
  float scale = 1;
  int32_t* topk_ids = nullptr;  // [tokens, top_k]
  float* topk_weights = nullptr;

  [[nodiscard]] constexpr bool has_bias() const { return bias.data != nullptr; }
  [[nodiscard]] constexpr bool drops_groups() const { return top_groups < num_groups; }

  [[nodiscard]] constexpr int64_t logits_offset(int token_idx) const {
    int64_t offset = 0;
    for (const TokenAxis& axis : token_axes) {
      if (token_idx < axis.size) return offset + token_idx * axis.stride;
      offset += token_idx % axis.size * axis.stride;
      token_idx /= axis.size;
    }
    return offset;
  }
};

}  // namespace moesaic::routing
