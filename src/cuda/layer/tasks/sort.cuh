// Sorts (token, slot) pairs by expert. The math warps do it.
//
// Every block counts all the pairs of a chunk, which tells it the whole schedule without a word from
// any other. Few pairs are also sorted by every block; many are sorted once, by sort tasks.
#pragma once

#include <array>
#include <cstdint>

#include "common/integers.h"
#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/rows/ids.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/copy.cuh"
#include "plan/schedule.h"

namespace moesaic::gpu {

constexpr uint16_t kNoRow = 0xFFFF;
static_assert(kMaxChunkPairs <= kNoRow);

// The sorted order of the current chunk, wherever it is kept.
struct Routes {
  uint16_t* token_of_row;
  uint16_t* row_of_pair;  // kNoRow if the pair's id names no expert.
};

template <BlockShape kShape>
__device__ Routes routes_of(const LayerParams& params, SharedState<kShape>& shared) {
  if (params.plan.sorting == Sorting::kInEveryBlock)
    return {shared.token_of_row.data(), shared.row_of_pair.data()};
  return {params.workspace<uint16_t>(params.plan.workspace.token_of_row),
          params.workspace<uint16_t>(params.plan.workspace.row_of_pair)};
}

struct Pair {
  int idx, token;  // Within the chunk.
  int expert;      // Or kNoExpert.
  bool exists;     // A batch of them may reach past the chunk's end. Those have no expert.
};

// Of a launch that has been given no ids: it has routed for itself, or all its experts are shared.
template <BlockShape kShape>
__device__ uint32_t own_id(const LayerParams& params, const SharedState<kShape>& shared, int token,
                           int slot) {
  return params.routes() ? shared.routing.slot_experts[token * params.router.call.slots.width + slot] : slot;
}

// Lane j gets that of the first token's slot j.
template <BlockShape kShape>
__device__ int first_tokens_expert(const LayerParams& params, const SharedState<kShape>& shared) {
  const StridedMatrix& ids = params.call.topk_ids;
  const int slot = ptx::lane_idx();
  if (slot >= params.call.top_k) return kNoExpert;
  if (ids.data == nullptr) return static_cast<int>(own_id(params, shared, 0, slot));
  return expert_of(params.call, params.spec.layout, 0, slot);
}

// Of any slot, and of the one after a token's last if the shared experts' results are given.
template <BlockShape kShape>
__device__ float weight_of(const LayerParams& params, const SharedState<kShape>& shared, int token,
                           int slot) {
  if (params.routes()) return shared.routed.slot_weights[token * params.router.call.slots.width + slot];
  return params.call.topk_weights.data != nullptr ? load_float(params.call.topk_weights, token, slot) : 1;
}

// Visits this thread's pairs, with kBatch loads in flight. A thread keeps to one slot, so it divides
// only once.
template <int kBatch, class Visitor, BlockShape kShape>
__device__ void for_each_pair(const LayerParams& params, const SharedState<kShape>& shared, Span chunk,
                              Visitor visit) {
  const StridedMatrix& ids = params.call.topk_ids;
  const int top_k = params.call.top_k, thread_idx = ptx::thread_idx();
  const int token_step = quotient(kShape.math_threads(), top_k), first_token = quotient(thread_idx, top_k);
  const int slot = thread_idx - first_token * top_k;
  if (first_token >= std::min(token_step, chunk.count)) return;

  // Blocks that all ask for the same lines at once queue for them, so each starts at its own batch.
  const int batch_tokens = kBatch * token_step;
  const int num_batches = quotient(chunk.count + batch_tokens - 1, batch_tokens);
  const int64_t word_step = id_words(ids) * token_step * ids.row_stride;
  int batch = kBatch == 1 ? 0 : quotient(static_cast<int>(blockIdx.x) * num_batches, params.plan.num_blocks);
#pragma unroll 1
  for (int n = 0; n < num_batches; ++n, batch = batch + 1 < num_batches ? batch + 1 : 0) {
    const int token = first_token + batch * batch_tokens;
    const auto has = [&](int i) { return i * token_step < chunk.count - token; };
    const uint32_t* address = id_address(ids, chunk.first + token, slot);
    std::array<uint2, kBatch> loaded;
    if (ids.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i, address += word_step)
        loaded[i] = ptx::load_words_if(has(i), id_words(ids) == 2, address);
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        loaded[i] = {!has(i) ? UINT32_MAX : kBatch == 1 ? own_id(params, shared, token, slot) : slot, 0};
    }
    const std::array<int, kBatch> experts = experts_of(params.call, params.spec.layout, loaded);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int own_token = token + i * token_step;
      visit(Pair{own_token * top_k + slot, own_token, experts[i], has(i)});
    }
  }
}

// For a chunk that every block reads twice. Each then has 8,192 loads in flight.
template <BlockShape kShape>
constexpr int kLongBatch = 8192 / kShape.math_threads();

// The sum of `own` over the math threads before this one.
template <BlockShape kShape>
__device__ uint32_t sum_of_earlier_threads(SharedState<kShape>& shared, uint32_t own) {
  const int lane = ptx::lane_idx(), warp_idx = ptx::warp_idx();
  uint32_t sum = own;
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const uint32_t below = __shfl_up_sync(ptx::kAllLanes, sum, distance);
    if (lane >= distance) sum += below;
  }
  if (lane == kWarpLanes - 1) shared.routing.warp_totals[warp_idx] = sum;
  MathBarrier<kShape>::sync();
  return sum - own +
         __reduce_add_sync(ptx::kAllLanes, lane < warp_idx ? shared.routing.warp_totals[lane] : 0);
}

// Fills shared.starts, and lets the scheduler begin.
template <int kBatch, BlockShape kShape>
__device__ void count_pairs(const LayerParams& params, SharedState<kShape>& shared, Span chunk) {
  constexpr int kThreadExperts = kMaxExperts / kShape.math_threads();
  static_assert(kThreadExperts * kShape.math_threads() == kMaxExperts);
  const int first_expert = kThreadExperts * ptx::thread_idx();
  auto& tallies = shared.routing.tallies;
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) tallies[first_expert + i] = 0;
  MathBarrier<kShape>::sync();
  for_each_pair<kBatch>(params, shared, chunk, [&](Pair pair) {
    ptx::count_if(pair.expert != kNoExpert, &tallies[0] + pair.expert);
  });
  MathBarrier<kShape>::sync();

  const int tile_tokens = params.plan.row_tile_tokens;
  std::array<uint32_t, kThreadExperts + 1> offsets{};
#pragma unroll
  for (int i = 0; i < kThreadExperts; ++i) {
    const int num_rows = tallies[first_expert + i];
    offsets[i + 1] =
        offsets[i] +
        (num_rows | static_cast<uint32_t>(quotient(num_rows + tile_tokens - 1, tile_tokens)) << 16);
  }
  const uint32_t start = sum_of_earlier_threads(shared, offsets.back());
#pragma unroll
  for (int i = 0; i <= kThreadExperts; ++i) {
    if (i < kThreadExperts || first_expert + i == kMaxExperts)
      shared.starts[first_expert + i] = __builtin_bit_cast(ExpertStart, start + offsets[i]);
  }
  arrive_as_warp(shared.counted);
  MathBarrier<kShape>::sync();
}

// The last expert whose start `has_begun`. A warp finds it in two steps of 32.
template <class Predicate, BlockShape kShape>
__device__ int last_expert(const SharedState<kShape>& shared, Predicate has_begun) {
  static_assert(kMaxExperts == kWarpLanes * kWarpLanes);
  const auto search = [&](int first_expert, int stride) {
    const uint32_t begun =
        __ballot_sync(ptx::kAllLanes, has_begun(shared.starts[first_expert + ptx::lane_idx() * stride]));
    return first_expert + (__popc(begun) - 1) * stride;
  };
  return search(search(0, kWarpLanes), 1);
}

template <BlockShape kShape>
__device__ int expert_of_row(const SharedState<kShape>& shared, int row) {
  return last_expert(shared, [&](const ExpertStart& start) { return start.row <= row; });
}

template <BlockShape kShape>
__device__ ExpertRoutes expert_of_row_tile(const SharedState<kShape>& shared, int row_tile_idx) {
  const int expert_idx =
      last_expert(shared, [&](const ExpertStart& start) { return start.row_tile <= row_tile_idx; });
  const ExpertStart start = shared.starts[expert_idx], end = shared.starts[expert_idx + 1];
  return {expert_idx, {start.row, end.row - start.row}, {start.row_tile, end.row_tile - start.row_tile}};
}

// Sorts all the pairs into this block's own tables. Blocks must agree, so an expert's rows go in the
// order of their pairs, whatever the order of the atomics.
template <BlockShape kShape>
__device__ void sort_in_block(const LayerParams& params, SharedState<kShape>& shared, Span chunk) {
  auto& [tallies, warp_totals, pair_of_row, slot_experts] = shared.routing;
  for_each_pair<1>(params, shared, chunk, [&](Pair pair) {
    if (pair.expert == kNoExpert) return;
    pair_of_row[shared.starts[pair.expert].row + atomicSub(&tallies[pair.expert], 1) - 1] = pair.idx;
  });
  MathBarrier<kShape>::sync();
  for_each_pair<1>(params, shared, chunk, [&](Pair pair) {
    if (!pair.exists) return;
    int row = kNoRow;
    if (pair.expert != kNoExpert) {
      const int first = shared.starts[pair.expert].row, end = shared.starts[pair.expert + 1].row;
      row = first;
#pragma unroll 2
      for (int other = first; other < end; ++other) row += pair_of_row[other] < pair.idx ? 1 : 0;
      shared.token_of_row[row] = pair.token;
    }
    shared.row_of_pair[pair.idx] = row;
  });
  SortedBarrier<kShape>::sync();
}

// A sort task: sorts the pairs of some experts into the workspace, and clears their row tiles' counters. The
// last clears the slabs' too. An expert's rows come in any order, which changes no bit of a result.
template <BlockShape kShape>
__device__ void sort(const LayerParams& params, SharedState<kShape>& shared, Span chunk, Span experts) {
  const int thread_idx = ptx::thread_idx();
  const Routes routes = routes_of(params, shared);
  auto& next_rows = shared.routing.tallies;
  MathBarrier<kShape>::sync();  // A slower warp may still be using the scratch.
#pragma unroll 1
  for (int expert = experts.first + thread_idx; expert < experts.end(); expert += kShape.math_threads()) {
    next_rows[expert] = shared.starts[expert].row;
  }
  const int end_row_tile = shared.starts[experts.end()].row_tile;
#pragma unroll 1
  for (int row_tile = shared.starts[experts.first].row_tile + thread_idx; row_tile < end_row_tile;
       row_tile += kShape.math_threads()) {
    params.row_tile_counters[row_tile] = 0;
  }
  MathBarrier<kShape>::sync();
  // Few of a warp's lanes find a pair at once, so they only note it, in the place of its token.
  const Span rows{shared.starts[experts.first].row,
                  shared.starts[experts.end()].row - shared.starts[experts.first].row};
  for_each_pair<kLongBatch<kShape>>(params, shared, chunk, [&](Pair pair) {
    // The first task takes those of no expert too.
    const int first = experts.first == 0 ? kNoExpert : experts.first;
    if (static_cast<unsigned>(pair.expert - first) >= experts.end() - first) return;
    if (pair.expert != kNoExpert) {
      routes.token_of_row[atomicAdd(&next_rows[pair.expert], 1)] = pair.idx;
    } else if (pair.exists) {
      routes.row_of_pair[pair.idx] = kNoRow;
    }
  });
  MathBarrier<kShape>::sync();
#pragma unroll 1
  for (int row = rows.first + thread_idx; row < rows.end(); row += kShape.math_threads()) {
    const int pair_idx = routes.token_of_row[row], token = quotient(pair_idx, params.call.top_k);
    routes.row_of_pair[pair_idx] = row;
    routes.token_of_row[row] = token;
    if (params.plan.adds_atomically)
      params.row_targets()[row] = {token, load_float(params.call.topk_weights, chunk.first + token,
                                                     pair_idx - token * params.call.top_k)};
  }
}

// The other half of a sort task, if FC2 adds to the output.
template <BlockShape kShape>
__device__ void clear_output(const LayerParams& params, Span chunk, Span tokens) {
#pragma unroll 1
  for (int token = tokens.first + ptx::warp_idx(); token < tokens.end(); token += kShape.math_warps) {
    auto* row = reinterpret_cast<uint4*>(params.gemms[1].output.rows.row(chunk.first + token));
    for (int idx = ptx::lane_idx(); idx < params.spec.layout.hidden / kLaneColumns; idx += kWarpLanes)
      row[idx] = {};
  }
}

}  // namespace moesaic::gpu
