// The main loop for every GPU: each warp runs mma.sync on its own strip, or on two.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "cuda/layer/engines/lane_weights.cuh"
#include "cuda/layer/engines/operands.cuh"
#include "cuda/ptx/warp.cuh"
#include "plan/task.h"

namespace moesaic::gpu {

struct MmaLoop {
  static constexpr Engine kEngine = Engine::kMma;
  static constexpr bool kIsCompiled = true;

  template <class Weights, int kOctets, size_t kStrips, size_t kNumSums>
  static __device__ void multiply(const StageOperands<Weights>& stage, WarpSums<kStrips, kNumSums>& sums) {
    // A stage with fewer than eight tokens has no more rows than that, so the last is read again.
    const int offset = swizzled_offset(std::min(stage.lane & 7, stage.shape.token_rows - 1), stage.lane >> 3);
#pragma unroll 1
    for (int atom = stage.first_atom; atom < stage.end_atom; atom += stage.shape.k_split) {
      // Scales in the atom take registers. Reading the lane anew, and decoding first, wins some back.
      constexpr bool kIsCramped = HoldsAtomScales<Weights> && kStrips == 1;
      const auto weights = for_strips<kStrips>([&](int strip) {
        return LaneWeights<Weights>(stage.of_strip(strip).atom(atom),
                                    kIsCramped ? ptx::lane_idx() : stage.lane);
      });
      const std::byte* tokens = stage.tokens(atom);
      if constexpr (has_atom_scales(Weights::kPacking) || has_fp8_operands(Weights::kPacking)) {
        const auto fragments = for_strips<kStrips>([&](int strip) { return all_fragments(weights[strip]); });
        if (kIsCramped) __syncwarp();
        for_each_slice<kOctets, slice_octets<Weights>(kOctets, kStrips)>([&]<Span kSlice> {
          WarpSums<kStrips, kSlice.count * kOctetSums> atom_sums{};
          add_products<Weights, kSlice>(atom_sums, tokens, offset,
                                        [&](int strip, int step) { return fragments[strip][step]; });
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip)
            stage.of_strip(strip).template add_scaled<kSlice>(sums[strip].data(), atom_sums[strip].data(),
                                                              atom);
          __syncwarp();  // Or the compiler starts the next slice early, and runs out of registers.
        });
      } else {
        add_products<Weights, Span{0, kOctets}>(
            sums, tokens, offset, [&](int strip, int step) { return weights[strip].fragment(step); });
      }
    }
  }

 private:
  template <size_t kStrips, class Function>
  static __device__ auto for_strips(Function function) {
    return [&]<int... kIdx>(std::integer_sequence<int, kIdx...>) {
      return std::array<decltype(function(0)), kStrips>{function(kIdx)...};
    }(std::make_integer_sequence<int, kStrips>{});
  }

  // The octets that have an atom's own sums at once. With one strip, as many as Blackwell's registers allow.
  template <class Weights>
  static constexpr int slice_octets(int num_octets, int num_strips) {
    if (num_strips > 1) return ptx::kIsBeforeHopper ? 3 : 4;
    return has_fp8_operands(Weights::kPacking) && num_octets <= (kScalesAtomRows<Weights> ? 3 : 6) ? 2 : 1;
  }

  // One atom, times some octets of tokens. `offset` is where the lane's first ldmatrix row lies.
  template <class Weights, Span kOctets, size_t kStrips, size_t kNumSums, class FragmentOf>
  static __device__ void add_products(WarpSums<kStrips, kNumSums>& sums, const std::byte* tokens, int offset,
                                      FragmentOf fragment_of) {
#pragma unroll
    for (int step = 0; step < kAtomSteps; step += 2) {
      const auto first = for_strips<kStrips>([&](int strip) { return fragment_of(strip, step); }),
                 second = for_strips<kStrips>([&](int strip) { return fragment_of(strip, step + 1); });
      const std::byte* vector = tokens + (offset ^ step * kStepBytes);
#pragma unroll
      for (int i = 0; i < kOctets.count; ++i) {
        const Fragment b = ptx::load_matrices(vector + (kOctets.first + i) * kOctetTokens * kLineBytes);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
          ptx::mma<kOperandOf<Weights>>(&sums[strip][i * kOctetSums], first[strip], b[0], b[1]);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
          ptx::mma<kOperandOf<Weights>>(&sums[strip][i * kOctetSums], second[strip], b[2], b[3]);
        // Or the compiler loads all the tokens first, and runs out of registers.
        if (kStrips > 1 && kOctets.count > 6 && i % 4 == 3) __syncwarp();
      }
    }
  }
};

}  // namespace moesaic::gpu
