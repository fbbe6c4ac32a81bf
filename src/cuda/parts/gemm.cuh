// The FC1 and FC2 tasks: a tile of up to 16 strips of one expert, times one group of its rows.
// Weights are the MMA's A operand and tokens its N, so a tile costs what its tokens need.
#pragma once

#include <algorithm>
#include <array>

#include "common/integers.h"
#include "cuda/engines/operands.cuh"
#include "cuda/parts/block.cuh"
#include "cuda/parts/epilogue.cuh"
#include "cuda/parts/split_k.cuh"

namespace moesaic::gpu {

template <class Weights, class Engine>
constexpr TileRules kRulesOf = tile_rules(Engine::kEngine, Weights::kPacking);

// Visits each of a tile's stages once it is full, with the number of atoms in it, and then frees it.
template <class Visitor>
__device__ void for_each_stage(const LayerParams& params, Block& block, const Task& task, Cursor& ring,
                               Visitor visit) {
  const int stage_atoms = ptx::uniform(task.stage.atoms);
  int atoms_left = ptx::uniform(task.atoms.count);
#pragma unroll 1
  do {
    auto& [full, empty] = block.stages[ring.idx()];
    full.wait(ring.parity());
    visit(block.stage(params.plan, ring.idx()), std::min(stage_atoms, atoms_left));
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

// The main loop is all that is compiled for each width.
template <class Weights, class Engine, int kMinOctets, int kMaxOctets, int kBatchOctets>
__device__ void multiply_within(const LayerParams& params, Block& block, const TaskSlot& slot, Cursor& ring,
                                WarpShare share, int num_octets) {
  using Atom = typename Weights::Atom;
  constexpr TileRules kRules = kRulesOf<Weights, Engine>;
  constexpr bool kIsRowMajor = is_row_major(Weights::kPacking);
  const Task& task = slot.task;
  const StageShape shape = task.stage;
  const int lane = ptx::lane_idx(), num_strips = task.span.count;
  const int strip_offset =
      shape.weights_offset() + share.strip_idx * (kIsRowMajor ? 1 : shape.atoms) * kRules.atom_bytes;
  std::array<float, kMaxOctets * kOctetSums> sums{};
  with_width<kMinOctets, kMaxOctets>(num_octets, [&]<int kOctets> {
    for_each_stage(params, block, task, ring, [&](const std::byte* stage, int num_atoms) {
      const StageOperands<Weights> operands{
          .tokens = stage,
          .token_scales = stage + shape.token_scales_offset(kRules, num_strips),
          .atom_scales =
              reinterpret_cast<const AtomScales*>(stage + shape.atom_scales_offset(kRules, num_strips)) +
              share.strip_idx,
          .weights = reinterpret_cast<const Atom*>(stage + strip_offset),
          .num_strips = num_strips,
          .first_atom = share.k_part,
          .end_atom = num_atoms,
          .shape = shape,
          .lane = lane};
      Engine::template multiply<Weights, kOctets>(operands, sums.data());
    });
  });
  if constexpr (kRules.splits_k) join_k_parts(block, task, share, sums);
  // Asked for again, these hold no register through the main loop. The first part of K has warp i on strip i.
  const StripLane own{ptx::warp_idx(), ptx::lane_idx()};
  if (share.k_part == 0) store_strip<kBatchOctets>(params, block, slot, own, Weights::kDecodeFactor, sums);
}

// Narrow tiles are over so soon that clearing and passing a wide tile's accumulators would show.
template <class Weights, class Engine>
__device__ void multiply_tile(const LayerParams& params, Block& block, const TaskSlot& slot, Cursor& ring) {
  constexpr TileRules kRules = kRulesOf<Weights, Engine>;
  constexpr int kMaxOctets = kRules.max_tokens / kOctetTokens, kNarrow = kMaxOctets > 8 ? 4 : 2;
  const WarpShare share = share_of<kRules>(slot.task, ptx::warp_idx());
  if (!ptx::uniform(share.has_work)) {
    for_each_stage(params, block, slot.task, ring, [](const std::byte*, int) {});
    if constexpr (kRules.splits_k) sit_out_join(slot.task);
    return;
  }
  if (share.k_part == 0) fetch_row_terms(params, block, slot.task, share.strip_idx);
  const auto num_octets = ptx::uniform(ceil_div<unsigned>(slot.task.stage.token_rows, kOctetTokens));
  if (num_octets <= kNarrow) {
    multiply_within<Weights, Engine, 1, kNarrow, kNarrow>(params, block, slot, ring, share, num_octets);
  } else {
    multiply_within<Weights, Engine, kNarrow + 1, kMaxOctets, 2>(params, block, slot, ring, share,
                                                                 num_octets);
  }
}

}  // namespace moesaic::gpu
