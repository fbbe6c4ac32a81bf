#include "cpu/routing.h"

#include <array>

#include "cpu/strip.h"
#include "plan/launch_plan.h"

namespace moesaic::cpu {

std::span<const Tile> route(const ExpertLayout& layout, const LayerCall& call, int* sorted_pairs,
                            Tile* tiles) {
  const auto for_each_live_pair = [&](const auto& visit) {
    for (int token = 0; token < call.num_tokens; ++token) {
      for (int slot = 0; slot < call.top_k; ++slot) {
        const std::optional<int> expert = expert_of(layout, call, token, slot);
        if (expert) visit(token * call.top_k + slot, *expert);
      }
    }
  };

  std::array<int, kMaxExperts> counts{}, next_place{};
  for_each_live_pair([&](int /*pair*/, int expert_idx) { ++counts[expert_idx]; });

  Tile* next_tile = tiles;
  for (int expert_idx = 0, first_pair = 0; expert_idx < layout.num_experts; ++expert_idx) {
    next_place[expert_idx] = first_pair;
    for (int pairs_left = counts[expert_idx]; pairs_left > 0;) {
      const int num_pairs = pairs_left / ceil_div(pairs_left, kMaxTileTokens);  // Tiles of equal size.
      *next_tile++ = {expert_idx, first_pair, num_pairs};
      first_pair += num_pairs;
      pairs_left -= num_pairs;
    }
  }

  for_each_live_pair([&](int pair, int expert_idx) { sorted_pairs[next_place[expert_idx]++] = pair; });
  return {tiles, next_tile};
}

}  // namespace moesaic::cpu
