// Finishing a tile: adds the parts of K in order, scales, activates, and rounds from FP32.
//
// Lane 4g + t holds four sums for each octet of tokens:
//                        token 2t   token 2t + 1
//   row 2g      (gate)       0           1
//   row 2g + 1  (up)         2           3
#pragma once

#include <cuda_bf16.h>

#include <array>
#include <cstdint>
#include <numbers>

#include "cuda/engines/operands.cuh"
#include "cuda/parts/block.cuh"
#include "cuda/parts/rounding.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/math.cuh"

namespace moesaic::gpu {

// Part 0 of each strip ends up with its sums. A slower warp may still be reading the scratch, hence
// the first barrier.
template <size_t kNumSums>
__device__ void join_k_parts(Block& block, const Task& task, WarpShare share,
                             std::array<float, kNumSums>& sums) {
  const int k_split = task.stage.k_split, num_rows = task.rows.count;
  const int part_stride = task.span.count * kWarpLanes;
  if (k_split == 1) return;
#pragma unroll
  for (int octet = 0; octet < kNumSums / kOctetSums; ++octet) {
    if (octet * kOctetTokens >= num_rows) break;
    float* own = &sums[octet * kOctetSums];
    MathBarrier::sync();
    block.split_sums[ptx::thread_idx()] = {own[0], own[1], own[2], own[3]};
    MathBarrier::sync();
#pragma unroll 1
    for (int part = 1; share.k_part == 0 && part < k_split; ++part) {
      const float4 other = block.split_sums[ptx::thread_idx() + part * part_stride];
      own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
    }
  }
}

// For a warp that has no share of the tile.
__device__ inline void sit_out_join(const Task& task) {
  if (task.stage.k_split == 1) return;
#pragma unroll 1
  for (int token = 0; token < task.rows.count; token += kOctetTokens)
    MathBarrier::sync(), MathBarrier::sync();
}

__device__ inline float swiglu(float gate, float up) {
  return gate * ptx::reciprocal(1 + ptx::exp2(gate * -std::numbers::log2e_v<float>)) * up;
}

// Calls visit(first token, scaled sums) for each octet that has a token.
template <size_t kNumSums, class Visitor>
__device__ void for_each_octet(const std::array<float, kNumSums>& sums, RowScales scales, int num_tokens,
                               Visitor visit) {
#pragma unroll
  for (int octet = 0; octet < kNumSums / kOctetSums; ++octet) {
    if (octet * kOctetTokens >= num_tokens) break;
    const float* own = &sums[octet * kOctetSums];
    visit(octet * kOctetTokens,
          float4{own[0] * scales.even, own[1] * scales.even, own[2] * scales.odd, own[3] * scales.odd});
  }
}

// Each warp stores its own strip and meets no other, so one warpgroup's stores overlap another's MMAs.
template <class Format, size_t kNumSums>
__device__ void finish_strip(const LayerParams& params, const TaskSlot& slot, int strip_idx,
                             const std::array<float, kNumSums>& sums) {
  const Task& task = slot.task;
  const int first_output = (task.span.first + strip_idx) * kStripRows;
  if (first_output >= params.gemm(task.kind).num_rows) return;  // Padding.
  const RowScales stored = slot.scales[task.kind == TaskKind::kFc1 ? 0 : 1];
  const RowScales scales{stored.even * Format::kDecodeFactor, stored.odd * Format::kDecodeFactor};
  const Span rows = task.rows;
  const int lane = ptx::lane_idx(), g = lane / 4, t = lane % 4;

  // The workspace is under 2^31 bytes, so its offsets need no more than 32 bits.
  if (task.kind == TaskKind::kFc1) {
    const uint32_t row_bytes = params.layout.intermediate * 2;
    std::byte* to = params.workspace<std::byte>(params.plan.workspace.intermediate) +
                    ((rows.first + g) * row_bytes + first_output + 4 * t);
    const int tokens_left = rows.count - g;
    for_each_octet(sums, scales, rows.count, [&](int token, float4 sum) {
      const uint32_t pair = ptx::transpose_matrix(round_to_bf16(swiglu(sum.x, sum.z), swiglu(sum.y, sum.w)));
      ptx::store_if(token < tokens_left, to + uint64_t{row_bytes} * token, pair);
    });
  } else {
    const uint32_t row_bytes = params.layout.hidden * 2;
    std::byte* to = params.workspace<std::byte>(params.plan.workspace.partials) +
                    ((rows.first + 2 * t) * row_bytes + 2 * first_output + 4 * g);
    const int tokens_left = rows.count - 2 * t;
    for_each_octet(sums, scales, rows.count, [&](int token, float4 sum) {
      ptx::store_if(token < tokens_left, to + uint64_t{row_bytes} * token, round_to_bf16(sum.x, sum.z));
      ptx::store_if(token + 1 < tokens_left, to + uint64_t{row_bytes} * (token + 1),
                    round_to_bf16(sum.y, sum.w));
    });
  }
}

}  // namespace moesaic::gpu
