// Hopper's engine: four warpgroups, each running wgmma on four strips. While one decodes, the other
// three keep the tensor cores busy, so none needs a second set of operand registers.
#pragma once

#include <array>

#include "cuda/engines/operands.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "plan/task.h"

namespace moesaic::gpu {

struct WgmmaEngine {
  static constexpr Engine kEngine = Engine::kWgmma;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static constexpr bool kIsCompiled = true;
#else
  static constexpr bool kIsCompiled = false;
#endif

  template <class Weights, int kOctets>
  static __device__ void multiply(const StageOperands<Weights>& stage, float* sums) {
    constexpr bool kSumsApart = has_atom_scales(Weights::kPacking);
    constexpr int kWidth = kOctets * kOctetTokens, kNumSums = kOctets * kOctetSums;
    // Steps in flight: as many as the registers allow. FP8 needs none for decoding.
    constexpr int kBatch = Weights::kPacking == Packing::kFp8ForFp8 ? 4
                           : kNumSums * (kSumsApart ? 2 : 1) > 48   ? 1
                                                                    : 2;
    ptx::fence_async_proxy();  // The tokens came by ordinary copies, and wgmma reads by the async proxy.
    ptx::SwizzledRows tokens(stage.tokens);
    __builtin_assume(stage.end_atom > 0);
#pragma unroll 1
    for (int atom = 0; atom < stage.end_atom; ++atom, tokens.advance(kWidth * kTokenAtomBytes)) {
      const LaneWeights<Weights> weights(stage.atom(atom), stage.lane);
      std::array<float, kNumSums> atom_sums{};
      float* into = kSumsApart ? atom_sums.data() : sums;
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
          ptx::wgmma<kOperandOf<Weights>, kWidth>(into, fragments[i],
                                                  tokens.descriptor((first + i) * kStepBytes));
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
      }
      if constexpr (kSumsApart) {
        ptx::pin_registers<kNumSums>(into);
        stage.template add_scaled<kOctets>(sums, into, atom);
      }
    }
    ptx::pin_registers<kNumSums>(sums);
  }
};

}  // namespace moesaic::gpu
