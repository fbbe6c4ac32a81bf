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

// A block's routing as its layer takes it. A token has a slot for each chosen expert, and then one for each
// of the shared experts. Those come first among the layer's experts, so that their long tiles start first.
struct Slots {
  int32_t* experts =
      nullptr;  // [tokens, width], or null if there is no block. -1 is an expert held elsewhere.
  float* weights = nullptr;
  int width = 0;
  int num_shared = 0, num_routed = 0;   // Of the layer's experts.
  const int32_t* expert_map = nullptr;  // As LayerCall's.
  int num_mapped_ids = 0;
  const uint8_t* is_padding = nullptr;  // [tokens], if some may be. Those take no expert.

  [[nodiscard]] constexpr bool pads(int token_idx) const {
    return is_padding != nullptr && is_padding[token_idx] != 0;
  }
  [[nodiscard]] constexpr int expert_of(int id) const {
    if (expert_map != nullptr) id = id < num_mapped_ids ? expert_map[id] : -1;
    return 0 <= id && id < num_routed ? num_shared + id : -1;
  }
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
  int32_t* topk_ids = nullptr;  // [tokens, top_k]. A block may go without them.
  float* topk_weights = nullptr;
  Slots slots{};
  const float* gate_logits = nullptr;  // [tokens], if a sigmoid weighs the shared experts.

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
