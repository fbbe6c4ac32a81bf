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
  static constexpr TileRules kRules = kWgmmaRules;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static constexpr bool kIsCompiled = true;
#else
  static constexpr bool kIsCompiled = false;
#endif

  template <class Format, int kOctets>
  static __device__ void multiply(const StageOperands<Format>& stage, float* sums) {
    constexpr int kWidth = kOctets * kOctetTokens;
    constexpr int kBatch = kOctets > 12 ? 1 : 2;  // Steps decoded at a time: as many as the registers allow.
    ptx::fence_async_proxy();  // The tokens came by ordinary copies, and wgmma reads by the async proxy.
    ptx::SwizzledRows tokens(stage.tokens);
    __builtin_assume(stage.end_atom > 0);
#pragma unroll 1
    for (int atom = 0; atom < stage.end_atom; ++atom, tokens.advance(kWidth * kTokenAtomBytes)) {
      const LaneWeights<Format> weights(stage.weights[atom], stage.lane);
#pragma unroll
      for (int first = 0; first < kAtomSteps; first += kBatch) {
        std::array<Fragment, kBatch> fragments;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          fragments[i] = weights.decode(first + i);
          ptx::pin_registers<4>(fragments[i].data());
        }
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          ptx::wgmma_bf16<kWidth>(sums, fragments[i], tokens.descriptor((first + i) * kStepK * 2));
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
      }
    }
    ptx::pin_registers<kOctets * kOctetSums>(sums);
  }
};

}  // namespace moesaic::gpu
