// When the FP8 tensor cores may sum all of K themselves. They keep about 14 bits, and cut each product short
// beside the sum so far. With random signs that error grows with the root of K, and with one sign it grows
// with K.
#pragma once

#include <algorithm>

namespace moesaic {

// Here the error with random signs equals that of rounding the result to BF16.
constexpr int kMaxSummedK = 8192;

// Of one row of weights.
class SignBalance {
 public:
  constexpr void add(float weight) { sum_ += weight, squares_ += weight * weight; }

  // Whether the sum is further from zero than chance would put it, and is worth many weights.
  [[nodiscard]] constexpr bool leans(int k) const {
    constexpr float kDeviations = 8, kHarmlessWeights = 256;
    return sum_ * sum_ > squares_ * std::max(kDeviations * kDeviations,
                                             kHarmlessWeights * kHarmlessWeights / static_cast<float>(k));
  }

 private:
  float sum_ = 0, squares_ = 0;
};

}  // namespace moesaic
