// Routing: sorts (token, slot) pairs by expert. The math warps do it.
//
// Every block counts all the pairs of a chunk, which tells it the whole schedule without a word from
// any other. Few pairs are also sorted by every block; many are sorted once, by route tasks.
#pragma once

#include <array>
#include <cstdint>

#include "common/integers.h"
#include "cuda/parts/block.cuh"
#include "cuda/parts/columns.cuh"
#include "plan/schedule.h"

namespace moesaic::gpu {

constexpr int kNoExpert = -1;
constexpr uint16_t kNoRow = 0xFFFF;
static_assert(kMaxChunkPairs <= kNoRow);

// The sorted order of the current chunk, wherever it is kept.
struct Routes {
  uint16_t* token_of_row;
  uint16_t* row_of_pair;  // kNoRow if the pair's id names no expert.
};

__device__ inline Routes routes_of(const LayerParams& params, Block& block) {
  if (params.plan.sorting == Sorting::kInEveryBlock)
    return {block.token_of_row.data(), block.row_of_pair.data()};
  return {params.workspace<uint16_t>(params.plan.workspace.token_of_row),
          params.workspace<uint16_t>(params.plan.workspace.row_of_pair)};
}

struct Pair {
  int idx, token;  // Within the chunk.
  int expert;      // Or kNoExpert.
};

// An id is read as one 32-bit word or two, so that both types take the same code.
__device__ inline int id_words(const StridedMatrix& ids) { return ids.dtype == DType::kInt64 ? 2 : 1; }
__device__ inline const uint32_t* id_address(const StridedMatrix& ids, int token, int slot) {
  return static_cast<const uint32_t*>(ids.data) +
         id_words(ids) * (token * ids.row_stride + slot * ids.column_stride);
}
__device__ inline uint2 load_id(const StridedMatrix& ids, const uint32_t* address) {
  return {address[0], id_words(ids) == 2 ? address[1] : 0};
}
__device__ inline int expert_of(const LayerParams& params, uint2 id) {
  if (id.y != 0) return kNoExpert;
  if (params.call.expert_map != nullptr) {
    if (id.x >= static_cast<uint32_t>(params.call.num_mapped_ids)) return kNoExpert;
    id.x = params.call.expert_map[id.x];
  }
  return id.x < static_cast<uint32_t>(params.spec.layout.num_experts) ? static_cast<int>(id.x) : kNoExpert;
}

// Visits this thread's pairs, with kBatch loads in flight. A thread keeps to one slot, so it divides
// only once.
template <int kBatch, class Visitor>
__device__ void for_each_pair(const LayerParams& params, Span chunk, Visitor visit) {
  const StridedMatrix& ids = params.call.topk_ids;
  const int top_k = params.call.top_k, thread_idx = ptx::thread_idx();
  const int token_step = quotient(kNumMathThreads, top_k), first_token = quotient(thread_idx, top_k);
  const int slot = thread_idx - first_token * top_k;
  if (first_token >= std::min(token_step, chunk.count)) return;

  // Blocks that all ask for the same lines at once queue for them, so each starts at its own batch.
  const int batch_tokens = kBatch * token_step;
  const int num_batches = quotient(chunk.count + batch_tokens - 1, batch_tokens);
  int batch = kBatch == 1 ? 0 : quotient(static_cast<int>(blockIdx.x) * num_batches, params.plan.num_blocks);
#pragma unroll 1
  for (int n = 0; n < num_batches; ++n, batch = batch + 1 < num_batches ? batch + 1 : 0) {
    int token = first_token + batch * batch_tokens;
    const uint32_t* address = id_address(ids, chunk.first + token, slot);
    std::array<uint2, kBatch> loaded{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i, address += id_words(ids) * token_step * ids.row_stride) {
      if (token + i * token_step < chunk.count) loaded[i] = load_id(ids, address);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i, token += token_step) {
      if (token < chunk.count) visit(Pair{token * top_k + slot, token, expert_of(params, loaded[i])});
    }
  }
}

constexpr int kLongBatch = 10;

// The sum of `own` over the math threads before this one.
__device__ inline uint32_t sum_of_earlier_threads(Block& block, uint32_t own) {
  const int lane = ptx::lane_idx(), warp_idx = ptx::warp_idx();
  uint32_t sum = own;
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const uint32_t below = __shfl_up_sync(ptx::kAllLanes, sum, distance);
    if (lane >= distance) sum += below;
  }
  if (lane == kWarpLanes - 1) block.routing.warp_totals[warp_idx] = sum;
  MathBarrier::sync();
  return sum - own + __reduce_add_sync(ptx::kAllLanes, lane < warp_idx ? block.routing.warp_totals[lane] : 0);
}

// Fills block.starts, and lets the scheduler begin.
template <int kBatch>
__device__ void count_pairs(const LayerParams& params, Block& block, Span chunk) {
  static_assert(kMaxExperts == 2 * kNumMathThreads);
  const int expert_idx = 2 * ptx::thread_idx();  // And the next.
  auto& tallies = block.routing.tallies;
  tallies[expert_idx] = tallies[expert_idx + 1] = 0;
  MathBarrier::sync();
  for_each_pair<kBatch>(params, chunk, [&](Pair pair) {
    if (pair.expert != kNoExpert) atomicAdd(&tallies[pair.expert], 1);
  });
  MathBarrier::sync();

  const auto extent = [group_tokens = params.plan.group_tokens](int num_rows) {
    return num_rows | static_cast<uint32_t>(quotient(num_rows + group_tokens - 1, group_tokens)) << 16;
  };
  const uint32_t first = extent(tallies[expert_idx]), second = extent(tallies[expert_idx + 1]);
  const uint32_t start = sum_of_earlier_threads(block, first + second);
  block.starts[expert_idx] = __builtin_bit_cast(ExpertStart, start);
  block.starts[expert_idx + 1] = __builtin_bit_cast(ExpertStart, start + first);
  if (expert_idx + 2 == kMaxExperts) {
    block.starts[kMaxExperts] = __builtin_bit_cast(ExpertStart, start + first + second);
  }
  arrive_as_warp(block.counted);
  MathBarrier::sync();
}

// The last expert whose start `has_begun`. A warp finds it in two steps of 32.
template <class Predicate>
__device__ int last_expert(const Block& block, Predicate has_begun) {
  static_assert(kMaxExperts == kWarpLanes * kWarpLanes);
  const auto search = [&](int first_expert, int stride) {
    const uint32_t begun =
        __ballot_sync(ptx::kAllLanes, has_begun(block.starts[first_expert + ptx::lane_idx() * stride]));
    return first_expert + (__popc(begun) - 1) * stride;
  };
  return search(search(0, kWarpLanes), 1);
}

__device__ inline int expert_of_row(const Block& block, int row) {
  return last_expert(block, [&](const ExpertStart& start) { return start.row <= row; });
}

__device__ inline ExpertRoutes expert_of_group(const Block& block, int group_idx) {
  const int expert_idx =
      last_expert(block, [&](const ExpertStart& start) { return start.group <= group_idx; });
  const ExpertStart start = block.starts[expert_idx], end = block.starts[expert_idx + 1];
  return {expert_idx, {start.row, end.row - start.row}, {start.group, end.group - start.group}};
}

// Sorts all the pairs into this block's own tables. Blocks must agree, so an expert's rows go in the
// order of their pairs, whatever the order of the atomics.
__device__ inline void sort_in_block(const LayerParams& params, Block& block, Span chunk) {
  auto& [tallies, warp_totals, pair_of_row] = block.routing;
  for_each_pair<1>(params, chunk, [&](Pair pair) {
    if (pair.expert == kNoExpert) return;
    pair_of_row[block.starts[pair.expert].row + atomicSub(&tallies[pair.expert], 1) - 1] = pair.idx;
  });
  MathBarrier::sync();
  for_each_pair<1>(params, chunk, [&](Pair pair) {
    int row = kNoRow;
    if (pair.expert != kNoExpert) {
      const int first = block.starts[pair.expert].row, end = block.starts[pair.expert + 1].row;
      row = first;
#pragma unroll 2
      for (int other = first; other < end; ++other) row += pair_of_row[other] < pair.idx ? 1 : 0;
      block.token_of_row[row] = pair.token;
    }
    block.row_of_pair[pair.idx] = row;
  });
  SortedBarrier::sync();
}

// A route task: sorts the pairs of some experts into the workspace, and clears their groups' counters.
// An expert's rows come in any order, which changes no bit of a result.
__device__ inline void route(const LayerParams& params, Block& block, Span chunk, Span experts) {
  const int thread_idx = ptx::thread_idx();
  const Routes routes = routes_of(params, block);
  auto& next_rows = block.routing.tallies;
  MathBarrier::sync();  // A slower warp may still be using the scratch.
#pragma unroll 1
  for (int expert = experts.first + thread_idx; expert < experts.end(); expert += kNumMathThreads) {
    next_rows[expert] = block.starts[expert].row;
  }
  const int end_group = block.starts[experts.end()].group;
#pragma unroll 1
  for (int group = block.starts[experts.first].group + thread_idx; group < end_group;
       group += kNumMathThreads) {
    params.group_counters[group] = 0;
  }
  MathBarrier::sync();
  for_each_pair<kLongBatch>(params, chunk, [&](Pair pair) {
    if (pair.expert == kNoExpert && experts.first == 0) routes.row_of_pair[pair.idx] = kNoRow;
    if (pair.expert < experts.first || pair.expert >= experts.end()) return;
    const int row = atomicAdd(&next_rows[pair.expert], 1);
    routes.row_of_pair[pair.idx] = row;
    routes.token_of_row[row] = pair.token;
    if (!params.plan.adds_atomically) return;
    const int slot = pair.idx - pair.token * params.call.top_k;
    params.row_targets()[row] = {pair.token,
                                 load_float(params.call.topk_weights, chunk.first + pair.token, slot)};
  });
}

// The other half of a route task, if FC2 adds to the output.
__device__ inline void clear_output(const LayerParams& params, Span chunk, Span tokens) {
#pragma unroll 1
  for (int token = tokens.first + ptx::warp_idx(); token < tokens.end(); token += kNumMathWarps) {
    auto* row = reinterpret_cast<uint4*>(params.gemms[1].output.rows.row(chunk.first + token));
    for (int idx = ptx::lane_idx(); idx < params.spec.layout.hidden / kLaneColumns; idx += kWarpLanes)
      row[idx] = {};
  }
}

}  // namespace moesaic::gpu
