// Finds the largest keys. Of equal ones, that with the lower index wins.
//
// Taking them one by one would cost a warp two reductions each. But k of its lanes have a key as good as the
// k-th best of the lanes' own best, so nothing below that floor can be among the k. Few keys reach it, and
// each of those finds its rank by counting the better ones.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>

#include "route/lanes.h"

namespace moesaic::routing {

// No two are equal.
constexpr uint64_t standing_of(uint32_t key, uint32_t idx) { return uint64_t{key} << 32 | ~idx; }

// How many lanes have `theirs` above `own`. From `num_lanes` on, none may.
template <class Lanes, class Value>
MOESAIC_ON_LANES int count_above(Value own, Value theirs, int num_lanes) {
  constexpr int kAtOnce = 16;
  int count = 0;
  MOESAIC_ROLLED
  for (int first = 0; first < num_lanes; first += kAtOnce) {
    for (int lane = 0; lane < kAtOnce; ++lane) count += Lanes::from(first + lane, theirs) > own ? 1 : 0;
  }
  return count;
}

template <class Lanes>
MOESAIC_ON_LANES uint64_t floor_of_best(Words keys, int num_quads, int count) {
  uint32_t best = kUnavailable, best_idx = 0;
  MOESAIC_ROLLED
  for (int quad_idx = Lanes::idx(); quad_idx < num_quads; quad_idx += Lanes::kCount) {
    const Quad quad = keys.quads[quad_idx];
    for (int i = 0; i < kQuadWords; ++i) {
      if (quad[i] > best) best = quad[i], best_idx = quad_idx * kQuadWords + i;
    }
  }
  const int num_above = count_above<Lanes>(best, best, Lanes::kCount);
  const uint32_t key = Lanes::min(num_above < count ? best : UINT32_MAX);
  // A batch is often padded with zeros, whose keys all tie. Only as many tied lanes count as are needed.
  const uint32_t earlier_ties = Lanes::ballot(best == key) & ((1U << Lanes::idx()) - 1);
  const uint32_t idx =
      Lanes::max(best == key && num_above + Lanes::count(earlier_ties) < count ? best_idx : 0);
  return std::max(standing_of(key, idx), standing_of(kNanKey, UINT32_MAX));
}

// Lists the indices of the keys that reach `floor`, and returns how many there are.
template <class Lanes>
MOESAIC_ON_LANES int list_candidates(Words keys, int num_quads, uint64_t floor, Words list) {
  static_assert(kMaxExperts <= 32 * Lanes::kCount);
  uint32_t hits = 0;  // A bit for each of the lane's keys.
  MOESAIC_ROLLED
  for (int quad_idx = Lanes::idx(), bit = 0; quad_idx < num_quads;
       quad_idx += Lanes::kCount, bit += kQuadWords) {
    const Quad quad = keys.quads[quad_idx];
    for (int i = 0; i < kQuadWords; ++i)
      hits |= (standing_of(quad[i], quad_idx * kQuadWords + i) >= floor ? 1U : 0U) << (bit + i);
  }
  int length = 0;
  MOESAIC_ROLLED
  for (uint32_t lanes = 0; (lanes = Lanes::ballot(hits != 0)) != 0; hits &= hits - 1) {
    const unsigned bit = Lanes::count(~hits & (hits - 1));
    if (hits != 0) {
      list[length + Lanes::count(lanes & ((1U << Lanes::idx()) - 1))] =
          (bit / kQuadWords * Lanes::kCount + Lanes::idx()) * kQuadWords + bit % kQuadWords;
    }
    length += Lanes::count(lanes);
  }
  Lanes::sync();
  return length;
}

// Writes the indices of the best `count` keys to `best`, in order. That many must be available. Ends with a
// sync().
template <class Lanes>
MOESAIC_ON_LANES void take_best(Words keys, int num_quads, int count, Words spare, Words best) {
  if constexpr (Lanes::kCount == 1) {
    std::array<uint64_t, kMaxExperts> standings;
    const int num_keys = num_quads * kQuadWords;
    for (int idx = 0; idx < num_keys; ++idx) standings[idx] = standing_of(keys[idx], idx);
    std::partial_sort(standings.begin(), standings.begin() + count, standings.begin() + num_keys,
                      std::greater());
    for (int rank = 0; rank < count; ++rank) best[rank] = ~static_cast<uint32_t>(standings[rank]);
  } else {
    const int length =
        list_candidates<Lanes>(keys, num_quads, floor_of_best<Lanes>(keys, num_quads, count), spare);
    const auto candidate = [&](int place) {
      return place < length ? standing_of(keys[spare[place]], spare[place]) : 0;
    };
    MOESAIC_ROLLED
    for (int first = 0; first < length; first += Lanes::kCount) {
      const uint64_t own = candidate(first + Lanes::idx());
      int rank = 0;
      MOESAIC_ROLLED
      for (int other = 0; other < length; other += Lanes::kCount) {
        rank += count_above<Lanes>(own, other == first ? own : candidate(other + Lanes::idx()),
                                   std::min(length - other, int{Lanes::kCount}));
      }
      if (rank < count) best[rank] = ~static_cast<uint32_t>(own);
    }
    Lanes::sync();
  }
}

}  // namespace moesaic::routing
