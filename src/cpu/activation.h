// The activations, in FP32. moesaic/formats.h has their formulas.
#pragma once

#include <cmath>
#include <numbers>

#include "moesaic/formats.h"

namespace moesaic::cpu {

// NaN fails the comparison, and so passes through.
inline float at_most(float value, float limit) { return value > limit ? limit : value; }
inline float at_least(float value, float limit) { return value < limit ? limit : value; }

inline float times_sigmoid(float value, float argument) { return value / (1 + std::exp(-argument)); }

inline float activate_gate(const Activation& activation, float gate) {
  const float capped = at_most(gate, activation.limit);
  switch (activation.kind) {
    case ActivationKind::kSwigluStep:
      return at_most(times_sigmoid(gate, activation.alpha * gate), activation.limit);
    // Far below zero, 1 + erf(z) and 1 + tanh(z) lose all their digits. erfc(-z) and 2 sigmoid(2z) do not.
    case ActivationKind::kGeglu: return capped / 2 * std::erfc(-capped / std::numbers::sqrt2_v<float>);
    case ActivationKind::kGegluTanh: {
      constexpr float kTwiceRootOf2OverPi =
          2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
      return times_sigmoid(capped, kTwiceRootOf2OverPi * (capped + 0.044715F * capped * capped * capped));
    }
    default: return times_sigmoid(capped, activation.alpha * capped);
  }
}

inline float activate_gated(const Activation& activation, float gate, float up) {
  const float clamped_up = at_least(at_most(up, activation.limit), -activation.limit);
  return activate_gate(activation, gate) * (clamped_up + activation.beta);
}

// ReLU2.
inline float activate_ungated(const Activation& activation, float up) {
  const float positive = at_least(at_most(up, activation.limit), 0);
  return positive * positive;
}

}  // namespace moesaic::cpu
