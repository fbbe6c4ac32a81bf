// Multiplies an irregular matrix by FP8 tokens: the bare codes go to mma.sync, and each block's sums
// are scaled in FP32. One loop serves every width, since it is seldom run. Chips that cannot even convert
// E4M3 multiply every matrix so, since a faster loop would still lose to 16-bit inputs.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/layer/engines/lane_weights.cuh"
#include "cuda/layer/engines/operands.cuh"
#include "cuda/ptx/warp.cuh"

namespace moesaic::gpu {

template <class Weights>
__device__ BareStep bare_step(const StageOperands<Weights>& stage, int atom, int step) {
  if constexpr (decodes_to_fp8(Weights::kPacking)) {
    return Weights::bare_step(stage.atom(atom), ptx::lane_idx(), step);
  } else {
    const AtomScales scales = stage.atom_scales[atom * stage.num_strips];
    return {LaneWeights<Weights>(stage.atom(atom), stage.lane).fragment(step), scales.even, scales.odd};
  }
}

// For the first `num_octets`, which are at most kMaxOctets.
template <class Weights, int kMaxOctets>
__device__ void multiply_by_blocks(const StageOperands<Weights>& stage, int num_octets, float* sums) {
  const int offset =
      swizzled_offset(std::min(stage.lane & 7, stage.shape.token_rows - 1), stage.lane >> 3 & 1);
#pragma unroll 1
  for (int atom = stage.first_atom; atom < stage.end_atom; atom += stage.shape.k_split) {
#pragma unroll 1
    for (int step = 0; step < kAtomSteps; ++step) {
      const auto [codes, even, odd] = bare_step(stage, atom, step);
      const std::byte* vector = stage.tokens(atom) + (offset ^ step * kStepBytes);
#pragma unroll
      for (int octet = 0; octet < kMaxOctets; ++octet) {
        if (octet >= num_octets) break;
        const Fragment b = ptx::load_two_matrices(vector + octet * kOctetTokens * kLineBytes);
        std::array<float, kOctetSums> terms{};
        ptx::mma<Operand::kE4m3>(terms.data(), codes, b[0], b[1]);
        const float2 columns = stage.lane_token_scales(atom, octet);
        float* own = sums + octet * kOctetSums;
        own[0] = fmaf(terms[0] * columns.x, even, own[0]), own[1] = fmaf(terms[1] * columns.y, even, own[1]);
        own[2] = fmaf(terms[2] * columns.x, odd, own[2]), own[3] = fmaf(terms[3] * columns.y, odd, own[3]);
      }
    }
  }
}

}  // namespace moesaic::gpu
