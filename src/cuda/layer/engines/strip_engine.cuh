// The engines in which each math warp takes one strip of a tile, or two. They differ only in their main
// loops. Weights are the MMA's A operand and tokens its N, so a tile costs what its tokens need.
#pragma once

#include <algorithm>
#include <array>

#include "common/integers.h"
#include "cuda/layer/engines/by_blocks.cuh"
#include "cuda/layer/engines/engine.cuh"
#include "cuda/layer/engines/operands.cuh"
#include "cuda/layer/engines/split_k.cuh"
#include "cuda/layer/epilogue/round_results.cuh"
#include "cuda/layer/epilogue/store_strip.cuh"
#include "cuda/layer/loaders/tokens_bulk.cuh"
#include "cuda/layer/loaders/tokens_gather.cuh"
#include "cuda/layer/loaders/weights.cuh"
#include "cuda/layer/loaders/weights_by_lanes.cuh"
#include "cuda/layer/rows/operand_rows.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/chip.cuh"

namespace moesaic::gpu {

// Calls visit.operator()<num_octets>(), which is one of the loops' widths from kLow to kHigh.
template <TileRules kRules, int kLow, int kHigh, class Visitor>
__device__ void with_width(int num_octets, Visitor visit) {
  constexpr int kFirst = kRules.loop_octets(kLow), kHalf = (kFirst + kHigh) / 2;
  if constexpr (kFirst == kHigh) {
    visit.template operator()<kHigh>();
  } else if (constexpr int kMiddle = kRules.loop_octets(kHalf) == kHalf ? kHalf : kHalf - 1;
             num_octets <= kMiddle) {
    with_width<kRules, kFirst, kMiddle>(num_octets, visit);
  } else {
    with_width<kRules, kMiddle + 1, kHigh>(num_octets, visit);
  }
}

// For a warp in the first part of K. Worked out again, it holds no register through the main loop.
template <TileRules kRules>
__device__ StripLane strip_lane(const Task& tile, int own_strip) {
  const int warp_idx = ptx::warp_idx(), lane = ptx::lane_idx();
  if constexpr (!kRules.splits_tokens) {
    const int strip_idx = warp_idx * kRules.warp_strips + own_strip;
    return {strip_idx, strip_idx, lane, {0, tile.rows.count}};
  }
  const auto [strip_idx, k_part, rows, has_work] = share_of<kRules>(tile, warp_idx);
  return {warp_idx, strip_idx, lane, {rows.first, std::min(rows.count, tile.rows.count - rows.first)}};
}

// The main loop is all that is compiled for each width.
template <class Weights, class Loop, int kMinOctets, int kMaxOctets, int kBatchOctets, BlockShape kShape>
__device__ void multiply_within(const LayerParams& params, SharedState<kShape>& shared, const TaskSlot& slot,
                                Cursor& ring, WarpShare share, int num_octets) {
  using Atom = typename Weights::Atom;
  constexpr TileRules kRules = kRulesOf<Weights, Loop>;
  constexpr Operand kOperand = kRules.operand;
  constexpr bool kIsRowMajor = is_row_major(Weights::kPacking);
  const Task& task = slot.task;
  const StageShape shape = task.stage;
  const int lane = ptx::lane_idx(), num_strips = shape.strips;
  const int strip_offset =
      shape.weights_offset(kRules) + share.strip_idx * (kIsRowMajor ? 1 : shape.atoms) * kRules.atom_bytes;
  // Read again from the task, this offset holds no register through the main loop. But the widest
  // block-scaled loops would then spill.
  constexpr bool kHoldsScalesOffset = has_scale_bytes(kOperand);
  const int scales_offset = kHoldsScalesOffset ? ptx::uniform(shape.token_scales_offset(kRules)) : 0;
  WarpSums<kRules.warp_strips, kMaxOctets * kOctetSums> sums{};
  const auto for_each_stages_operands = [&]<int kOctets>(auto multiply) {
    // Without uniform(), the compiler keeps this flag in a register through all the tasks, and spills it.
    const bool has_own_tokens = takes_rounded_inputs(Weights::kPacking) &&
                                kOctets * kOctetTokens <= kMaxRoundingTileTokens &&
                                ptx::uniform(params.plan.rounds_in_tiles);
    for_each_stage(params, shared, task, ring, [&](const std::byte* stage, Span atoms) {
      StageOperands<Weights> operands{
          .first_tokens = stage + share.token_rows.first * token_bytes(kOperand),
          .first_token_scales =
              stage + (kHoldsScalesOffset ? scales_offset : task.stage.token_scales_offset(kRules)) +
              share.token_rows.first * sizeof(float),
          .token_atom_bytes = shape.token_atom_bytes(kOperand),
          .scale_atom_bytes = shape.scale_atom_bytes(kOperand),
          .atom_scales =
              reinterpret_cast<const AtomScales*>(stage + shape.atom_scales_offset(kRules)) + share.strip_idx,
          .weights = reinterpret_cast<const Atom*>(stage + strip_offset),
          .num_strips = num_strips,
          .first_atom = share.k_part,
          .end_atom = atoms.count,
          .shape = shape,
          .lane = lane,
          .is_last = atoms.end() == task.atoms.count};
      if (has_own_tokens) {
        const auto own = tile_operands<kOperand>(shared, task);
        operands.first_tokens = own.values.data + atoms.first * own.atom_bytes;
        operands.first_token_scales = own.scales.data + atoms.first * own.scale_atom_bytes;
      }
      multiply(operands);
    });
  };
  constexpr bool kIsAlwaysByBlocks = has_fp8_operands(Weights::kPacking) && !ptx::kConvertsFp8;
  if (kIsAlwaysByBlocks || (decodes_to_fp8(Weights::kPacking) && is_irregular(shared, slot, ring))) {
    if constexpr (kIsAlwaysByBlocks || decodes_to_fp8(Weights::kPacking)) {
      for_each_stages_operands.template operator()<kMinOctets>([&](const StageOperands<Weights>& operands) {
#pragma unroll
        for (int strip = 0; strip < kRules.warp_strips; ++strip)
          multiply_by_blocks<Weights, kMaxOctets>(operands.of_strip(strip), num_octets, sums[strip].data());
      });
    }
  } else if constexpr (!kIsAlwaysByBlocks) {
    with_width<kRules, kMinOctets, kMaxOctets>(num_octets, [&]<int kOctets> {
      for_each_stages_operands.template operator()<kOctets>([&](const StageOperands<Weights>& operands) {
        Loop::template multiply<Weights, kOctets>(operands, sums);
      });
    });
  }
  if constexpr (kRules.may_split_k()) join_k_parts<kRules>(shared, task, share, sums);
  if (share.k_part > 0) return;
  const float decode_factor = has_scale_bytes(kOperand) ? 1 : Weights::kDecodeFactor;
  // Registers cannot be indexed, so a second strip's sums take the place of the first's.
#pragma unroll 1
  for (int strip = 0; strip < kRules.warp_strips; ++strip, sums.front() = sums.back()) {
    store_strip<kBatchOctets, kRules.may_round_in_epilogue>(
        params, shared, slot, strip_lane<kRules>(task, strip), decode_factor, sums.front());
  }
}

// Narrow tiles are over so soon that clearing and passing a wide tile's accumulators would show.
template <class Weights, class Loop, BlockShape kShape>
__device__ void multiply_tile(const LayerParams& params, SharedState<kShape>& shared, const TaskSlot& slot,
                              Cursor& ring) {
  constexpr TileRules kRules = kRulesOf<Weights, Loop>;
  constexpr int kMaxOctets = kRules.warp_tokens / kOctetTokens, kNarrow = kMaxOctets > 8 ? 4 : 2;
  const int warp_idx = ptx::warp_idx();
  const WarpShare share = share_of<kRules>(slot.task, warp_idx);
  if (!ptx::uniform(share.has_work)) {
    for_each_stage(params, shared, slot.task, ring, [](const std::byte*, Span) {});
    if constexpr (kRules.may_split_k()) sit_out_join<kShape>(slot.task);
    return;
  }
#pragma unroll
  for (int strip = 0; strip < kRules.warp_strips && share.k_part == 0; ++strip)
    fetch_row_terms(params, shared, slot.task, warp_idx * kRules.warp_strips + strip,
                    share.strip_idx + strip);
  const auto num_octets = ptx::uniform(ceil_div<unsigned>(share.token_rows.count, kOctetTokens));
  if (num_octets <= kNarrow) {
    multiply_within<Weights, Loop, 1, kNarrow, kNarrow>(params, shared, slot, ring, share, num_octets);
  } else {
    multiply_within<Weights, Loop, kNarrow + 1, kMaxOctets, 2>(params, shared, slot, ring, share, num_octets);
  }
}

// A Loop has multiply<Weights, kOctets>(operands, sums), for one stage.
template <class Loop>
struct StripEngine {
  static constexpr Engine kEngine = Loop::kEngine;
  static constexpr bool kIsCompiled = Loop::kIsCompiled;
  using Shared = SharedState<kShapeOf<Loop>>;

  template <class Weights, class Action>
  static __device__ void load_weights(const LayerParams& params, Shared& shared, const Task& tile,
                                      TaskSlot& slot, WeightCursor& ring, Action before_last_stage) {
    if constexpr (ptx::kIsBeforeHopper) {
      stream_weights_by_lanes<kRulesOf<Weights, Loop>>(params, shared, tile, slot, ring, before_last_stage);
    } else {
      stream_weights<kRulesOf<Weights, Loop>>(params, shared, tile, slot, ring, before_last_stage);
    }
  }

  template <class Weights>
  static __device__ void load_tokens(const LayerParams& params, Shared& shared, const TaskSlot& slot,
                                     Cursor& ring) {
    if constexpr (kRulesOf<Weights, Loop>.may_copy_tokens_in_bulk) {
      if (params.plan.copies_tokens_in_bulk)
        return copy_tokens<kRulesOf<Weights, Loop>>(params, shared, slot.task, ring);
    }
    gather_tokens<kRulesOf<Weights, Loop>>(params, shared, slot, ring);
  }

  template <class Weights>
  static __device__ __forceinline__ void run_tile(const LayerParams& params, Shared& shared,
                                                  const TaskSlot& slot, Cursor& ring) {
    constexpr bool kMayRound = kRulesOf<Weights, Loop>.may_round_in_epilogue;
    const auto rounds = [&] {
      return params.plan.rounds_in_epilogue && ptx::uniform(slot.task.kind) == TaskKind::kFc1;
    };
    // A slower warp may still be rounding the last tile's results.
    if (kMayRound && rounds()) MathBarrier<kShapeOf<Loop>>::sync();
    multiply_tile<Weights, Loop>(params, shared, slot, ring);
    if (kMayRound && rounds()) round_results<Weights, kRulesOf<Weights, Loop>.operand>(params, shared, slot);
  }
};

}  // namespace moesaic::gpu
