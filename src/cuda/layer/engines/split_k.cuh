// Adds up, in order, the sums of the warps that have shared a strip's K.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/layer/engines/operands.cuh"
#include "cuda/layer/shared_state.cuh"

namespace moesaic::gpu {

// Part 0 of each strip ends up with its sums. A slower warp may still be reading the scratch, hence
// the first barrier.
template <TileRules kRules, size_t kStrips, size_t kNumSums, BlockShape kShape>
__device__ void join_k_parts(SharedState<kShape>& shared, const Task& task, WarpShare share,
                             WarpSums<kStrips, kNumSums>& sums) {
  constexpr int kMostTokens = kRules.splits_k ? kRules.warp_tokens : kMaxWarpgroupSplitTokens;
  constexpr int kOctets = std::min<int>(kNumSums / kOctetSums, kMostTokens / kOctetTokens);
  constexpr int kPartsAtOnce = kNumSums <= 2 * kOctetSums ? 4 : 1;
  const int k_split = ptx::uniform(task.stage.k_split), num_rows = ptx::uniform(task.rows.count);
  const int thread_idx = ptx::thread_idx(), part_threads = kRules.strip_warps(task.span.count) * kWarpLanes;
  if (k_split == 1) return;
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    if (octet * kOctetTokens >= num_rows) break;
    const auto for_each_strip = [&](auto visit) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        visit(&sums[strip][octet * kOctetSums],
              &shared.split_sums[strip * (kShape.math_threads() - kWarpLanes)] + thread_idx);
      }
    };
    JoinBarrier<kShape>::sync();
    if (share.k_part > 0) {
      for_each_strip(
          [&](const float* own, float4* parts) { parts[-part_threads] = {own[0], own[1], own[2], own[3]}; });
    }
    JoinBarrier<kShape>::sync();
    if (share.k_part > 0) continue;
#pragma unroll kPartsAtOnce
    for (int part = 1; part < k_split; ++part) {
      for_each_strip([&](float* own, const float4* parts) {
        const float4 other = parts[(part - 1) * part_threads];
        own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
      });
    }
  }
}

// For a warp that has no share of the tile.
template <BlockShape kShape>
__device__ void sit_out_join(const Task& task) {
  if (ptx::uniform(task.stage.k_split) == 1) return;
#pragma unroll 1
  for (int rows_left = ptx::uniform(task.rows.count); rows_left > 0; rows_left -= kOctetTokens)
    JoinBarrier<kShape>::sync(), JoinBarrier<kShape>::sync();
}

}  // namespace moesaic::gpu
