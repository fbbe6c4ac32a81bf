// Number formats and activations.
#pragma once

#include <cstdint>
#include <limits>

#pragma GCC visibility push(default)
namespace moesaic {

// Of weights.
enum class Format : uint8_t {
  kNvfp4,
  kMxfp4,
  kMxfp8,
  kFp8Block,
  kFp8Channel,
  kFp8Tensor,
  kBf16,
  kFp16,
  kInt4,
  kInt8
};

// What the input of each GEMM is rounded to. kFp8Block has a scale for every 128 of a token, kFp8Channel
// one for each token, and kNvfp4 and kFp8Tensor take stored scales.
enum class InputFormat : uint8_t {
  kNone,
  kNvfp4,
  kMxfp4,
  kMxfp8,
  kFp8Block,
  kFp8BlockUe8m0,
  kFp8Channel,
  kFp8Tensor
};

// With g and u the results of gate and up, u' = clamp(u, -limit, limit) and g' = min(g, limit):
enum class ActivationKind : uint8_t {
  kSwiglu,      // g' sigmoid(alpha g') (u' + beta)
  kSwigluOai,   // The same, with other defaults.
  kSwigluStep,  // min(g sigmoid(alpha g), limit) (u' + beta)
  kGeglu,       // gelu(g') (u' + beta), by erf
  kGegluTanh,   // The same, by tanh.
  kRelu2,       // max(u', 0)^2, with no gate
};

struct Activation {
  ActivationKind kind = ActivationKind::kSwiglu;
  float limit = std::numeric_limits<float>::infinity();
  float alpha = 1;
  float beta = 0;
};

// gpt-oss's.
constexpr Activation kSwigluOai{ActivationKind::kSwigluOai, /*limit=*/7, /*alpha=*/1.702F, /*beta=*/1};

}  // namespace moesaic
#pragma GCC visibility pop
