// The activations of moesaic/formats.h, on a lane's results.
#pragma once

#include <array>
#include <cmath>
#include <numbers>

#include "cuda/ptx/math.cuh"
#include "moesaic/formats.h"

namespace moesaic::gpu {

// A lane's results for one octet of tokens. In lane 4g + t:
//                        token 2t   token 2t + 1
//   row 2g      (gate)       x           y
//   row 2g + 1  (up)         z           w
// A gated activation leaves its results in x and y.
template <size_t kOctets>
using LaneResults = std::array<float4, kOctets>;

__device__ inline float sigmoid(float value) {
  return ptx::reciprocal(1 + ptx::exp2(value * -std::numbers::log2e_v<float>));
}

// The choice is made once for all the results, so that their instructions interleave.
template <size_t kOctets>
__device__ void activate(const Activation& activation, LaneResults<kOctets>& results) {
  const auto [kind, limit, alpha, beta] = activation;
  const auto clamp = [limit = limit](float up) {
    return ptx::max_or_nan(ptx::min_or_nan(up, limit), -limit);
  };
  const auto gate_with = [&](auto gate) {
#pragma unroll
    for (float4& result : results) result.x = gate(result.x), result.y = gate(result.y);
  };

  if (kind == ActivationKind::kSwiglu && limit == INFINITY && alpha == 1 &&
      beta == 0) {  // Half the instructions.
#pragma unroll
    for (float4& result : results) {
      result.x = result.x * sigmoid(result.x) * result.z, result.y = result.y * sigmoid(result.y) * result.w;
    }
    return;
  }
  if (kind == ActivationKind::kRelu2) {
    const auto relu2 = [&](float up) {
      return ptx::max_or_nan(clamp(up), 0) * ptx::max_or_nan(clamp(up), 0);
    };
#pragma unroll
    for (float4& result : results)
      result = {relu2(result.x), relu2(result.y), relu2(result.z), relu2(result.w)};
    return;
  }
  if (kind == ActivationKind::kGeglu) {
    gate_with([limit = limit](float gate) {
      const float clamped = ptx::min_or_nan(gate, limit);
      return 0.5F * clamped * (1 + erff(clamped * (std::numbers::sqrt2_v<float> / 2)));
    });
  } else {
    // The others are all g x sigmoid(an odd cubic in g), since 1 + tanh(z) = 2 sigmoid(2z).
    constexpr float kTanhLinear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    const bool is_tanh = kind == ActivationKind::kGegluTanh, is_step = kind == ActivationKind::kSwigluStep;
    const float linear = is_tanh ? kTanhLinear : alpha, cubic = is_tanh ? kTanhLinear * 0.044715F : 0;
    const float limit_before = is_step ? INFINITY : limit, limit_after = is_step ? limit : INFINITY;
    gate_with([&](float gate) {
      const float clamped = ptx::min_or_nan(gate, limit_before);
      return ptx::min_or_nan(clamped * sigmoid(clamped * fmaf(cubic * clamped, clamped, linear)),
                             limit_after);
    });
  }
#pragma unroll
  for (float4& result : results) result.x *= clamp(result.z) + beta, result.y *= clamp(result.w) + beta;
}

}  // namespace moesaic::gpu
