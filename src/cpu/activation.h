// The activations, in vectors of FP32. moesaic/formats.h has their formulas.
#pragma once

#include <cmath>
#include <numbers>

#include "cpu/vectors.h"
#include "moesaic/formats.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

// NaN fails the comparison, and so passes through.
inline Floats at_most(Floats values, float limit) { return values > limit ? Floats{} + limit : values; }
inline Floats at_least(Floats values, float limit) { return values < limit ? Floats{} + limit : values; }

// e^x = 2^n e^r for the nearest whole n, which leaves |r| under 0.35, and its series good to 2^-22. It is
// infinite from about 88.4, and never under e^-87.
inline Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23F;   // Adding it leaves a whole number in the low bits.
  constexpr float kLn2High = 0x1.62p-1F;  // Its product with n is exact.
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  x = at_least(at_most(x, 89), -87);
  const Floats rounded = x * std::numbers::log2e_v<float> + kRounder, n = rounded - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  const Floats series =
      1 + r * (1 + r * (1 / 2.F + r * (1 / 6.F + r * (1 / 24.F + r * (1 / 120.F + r * (1 / 720.F))))));
  return series * bits_as<Floats>((bits_as<Words>(rounded) + 127) << 23);
}

inline Floats times_sigmoid(Floats values, Floats arguments) {
  return values / (1 + exponential(-arguments));
}

inline Floats activate_gate(const Activation& activation, Floats gate) {
  const Floats capped = at_most(gate, activation.limit);
  switch (activation.kind) {
    case ActivationKind::kSwigluStep:
      return at_most(times_sigmoid(gate, activation.alpha * gate), activation.limit);
    // Far below zero, 1 + erf(z) and 1 + tanh(z) lose all their digits. erfc(-z) and 2 sigmoid(2z) do not.
    case ActivationKind::kGeglu: {
      Floats factors = -capped / std::numbers::sqrt2_v<float>;
      for (int lane = 0; lane < kLanes; ++lane) factors[lane] = erfcf(factors[lane]);
      return capped / 2 * factors;
    }
    case ActivationKind::kGegluTanh: {
      constexpr float kTwiceRootOf2OverPi =
          2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
      return times_sigmoid(capped, kTwiceRootOf2OverPi * (capped + 0.044715F * capped * capped * capped));
    }
    default: return times_sigmoid(capped, activation.alpha * capped);
  }
}

inline Floats activate_gated(const Activation& activation, Floats gate, Floats up) {
  const Floats clamped_up = at_least(at_most(up, activation.limit), -activation.limit);
  return activate_gate(activation, gate) * (clamped_up + activation.beta);
}

// ReLU2.
inline Floats activate_ungated(const Activation& activation, Floats up) {
  const Floats positive = at_least(at_most(up, activation.limit), 0);
  return positive * positive;
}

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
