// Routes one token: loads its logits, ranks the experts, drops the worst groups, takes the best that are
// left, and weighs them.
//
// The same code runs on a warp and on one CPU thread. A `Lanes` policy says which: kCount lanes, of which
// this is idx(), with max(), min() and sum() over all of them, and sync(). Lane l owns elements l, l + kCount
// and so on of every array, and reads another's only after a sync().
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "common/integers.h"
#include "format/scalars.h"
#include "route/call.h"

// Unlike other shared code this cannot be constexpr, since it calls exp() and a warp's intrinsics.
#ifdef __CUDACC__
#define MOESAIC_ON_LANES __device__
#else
#define MOESAIC_ON_LANES
#endif

namespace moesaic::routing {

// Keys are ordered as their floats are, with NaN below -infinity. Below even NaN is what cannot be chosen.
constexpr uint32_t kUnavailable = 0, kNanKey = 1, kZeroKey = 0x80000000;

constexpr uint32_t key_of(float value) {
  if (is_nan(value)) return kNanKey;
  return sign_bit(value) == 0 ? kZeroKey + magnitude_bits(value) : kZeroKey - magnitude_bits(value);
}

constexpr float value_of(uint32_t key) {
  return key >= kZeroKey ? std::bit_cast<float>(key - kZeroKey) : -std::bit_cast<float>(kZeroKey - key);
}

// As in the models' own code. It makes the weights zero, and not NaN, where every score is zero.
constexpr float kDivisorGuard = 1e-20F;

struct Scorer {
  Scoring scoring;
  float peak = 0, normalizer = 1;  // Of a softmax.

  MOESAIC_ON_LANES float operator()(float logit) const {
    if (scoring == Scoring::kSoftmax) return std::exp(logit - peak) * normalizer;
    if (scoring == Scoring::kSigmoid) return 1 / (1 + std::exp(-logit));
    // Beyond 20, softplus is its argument to FP32's precision, and exp() would go on to overflow.
    return std::sqrt(logit > 20 ? logit : std::log1p(std::exp(logit)));
  }
};

// One token's working memory. It needs no initial values.
struct Scratch {
  std::array<float, kMaxExperts> logits, biases;
  std::array<uint32_t, kMaxExperts> keys;
  std::array<uint32_t, kMaxExperts / 2> group_keys;
  std::array<int, kMaxTopK> ids;
  std::array<float, kMaxTopK> scores;
};

template <class Lanes>
class TokenRouter {
 public:
  MOESAIC_ON_LANES TokenRouter(const Call& call, Scratch& scratch) : call_(call), scratch_(scratch) {}

  MOESAIC_ON_LANES void route(int token_idx) const {
    load(call_.logits_offset(token_idx));
    const Scorer scorer = make_scorer();
    rank_experts(scorer);
    if (call_.drops_groups()) drop_groups();
    take_best(scratch_.keys.data(), call_.num_experts, call_.top_k, scratch_.ids.data());
    weigh(scorer, int64_t{token_idx} * call_.top_k);
  }

 private:
  static constexpr int kNobody = std::numeric_limits<int>::max();
  static constexpr int kLoadsInFlight = 8;

  struct Candidate {
    uint32_t key = kUnavailable;
    int idx = kNobody;
  };

  // A lane asks for a batch of logits and biases before it uses any, and so waits for memory only once.
  using Bits = std::array<uint32_t, kLoadsInFlight>;
  static_assert(kMaxExperts % (kLoadsInFlight * Lanes::kCount) == 0, "The last batch is stored whole.");

  MOESAIC_ON_LANES void load(int64_t offset) const {
    for (int first = Lanes::idx(); first < call_.num_experts; first += kLoadsInFlight * Lanes::kCount) {
      const Bits logits = fetch(call_.logits, offset, first);
      const Bits biases = call_.has_bias() ? fetch(call_.bias, 0, first) : Bits{};
      store(logits, call_.logits.dtype, &scratch_.logits[first]);
      store(biases, call_.bias.dtype, &scratch_.biases[first]);
    }
  }

  [[nodiscard]] MOESAIC_ON_LANES Bits fetch(const ExpertValues& values, int64_t offset, int first) const {
    Bits bits{};
    for (int step = 0; step < kLoadsInFlight; ++step) {
      const int expert_idx = std::min(first + step * Lanes::kCount, call_.num_experts - 1);
      bits[step] = values.bits_at(offset + expert_idx * values.stride);
    }
    return bits;
  }

  MOESAIC_ON_LANES static void store(Bits bits, DType dtype, float* first) {
    if (dtype == DType::kFp16) {
      for (uint32_t& word : bits) word = std::bit_cast<uint32_t>(fp16_value(word));
    }
    const int shift = dtype == DType::kBf16 ? 16 : 0;
    for (int step = 0, idx = 0; step < kLoadsInFlight; ++step, idx += Lanes::kCount)
      first[idx] = std::bit_cast<float>(bits[step] << shift);
  }

  [[nodiscard]] MOESAIC_ON_LANES Scorer make_scorer() const {
    Scorer scorer{call_.scoring};
    if (call_.scoring != Scoring::kSoftmax) return scorer;
    float peak = std::numeric_limits<float>::lowest();  // Finite, so that -infinity always scores zero.
    for (int idx = Lanes::idx(); idx < call_.num_experts; idx += Lanes::kCount)
      peak = std::max(peak, scratch_.logits[idx]);
    scorer.peak = value_of(Lanes::max(key_of(peak)));

    float total = 0;
    for (int idx = Lanes::idx(); idx < call_.num_experts; idx += Lanes::kCount)
      total += scorer(scratch_.logits[idx]);
    scorer.normalizer = 1 / (Lanes::sum(total) + kDivisorGuard);
    return scorer;
  }

  MOESAIC_ON_LANES void rank_experts(const Scorer& scorer) const {
    if (call_.has_bias() || call_.drops_groups()) {
      for (int idx = Lanes::idx(); idx < call_.num_experts; idx += Lanes::kCount)
        scratch_.keys[idx] = key_of(scorer(scratch_.logits[idx]) + scratch_.biases[idx]);
    } else {  // Only the scores' order matters, and the logits give that without the ties of rounding.
      for (int idx = Lanes::idx(); idx < call_.num_experts; idx += Lanes::kCount)
        scratch_.keys[idx] = key_of(scratch_.logits[idx]);
    }
  }

  MOESAIC_ON_LANES void drop_groups() const {
    const int group_size = quotient(call_.num_experts, call_.num_groups);
    Lanes::sync();
    for (int group_idx = Lanes::idx(); group_idx < call_.num_groups; group_idx += Lanes::kCount) {
      uint32_t best = kNanKey, second = kNanKey;
      for (int idx = group_idx * group_size; idx < (group_idx + 1) * group_size; ++idx) {
        second = std::max(second, std::min(best, scratch_.keys[idx]));
        best = std::max(best, scratch_.keys[idx]);
      }
      scratch_.group_keys[group_idx] = key_of(value_of(best) + value_of(second));
    }
    take_best(scratch_.group_keys.data(), call_.num_groups, call_.top_groups, nullptr);
    for (int idx = Lanes::idx(); idx < call_.num_experts; idx += Lanes::kCount) {
      const bool was_taken = scratch_.group_keys[quotient(idx, group_size)] == kUnavailable;
      if (!was_taken) scratch_.keys[idx] = kUnavailable;
    }
  }

  // Makes the best `num_wanted` keys unavailable, and lists them in `taken` if there is one. That many must
  // be available. Ends with a sync().
  MOESAIC_ON_LANES static void take_best(uint32_t* keys, int num_keys, int num_wanted, int* taken) {
    for (int rank = 0; rank < num_wanted; ++rank) {
      Candidate own;
      for (int idx = Lanes::idx(); idx < num_keys; idx += Lanes::kCount) {
        if (keys[idx] > own.key) own = {keys[idx], idx};
      }
      const int winner = Lanes::min(own.key == Lanes::max(own.key) ? own.idx : kNobody);
      if (winner != own.idx) continue;
      keys[winner] = kUnavailable;
      if (taken != nullptr) taken[rank] = winner;
    }
    Lanes::sync();
  }

  MOESAIC_ON_LANES void weigh(const Scorer& scorer, int64_t first_pair) const {
    float total = 0;
    for (int slot = Lanes::idx(); slot < call_.top_k; slot += Lanes::kCount) {
      scratch_.scores[slot] = scorer(scratch_.logits[scratch_.ids[slot]]);
      total += scratch_.scores[slot];
    }
    const float divisor = call_.renormalize ? Lanes::sum(total) + kDivisorGuard : 1;
    for (int slot = Lanes::idx(); slot < call_.top_k; slot += Lanes::kCount) {
      call_.topk_ids[first_pair + slot] = scratch_.ids[slot];
      call_.topk_weights[first_pair + slot] = scratch_.scores[slot] / divisor * call_.scale;
    }
  }

  const Call& call_;
  Scratch& scratch_;
};

}  // namespace moesaic::routing
