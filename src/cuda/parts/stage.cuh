// The stage task: copies tokens whose rows cannot be gathered as they are into the workspace.
#pragma once

#include <cstdint>

#include "cuda/parts/block.cuh"

namespace moesaic::gpu {

__device__ inline void stage_tokens(const LayerParams& params, Span chunk, Span tokens) {
  const int hidden = params.layout.hidden;
#pragma unroll 1
  for (int token = tokens.first; token < tokens.end(); ++token) {
    uint16_t* row = params.workspace<uint16_t>(params.plan.workspace.staged_tokens) + token * hidden;
#pragma unroll 1
    for (int column = ptx::thread_idx(); column < hidden; column += kNumMathThreads) {
      row[column] = params.call.x.at<uint16_t>(chunk.first + token, column);
    }
  }
}

}  // namespace moesaic::gpu
