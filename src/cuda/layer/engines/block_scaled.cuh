// The engine of SM120 and SM121: codes and scales go from shared memory to the tensor cores as they are.
// An atom holds its own scales, so a stage may be as short as one atom, 64 of K.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/layer/engines/mma.cuh"
#include "cuda/layer/engines/operands.cuh"
#include "cuda/ptx/block_scaled.cuh"
#include "cuda/ptx/warp.cuh"
#include "plan/task.h"

namespace moesaic::gpu {

struct BlockScaledLoop {
  static constexpr Engine kEngine = Engine::kBlockScaled;
  static constexpr bool kIsCompiled = ptx::kRunsScaledMma;

  template <class Weights, int kOctets, size_t kNumSums>
  static __device__ void multiply(const StageOperands<Weights>& stage, WarpSums<1, kNumSums>& sums) {
    if constexpr (is_block_scaled(Weights::kPacking)) {
      multiply_scaled<Weights, kOctets>(stage, sums[0].data());
    } else {
      MmaLoop::multiply<Weights, kOctets>(stage, sums);  // FP32 scales: the plain FP8 MMA is native here.
    }
  }

 private:
  // A step is one MMA for each octet: an atom's K if tokens are FP4, and half of it if they are FP8.
  template <class Weights, int kOctets>
  static __device__ void multiply_scaled(const StageOperands<Weights>& stage, float* sums) {
    constexpr int kTokenBytes = token_bytes(*traits_of(Weights::kPacking).block_scaled_operand);
    constexpr int kSteps = kTokenBytes / kStepBytes;
    // One ldmatrix loads a step of two octets. A stage with fewer than eight tokens repeats its last.
    const int lane = stage.lane,
              row = std::min(lane & 7, stage.shape.token_rows - 1) + (lane >> 4) * kOctetTokens;
    const int offset = swizzled_offset(row, lane >> 3 & 1, kTokenBytes);
#pragma unroll 1
    for (int atom = stage.first_atom; atom < stage.end_atom; atom += stage.shape.k_split) {
      const auto a = Weights::mma_operands(stage.atom(atom), lane);
      const auto* b_scales = reinterpret_cast<const uint2*>(stage.token_scales(atom)) + (lane >> 2);
#pragma unroll
      for (int octet = 0; octet < kOctets; octet += 2) {
        const bool has_two = octet + 1 < kOctets;
        const uint2 scales = b_scales[octet / 2 * kOctetTokens];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const std::byte* from =
              stage.tokens(atom) + octet * kOctetTokens * kTokenBytes + (offset ^ step * kStepBytes);
          const Fragment b = has_two ? ptx::load_matrices(from) : ptx::load_two_matrices(from);
          const auto add = [&](int idx, uint32_t token_scales) {
            ptx::scaled_mma<Weights::kPacking>(sums + (octet + idx) * kOctetSums,
                                               {a.codes[step],
                                                {b[2 * idx], b[2 * idx + 1]},
                                                a.scales >> 8 * step,
                                                token_scales >> 8 * step});
          };
          add(0, scales.x);
          if (has_two) add(1, scales.y);
        }
      }
    }
  }
};

}  // namespace moesaic::gpu
