// The engine for every GPU: each warp runs mma.sync on its own strip.
#pragma once

#include <algorithm>

#include "cuda/engines/operands.cuh"
#include "cuda/ptx/warp.cuh"
#include "plan/task.h"

namespace moesaic::gpu {

struct MmaEngine {
  static constexpr TileRules kRules = kMmaRules;
  static constexpr bool kIsCompiled = true;

  template <class Format, int kOctets>
  static __device__ void multiply(const StageOperands<Format>& stage, float* sums) {
    // A stage with fewer than eight tokens has no more rows than that, so the last is read again.
    const int row = std::min(stage.lane % kOctetTokens, stage.shape.token_rows - 1);
    const int vector_idx = stage.lane / kOctetTokens;
#pragma unroll 1
    for (int atom = stage.first_atom; atom < stage.end_atom; atom += stage.shape.k_split) {
      const LaneWeights<Format> weights(stage.weights[atom], stage.lane);
      const std::byte* tokens = stage.tokens + atom * stage.shape.token_atom_bytes();
#pragma unroll
      for (int step = 0; step < kAtomSteps; step += 2) {
        const Fragment first = weights.decode(step), second = weights.decode(step + 1);
        const std::byte* vector = tokens + token_vector_offset(row, 2 * step + vector_idx);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          const Fragment b = ptx::load_matrices(vector + octet * kOctetTokens * kTokenAtomBytes);
          ptx::mma_bf16(sums + octet * kOctetSums, first, b[0], b[1]);
          ptx::mma_bf16(sums + octet * kOctetSums, second, b[2], b[3]);
        }
      }
    }
  }
};

}  // namespace moesaic::gpu
