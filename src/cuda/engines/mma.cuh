// The engine for every GPU: each warp runs mma.sync on its own strip.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/engines/operands.cuh"
#include "cuda/ptx/warp.cuh"
#include "plan/task.h"

namespace moesaic::gpu {

struct MmaEngine {
  static constexpr Engine kEngine = Engine::kMma;
  static constexpr bool kIsCompiled = true;

  template <class Weights, int kOctets>
  static __device__ void multiply(const StageOperands<Weights>& stage, float* sums) {
    constexpr bool kSumsApart = has_atom_scales(Weights::kPacking);
    // A stage with fewer than eight tokens has no more rows than that, so the last is read again.
    const int offset = swizzled_offset(std::min(stage.lane & 7, stage.shape.token_rows - 1), stage.lane >> 3);
#pragma unroll 1
    for (int atom = stage.first_atom; atom < stage.end_atom; atom += stage.shape.k_split) {
      const LaneWeights<Weights> weights(stage.atom(atom), stage.lane);
      const std::byte* tokens = stage.tokens + atom * stage.shape.token_atom_bytes();
      std::array<float, kOctets * kOctetSums> atom_sums{};
      float* into = kSumsApart ? atom_sums.data() : sums;
#pragma unroll
      for (int step = 0; step < kAtomSteps; step += 2) {
        const Fragment first = weights.fragment(step), second = weights.fragment(step + 1);
        const std::byte* vector = tokens + (offset ^ step * kStepBytes);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          const Fragment b = ptx::load_matrices(vector + octet * kOctetTokens * kTokenAtomBytes);
          ptx::mma<kOperandOf<Weights>>(into + octet * kOctetSums, first, b[0], b[1]);
          ptx::mma<kOperandOf<Weights>>(into + octet * kOctetSums, second, b[2], b[3]);
        }
      }
      if constexpr (kSumsApart) stage.template add_scaled<kOctets>(sums, atom_sums.data(), atom);
    }
  }
};

}  // namespace moesaic::gpu
