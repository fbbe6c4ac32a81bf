// Adds up, in order, the sums of the warps that have shared a strip's K.
#pragma once

#include <array>

#include "cuda/engines/operands.cuh"
#include "cuda/parts/block.cuh"

namespace moesaic::gpu {

// Part 0 of each strip ends up with its sums. A slower warp may still be reading the scratch, hence
// the first barrier.
template <size_t kNumSums>
__device__ void join_k_parts(Block& block, const Task& task, WarpShare share,
                             std::array<float, kNumSums>& sums) {
  constexpr int kPartsAtOnce = kNumSums <= 2 * kOctetSums ? 4 : 1;
  const int k_split = ptx::uniform(task.stage.k_split), num_rows = ptx::uniform(task.rows.count);
  const int thread_idx = ptx::thread_idx(), part_threads = task.span.count * kWarpLanes;
  if (k_split == 1) return;
#pragma unroll
  for (int octet = 0; octet < kNumSums / kOctetSums; ++octet) {
    if (octet * kOctetTokens >= num_rows) break;
    float* own = &sums[octet * kOctetSums];
    JoinBarrier::sync();
    if (share.k_part > 0) block.split_sums[thread_idx - part_threads] = {own[0], own[1], own[2], own[3]};
    JoinBarrier::sync();
    if (share.k_part > 0) continue;
#pragma unroll kPartsAtOnce
    for (int part = 1; part < k_split; ++part) {
      const float4 other = block.split_sums[thread_idx + (part - 1) * part_threads];
      own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
    }
  }
}

// For a warp that has no share of the tile.
__device__ inline void sit_out_join(const Task& task) {
  if (ptx::uniform(task.stage.k_split) == 1) return;
#pragma unroll 1
  for (int rows_left = ptx::uniform(task.rows.count); rows_left > 0; rows_left -= kOctetTokens)
    JoinBarrier::sync(), JoinBarrier::sync();
}

}  // namespace moesaic::gpu
