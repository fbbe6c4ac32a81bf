// Routes one token: ranks the experts by its logits, drops the worst groups, takes the best that are left,
// and weighs them.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "route/call.h"
#include "route/lanes.h"
#include "route/top_k.h"

namespace moesaic::routing {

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

constexpr float kOpenGate = std::numeric_limits<float>::infinity();

template <class Lanes>
class TokenRouter {
 public:
  MOESAIC_ON_LANES TokenRouter(const Call& call, Scratch scratch)
      : call_(call), scratch_(scratch), num_quads_(num_quads(call.num_experts)) {}

  MOESAIC_ON_LANES void route(int token_idx) const {
    const float gate = call_.gate_logits != nullptr ? call_.gate_logits[token_idx] : kOpenGate;
    const bool is_padding = call_.slots.pads(token_idx);
    load_biases();
    load(call_.logits, call_.logits_offset(token_idx), scratch_.logits);
    choose(token_idx, is_padding, call_.slots.experts);
    weigh(token_idx, gate, call_.slots.weights, /*tells_caller=*/true);
  }

  // The same steps, for a caller that brings the logits.
  MOESAIC_ON_LANES void load_biases() const {
    if (call_.has_bias()) load(call_.bias, 0, scratch_.merits);
  }

  [[nodiscard]] MOESAIC_ON_LANES Words logits() const { return scratch_.logits; }

  MOESAIC_ON_LANES void choose(int token_idx, bool is_padding, int32_t* slot_experts) const {
    // Where only the scores' order matters, the logits give that without the ties of rounding.
    const bool needs_merits = call_.has_bias() || call_.drops_groups();
    if (needs_merits) add_scores_to_biases();
    if (call_.drops_groups()) drop_groups();
    take_best<Lanes>(needs_merits ? scratch_.merits : scratch_.logits, num_quads_, call_.top_k,
                     scratch_.spare, scratch_.ids);
    const Slots& slots = call_.slots;
    for_each_slot(slots.width, [&](int slot) {
      const int expert_idx =
          slot < call_.top_k ? slots.expert_of(static_cast<int>(scratch_.ids[slot])) : slot - call_.top_k;
      slot_experts[int64_t{token_idx} * slots.width + slot] = is_padding ? -1 : expert_idx;
    });
  }

  MOESAIC_ON_LANES void weigh(int token_idx, float gate_logit, float* slot_weights, bool tells_caller) const {
    const Scorer scorer = make_scorer();
    std::array<float, kMaxTopK / Lanes::kCount> scores{};
    const auto score_of = [&](int slot) -> float& { return scores[scores.size() > 1 ? slot : 0]; };
    float total = 0;
    for_each_slot(call_.top_k, [&](int slot) {
      total += score_of(slot) = scorer(value_of(scratch_.logits[scratch_.ids[slot]]));
    });
    const float divisor = call_.renormalize ? Lanes::sum(total) + kDivisorGuard : 1;
    const int width = call_.slots.width;
    for_each_slot(std::max(call_.top_k, width), [&](int slot) {
      const bool is_routed = slot < call_.top_k;
      const float weight =
          is_routed ? score_of(slot) / divisor * call_.scale : Scorer{Scoring::kSigmoid}(gate_logit);
      if (slot < width) slot_weights[int64_t{token_idx} * width + slot] = weight;
      if (!is_routed || !tells_caller) return;
      const int64_t pair_idx = int64_t{token_idx} * call_.top_k + slot;
      if (call_.topk_ids != nullptr) call_.topk_ids[pair_idx] = static_cast<int32_t>(scratch_.ids[slot]);
      if (call_.topk_weights != nullptr) call_.topk_weights[pair_idx] = weight;
    });
  }

 private:
  template <class Visitor>
  MOESAIC_ON_LANES static void for_each_slot(int num_slots, Visitor visit) {
    MOESAIC_ROLLED
    for (int slot = Lanes::idx(); slot < num_slots; slot += Lanes::kCount) visit(slot);
  }

  template <class Visitor>
  MOESAIC_ON_LANES void for_each_quad(Visitor visit) const {
    MOESAIC_ROLLED
    for (int quad_idx = Lanes::idx(); quad_idx < num_quads_; quad_idx += Lanes::kCount) visit(quad_idx);
  }

  // As keys. A lane asks for a batch before it uses any, and so seldom waits for memory twice.
  MOESAIC_ON_LANES void load(const ExpertValues& values, int64_t offset, Words to) const {
    constexpr int kBatchQuads = 2;
    MOESAIC_ROLLED
    for (int first = Lanes::idx(); first < num_quads_; first += kBatchQuads * Lanes::kCount) {
      std::array<Quad, kBatchQuads> batch;
      const auto expert_at = [&](int step, int i) { return (first + step * Lanes::kCount) * kQuadWords + i; };
      for (int step = 0; step < kBatchQuads; ++step) {
        for (int i = 0; i < kQuadWords; ++i)
          batch[step][i] =
              values.bits_at(offset + std::min(expert_at(step, i), call_.num_experts - 1) * values.stride);
      }
      for (int step = 0; step < kBatchQuads && first + step * Lanes::kCount < num_quads_; ++step) {
        for (int i = 0; i < kQuadWords; ++i)
          batch[step][i] = expert_at(step, i) < call_.num_experts
                               ? key_of(widen(batch[step][i], values.dtype))
                               : kUnavailable;
        to.quads[first + step * Lanes::kCount] = batch[step];
      }
    }
  }

  MOESAIC_ON_LANES static float widen(uint32_t bits, DType dtype) {
    return dtype == DType::kFp16 ? Lanes::widen_fp16(bits)
                                 : std::bit_cast<float>(dtype == DType::kBf16 ? bits << 16 : bits);
  }

  [[nodiscard]] MOESAIC_ON_LANES Scorer make_scorer() const {
    Scorer scorer{call_.scoring};
    if (call_.scoring != Scoring::kSoftmax) return scorer;
    uint32_t peak =
        key_of(std::numeric_limits<float>::lowest());  // Finite, so that -infinity always scores zero.
    for_each_quad([&](int quad_idx) {
      for (const uint32_t key : Quad(scratch_.logits.quads[quad_idx])) peak = std::max(peak, key);
    });
    scorer.peak = value_of(Lanes::max(peak));

    float total = 0;
    for_each_quad([&](int quad_idx) {
      for (const uint32_t key : Quad(scratch_.logits.quads[quad_idx]))
        total += key == kUnavailable ? 0 : scorer(value_of(key));
    });
    scorer.normalizer = 1 / (Lanes::sum(total) + kDivisorGuard);
    return scorer;
  }

  MOESAIC_ON_LANES void add_scores_to_biases() const {
    const Scorer scorer = make_scorer();
    const auto merit = [&](const Scorer& score, uint32_t logit, uint32_t bias) {
      const uint32_t sum = key_of(score(value_of(logit)) + (call_.has_bias() ? value_of(bias) : 0));
      return logit == kUnavailable ? kUnavailable : sum;
    };
    for_each_quad([&](int quad_idx) {
      const Quad& logits = scratch_.logits.quads[quad_idx];
      Quad& merits = scratch_.merits.quads[quad_idx];
      // The usual one. With no branch between them, the four overlap.
      if (call_.scoring == Scoring::kSigmoid) {
        Quad four = merits;
        for (int i = 0; i < kQuadWords; ++i) four[i] = merit({Scoring::kSigmoid}, logits[i], four[i]);
        merits = four;
        return;
      }
      MOESAIC_ROLLED
      for (int i = 0; i < kQuadWords; ++i) merits[i] = merit(scorer, logits[i], merits[i]);
    });
  }

  MOESAIC_ON_LANES void drop_groups() const {
    const int group_size = quotient(call_.num_experts, call_.num_groups);
    const Words merits = scratch_.merits, group_keys = scratch_.spare;
    Lanes::sync();
    MOESAIC_ROLLED
    for (int group_idx = Lanes::idx(); group_idx < call_.num_groups; group_idx += Lanes::kCount) {
      uint32_t best = kNanKey, second = kNanKey;
      for (int idx = group_idx * group_size; idx < (group_idx + 1) * group_size; ++idx) {
        second = std::max(second, std::min(best, merits[idx]));
        best = std::max(best, merits[idx]);
      }
      group_keys[group_idx] = key_of(value_of(best) + value_of(second));
    }
    Lanes::sync();
    MOESAIC_ROLLED
    for (int group_idx = Lanes::idx(); group_idx < call_.num_groups; group_idx += Lanes::kCount) {
      int rank = 0;
      MOESAIC_ROLLED
      for (int other = 0; other < call_.num_groups; ++other)
        rank += standing_of(group_keys[other], other) > standing_of(group_keys[group_idx], group_idx) ? 1 : 0;
      MOESAIC_ROLLED
      for (int idx = 0; rank >= call_.top_groups && idx < group_size; ++idx)
        merits[group_idx * group_size + idx] = kUnavailable;
    }
    Lanes::sync();
  }

  const Call& call_;
  const Scratch scratch_;
  const int num_quads_;
};

}  // namespace moesaic::routing
