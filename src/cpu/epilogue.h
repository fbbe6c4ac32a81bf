// From a strip's sums to its results: one source for every instruction set.
#pragma once

#include <cstring>

#include "cpu/activation.h"
#include "cpu/strip.h"
#include "cpu/vectors.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

[[gnu::flatten]] inline void scale_sums(const StripFactors& strip, StripSums* sums, int num_tokens) {
  using Doubles [[gnu::vector_size(kLanes * 4)]] = double;
  using Narrowed [[gnu::vector_size(kLanes * 2)]] = float;
  for (int row = 0; row < kStripRows; row += kLanes / 2) {
    const auto factors = load<Doubles>(&strip.factors[row]), biases = load<Doubles>(&strip.biases[row]);
    for (int token = 0; token < num_tokens; ++token) {
      const Doubles wide = __builtin_convertvector(load<Narrowed>(&sums[token][row]), Doubles);
      const Narrowed results = __builtin_convertvector(wide * factors + biases, Narrowed);
      std::memcpy(&sums[token][row], &results, sizeof results);
    }
  }
}

[[gnu::flatten]] inline void activate_sums(const Activation& activation, StripSums* sums, int num_tokens) {
  for (int token = 0; token < num_tokens; ++token) {
    float* const values = sums[token].data();
    if (activation.kind == ActivationKind::kRelu2) {
      for (int row = 0; row < kStripRows; row += kLanes) {
        const Floats results = activate_ungated(activation, load<Floats>(values + row));
        std::memcpy(values + row, &results, sizeof results);
      }
      continue;
    }
    // Gate and up alternate. Where one vector holds the whole strip, it is taken twice.
    for (int row = 0; row < kStripRows; row += 2 * kLanes) {
      const auto first = load<Floats>(values + row),
                 second = load<Floats>(values + (row + kLanes) % kStripRows);
      const Floats results = activate_gated(activation, shuffle<alternate_lanes<0>>(first, second),
                                            shuffle<alternate_lanes<1>>(first, second));
      std::memcpy(values + row / 2, &results, sizeof results);
    }
  }
}

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
