// The FC1 and FC2 tasks: a tile of up to 16 strips of one expert, times one group of its rows.
// Weights are the MMA's A operand and tokens its N, so a tile costs what its tokens need.
#pragma once

#include <algorithm>
#include <array>

#include "common/integers.h"
#include "cuda/engines/operands.cuh"
#include "cuda/parts/block.cuh"
#include "cuda/parts/epilogue.cuh"
#include "cuda/parts/operand_rows.cuh"
#include "cuda/parts/split_k.cuh"

namespace moesaic::gpu {

template <class Weights, class Engine>
constexpr TileRules kRulesOf = tile_rules(Engine::kEngine, Weights::kPacking);

// Visits each of a tile's stages once it is full, with the atoms of the tile that it holds, and then frees
// it.
template <class Visitor>
__device__ void for_each_stage(const LayerParams& params, Block& block, const Task& task, Cursor& ring,
                               Visitor visit) {
  const int stage_atoms = ptx::uniform(task.stage.atoms);
  const int num_atoms = ptx::uniform(task.atoms.count);
  int atoms_left = num_atoms;
#pragma unroll 1
  do {
    auto& [full, empty] = block.stages[ring.idx()];
    full.wait(ring.parity());
    visit(block.stage(params.plan, ring.idx()),
          Span{num_atoms - atoms_left, std::min(stage_atoms, atoms_left)});
    arrive_as_warp(empty);
    ring.advance(params.plan.num_stages);
    atoms_left -= stage_atoms;
  } while (atoms_left > 0);
}

// Calls visit.operator()<num_octets>(), which is from kLow to kHigh.
template <int kLow, int kHigh, class Visitor>
__device__ void with_width(int num_octets, Visitor visit) {
  if constexpr (kLow == kHigh) {
    visit.template operator()<kLow>();
  } else if (constexpr int kMiddle = (kLow + kHigh) / 2; num_octets <= kMiddle) {
    with_width<kLow, kMiddle>(num_octets, visit);
  } else {
    with_width<kMiddle + 1, kHigh>(num_octets, visit);
  }
}

// For a warp in the first part of K. Worked out again, it holds no register through the main loop.
template <TileRules kRules>
__device__ StripLane strip_lane(const Task& tile) {
  const int warp_idx = ptx::warp_idx(), lane = ptx::lane_idx();
  if constexpr (!kRules.splits_tokens) return {warp_idx, warp_idx, lane, {0, tile.rows.count}};
  const auto [strip_idx, k_part, rows, has_work] = share_of<kRules>(tile, warp_idx);
  return {warp_idx, strip_idx, lane, {rows.first, std::min(rows.count, tile.rows.count - rows.first)}};
}

// The main loop is all that is compiled for each width.
template <class Weights, class Engine, int kMinOctets, int kMaxOctets, int kBatchOctets>
__device__ void multiply_within(const LayerParams& params, Block& block, const TaskSlot& slot, Cursor& ring,
                                WarpShare share, int num_octets) {
  using Atom = typename Weights::Atom;
  constexpr TileRules kRules = kRulesOf<Weights, Engine>;
  constexpr Operand kOperand = kRules.operand;
  constexpr bool kIsRowMajor = is_row_major(Weights::kPacking);
  const Task& task = slot.task;
  const StageShape shape = task.stage;
  const int lane = ptx::lane_idx(), num_strips = task.span.count;
  const int strip_offset =
      shape.weights_offset(kRules) + share.strip_idx * (kIsRowMajor ? 1 : shape.atoms) * kRules.atom_bytes;
  std::array<float, kMaxOctets * kOctetSums> sums{};
  with_width<kMinOctets, kMaxOctets>(num_octets, [&]<int kOctets> {
    for_each_stage(params, block, task, ring, [&](const std::byte* stage, Span atoms) {
      StageOperands<Weights> operands{
          .first_tokens = stage + share.token_rows.first * token_bytes(kOperand),
          // Read again from the task, this offset holds no register through the main loop.
          .first_token_scales = stage + task.stage.token_scales_offset(kRules, task.span.count) +
                                share.token_rows.first * sizeof(float),
          .token_atom_bytes = shape.token_atom_bytes(kOperand),
          .scale_atom_bytes = shape.scale_atom_bytes(kOperand),
          .atom_scales =
              reinterpret_cast<const AtomScales*>(stage + shape.atom_scales_offset(kRules, num_strips)) +
              share.strip_idx,
          .weights = reinterpret_cast<const Atom*>(stage + strip_offset),
          .num_strips = num_strips,
          .first_atom = share.k_part,
          .end_atom = atoms.count,
          .shape = shape,
          .lane = lane};
      if constexpr (takes_rounded_inputs(Weights::kPacking) &&
                    kOctets * kOctetTokens <= kMaxRoundingTileTokens) {
        if (params.plan.rounds_in_tiles) {
          const auto own = tile_operands<kOperand>(block, task);
          operands.first_tokens = own.values.data + atoms.first * own.atom_bytes;
          operands.first_token_scales = own.scales.data + atoms.first * own.scale_atom_bytes;
        }
      }
      Engine::template multiply<Weights, kOctets>(operands, sums.data());
    });
  });
  if constexpr (kRules.splits_k) join_k_parts(block, task, share, sums);
  if (share.k_part > 0) return;
  const float decode_factor = has_scale_bytes(kOperand) ? 1 : Weights::kDecodeFactor;
  store_strip<kBatchOctets>(params, block, slot, strip_lane<kRules>(task), decode_factor, sums);
}

// Narrow tiles are over so soon that clearing and passing a wide tile's accumulators would show.
template <class Weights, class Engine>
__device__ void multiply_tile(const LayerParams& params, Block& block, const TaskSlot& slot, Cursor& ring) {
  constexpr TileRules kRules = kRulesOf<Weights, Engine>;
  constexpr int kMaxOctets = kRules.warp_tokens / kOctetTokens, kNarrow = kMaxOctets > 8 ? 4 : 2;
  const int warp_idx = ptx::warp_idx();
  const WarpShare share = share_of<kRules>(slot.task, warp_idx);
  if (!ptx::uniform(share.has_work)) {
    for_each_stage(params, block, slot.task, ring, [](const std::byte*, Span) {});
    if constexpr (kRules.splits_k) sit_out_join(slot.task);
    return;
  }
  if (share.k_part == 0) fetch_row_terms(params, block, slot.task, warp_idx, share.strip_idx);
  const auto num_octets = ptx::uniform(ceil_div<unsigned>(share.token_rows.count, kOctetTokens));
  if (num_octets <= kNarrow) {
    multiply_within<Weights, Engine, 1, kNarrow, kNarrow>(params, block, slot, ring, share, num_octets);
  } else {
    multiply_within<Weights, Engine, kNarrow + 1, kMaxOctets, 2>(params, block, slot, ring, share,
                                                                 num_octets);
  }
}

}  // namespace moesaic::gpu
