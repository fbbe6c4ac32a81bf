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

// The expert that a slot names, if it names one.
inline std::optional<int> expert_of(const StridedMatrix& ids, int token, int slot, int num_experts) {
  const int64_t id = ids.dtype == DType::kInt64 ? ids.at<int64_t>(token, slot) : ids.at<int32_t>(token, slot);
  if (id < 0 || id >= num_experts) return std::nullopt;
  return static_cast<int>(id);
}

// Fills `sorted_pairs` and `tiles`, which have room for every pair, and returns the tiles in use.
std::span<const Tile> route(const MoeCall& call, int num_experts, int* sorted_pairs, Tile* tiles);

}  // namespace moesaic::cpu
