// Hopper's main loop: four warpgroups, each running wgmma on four strips. While one decodes, the other three
// keep the tensor cores busy.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/layer/engines/lane_weights.cuh"
#include "cuda/layer/engines/operands.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "plan/task.h"

namespace moesaic::gpu {

struct WgmmaLoop {
  static constexpr Engine kEngine = Engine::kWgmma;
  static constexpr bool kIsCompiled = ptx::kRunsWgmma;

  template <class Weights, int kOctets, size_t kNumSums>
  static __device__ void multiply(const StageOperands<Weights>& stage, WarpSums<1, kNumSums>& warp_sums) {
    float* sums = warp_sums[0].data();
    ptx::fence_async_proxy();  // The tokens came by ordinary copies, and wgmma reads by the async proxy.
    // Where warpgroups share a tile's K, one may have no atom in its last stage.
    constexpr bool kMaySplit = kOctets * kOctetTokens <= kMaxWarpgroupSplitTokens;
    const int first_atom = kMaySplit ? ptx::uniform(stage.first_atom) : 0,
              step = kMaySplit ? ptx::uniform(stage.shape.k_split) : 1;
    ptx::SwizzledRows tokens(stage.tokens(first_atom));
    if (!kMaySplit) __builtin_assume(stage.end_atom > 0);
#pragma unroll 1
    for (int atom = first_atom; atom < stage.end_atom;
         atom += step, tokens.advance(step * kOctets * kOctetBytes)) {
      if constexpr (has_second_sums(Weights::kPacking)) {
        add_scaled_atom<Weights, kOctets>(stage, atom, tokens, sums);
      } else {
        add_atom<Weights, kOctets>(stage, atom, tokens, sums);
      }
    }
    ptx::pin_registers<kOctets * kOctetSums>(sums);
    if constexpr (Weights::kTraits.sums_all_of_k) {
      if (stage.is_last) stage.template scale_by_tokens<kOctets>(sums);
    }
  }

 private:
  static constexpr int kOctetBytes = kOctetTokens * kLineBytes;

  template <class Weights, int kOctets>
  static __device__ void add_atom(const StageOperands<Weights>& stage, int atom, ptx::SwizzledRows tokens,
                                  float* sums) {
    constexpr int kBatch = kOctets > 12 ? 1 : 2;  // Steps in flight: as many as the registers allow.
    const LaneWeights<Weights> weights(stage.atom(atom), stage.lane);
#pragma unroll
    for (int first = 0; first < kAtomSteps; first += kBatch) {
      std::array<Fragment, kBatch> fragments;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        fragments[i] = weights.fragment(first + i);
        ptx::pin_registers<4>(fragments[i].data());
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        ptx::wgmma<kOperandOf<Weights>, kOctets * kOctetTokens>(sums, fragments[i],
                                                                tokens.descriptor((first + i) * kStepBytes));
      }
      ptx::wgmma_commit();
      // A narrow tile has the registers to decode its second batch while the first runs.
      if (kOctets > 8 || first > 0) ptx::wgmma_wait<0>();
    }
  }

  // The atom's own sums are made for a slice of the tokens at a time, since a wide tile has no registers
  // for a second set of them all.
  template <class Weights, int kOctets>
  static __device__ void add_scaled_atom(const StageOperands<Weights>& stage, int atom,
                                         ptx::SwizzledRows tokens, float* sums) {
    auto fragments = all_fragments(LaneWeights<Weights>(stage.atom(atom), stage.lane));
#pragma unroll
    for (Fragment& fragment : fragments) ptx::pin_registers<4>(fragment.data());
    for_each_slice<kOctets, std::min(16 - kOctets, 8)>([&]<Span kSlice> {
      std::array<float, kSlice.count * kOctetSums> atom_sums;  // The first step overwrites them.
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kAtomSteps; ++step) {
        ptx::wgmma<kOperandOf<Weights>, kSlice.count * kOctetTokens>(
            atom_sums.data(), fragments[step],
            tokens.descriptor(kSlice.first * kOctetBytes + step * kStepBytes), /*adds=*/step > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin_registers<atom_sums.size()>(atom_sums.data());
      stage.template add_scaled<kSlice>(sums, atom_sums.data(), atom);
      ptx::pin_registers<atom_sums.size()>(sums + kSlice.first * kOctetSums);
    });
  }
};

}  // namespace moesaic::gpu
