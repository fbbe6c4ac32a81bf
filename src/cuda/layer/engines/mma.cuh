// The main loop for every GPU: each warp runs mma.sync on its own strip.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/layer/engines/lane_weights.cuh"
#include "cuda/layer/engines/operands.cuh"
#include "cuda/ptx/warp.cuh"
#include "plan/task.h"

namespace moesaic::gpu {

struct MmaLoop {
  static constexpr Engine kEngine = Engine::kMma;
  static constexpr bool kIsCompiled = true;

  template <class Weights, int kOctets>
  static __device__ void multiply(const StageOperands<Weights>& stage, float* sums) {
    // A stage with fewer than eight tokens has no more rows than that, so the last is read again.
    const int offset = swizzled_offset(std::min(stage.lane & 7, stage.shape.token_rows - 1), stage.lane >> 3);
#pragma unroll 1
    for (int atom = stage.first_atom; atom < stage.end_atom; atom += stage.shape.k_split) {
      // With scales in the atom, SM100 spills unless the lane is read anew, and decoding ends first.
      constexpr bool kIsCramped = HoldsAtomScales<Weights>;
      const LaneWeights<Weights> weights(stage.atom(atom), kIsCramped ? ptx::lane_idx() : stage.lane);
      const std::byte* tokens = stage.tokens(atom);
      if constexpr (has_atom_scales(Weights::kPacking) || kOperandOf<Weights> == Operand::kE4m3) {
        const auto fragments = all_fragments(weights);
        if (kIsCramped) __syncwarp();
        // As wide as Blackwell's registers allow.
        constexpr int kMostPaired = kScalesAtomRows<Weights> ? 3 : 6;
        constexpr int kSliceOctets = kOperandOf<Weights> == Operand::kE4m3 && kOctets <= kMostPaired ? 2 : 1;
        for_each_slice<kOctets, kSliceOctets>([&]<Span kSlice> {
          std::array<float, kSlice.count * kOctetSums> atom_sums{};
          add_products<Weights, kSlice>(atom_sums.data(), tokens, offset,
                                        [&](int step) { return fragments[step]; });
          stage.template add_scaled<kSlice>(sums, atom_sums.data(), atom);
          __syncwarp();  // Or the compiler starts the next slice early, and runs out of registers.
        });
      } else {
        add_products<Weights, Span{0, kOctets}>(sums, tokens, offset,
                                                [&](int step) { return weights.fragment(step); });
      }
    }
  }

 private:
  // One atom, times some octets of tokens. `offset` is where the lane's first ldmatrix row lies.
  template <class Weights, Span kOctets, class FragmentOf>
  static __device__ void add_products(float* sums, const std::byte* tokens, int offset,
                                      FragmentOf fragment_of) {
#pragma unroll
    for (int step = 0; step < kAtomSteps; step += 2) {
      const Fragment first = fragment_of(step), second = fragment_of(step + 1);
      const std::byte* vector = tokens + (offset ^ step * kStepBytes);
#pragma unroll
      for (int i = 0; i < kOctets.count; ++i) {
        const Fragment b = ptx::load_matrices(vector + (kOctets.first + i) * kOctetTokens * kLineBytes);
        ptx::mma<kOperandOf<Weights>>(sums + i * kOctetSums, first, b[0], b[1]);
        ptx::mma<kOperandOf<Weights>>(sums + i * kOctetSums, second, b[2], b[3]);
      }
    }
  }
};

}  // namespace moesaic::gpu
