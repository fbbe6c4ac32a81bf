// Sorts (token, slot) pairs by expert, and cuts each expert's pairs into tiles.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "common/call.h"

namespace moesaic::cpu {

struct Tile {
  int expert_idx;
  int first_pair;  // Of the sorted pairs.
  int num_pairs;   // From 1 to kMaxTileTokens.
};

// The expert that a slot names, if it names one. A linear layer is one expert, which takes every token.
inline std::optional<int> expert_of(const ExpertLayout& layout, const LayerCall& call, int token, int slot) {
  if (layout.is_linear()) return 0;
  const StridedMatrix& ids = call.topk_ids;
  if (ids.data == nullptr) return slot;
  int64_t id = ids.dtype == DType::kInt64 ? ids.at<int64_t>(token, slot) : ids.at<int32_t>(token, slot);
  if (call.expert_map != nullptr) id = 0 <= id && id < call.num_mapped_ids ? call.expert_map[id] : -1;
  if (id < 0 || id >= layout.num_experts) return std::nullopt;
  return static_cast<int>(id);
}

// Fills `sorted_pairs` and `tiles`, which have room for every pair, and returns the tiles in use.
std::span<const Tile> route(const ExpertLayout& layout, const LayerCall& call, int* sorted_pairs,
                            Tile* tiles);

}  // namespace moesaic::cpu
