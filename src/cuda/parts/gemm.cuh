// The FC1 and FC2 tasks: a tile of up to 16 strips of one expert, times one group of its rows.
// Weights are the MMA's A operand and tokens its N, so a tile costs what its tokens need.
#pragma once

#include <algorithm>
#include <array>

#include "common/integers.h"
#include "cuda/engines/operands.cuh"
#include "cuda/parts/block.cuh"
#include "cuda/parts/finish.cuh"

namespace moesaic::gpu {

// Visits each of a tile's stages once it is full, with the number of atoms in it, and then frees it.
template <class Visitor>
__device__ void for_each_stage(const LayerParams& params, Block& block, const Task& task, Cursor& ring,
                               Visitor visit) {
  const int stage_atoms = ptx::uniform(task.stage.atoms);
  int atoms_left = ptx::uniform(params.gemm(task.kind).num_atoms);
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
template <class Format, class Engine, int kMinOctets, int kMaxOctets>
__device__ void multiply_within(const LayerParams& params, Block& block, const TaskSlot& slot, Cursor& ring,
                                WarpShare share, int num_octets) {
  using Atom = typename Format::Atom;
  const Task& task = slot.task;
  const StageShape shape = task.stage;
  const int lane = ptx::lane_idx(), weights_offset = shape.weights_offset(share.strip_idx, sizeof(Atom));
  std::array<float, kMaxOctets * kOctetSums> sums{};
  with_width<kMinOctets, kMaxOctets>(num_octets, [&]<int kOctets> {
    for_each_stage(params, block, task, ring, [&](const std::byte* stage, int num_atoms) {
      const StageOperands<Format> operands{.weights = reinterpret_cast<const Atom*>(stage + weights_offset),
                                           .tokens = stage,
                                           .first_atom = share.k_part,
                                           .end_atom = num_atoms,
                                           .shape = shape,
                                           .lane = lane};
      Engine::template multiply<Format, kOctets>(operands, sums.data());
    });
  });
  if constexpr (Engine::kRules.splits_k) join_k_parts(block, task, share, sums);
  if (share.k_part == 0) finish_strip<Format>(params, slot, share.strip_idx, sums);
}

// Narrow tiles are over so soon that clearing and passing a wide tile's accumulators would show.
template <class Format, class Engine>
__device__ void multiply_tile(const LayerParams& params, Block& block, const TaskSlot& slot, Cursor& ring) {
  constexpr int kMaxOctets = Engine::kRules.max_tokens / kOctetTokens, kMaxNarrowOctets = kMaxOctets / 4;
  const WarpShare share = share_of<Engine::kRules>(slot.task, ptx::warp_idx());
  const int num_octets = ptx::uniform(ceil_div<unsigned>(slot.task.stage.token_rows, kOctetTokens));
  if (!ptx::uniform(share.has_work)) {
    for_each_stage(params, block, slot.task, ring, [](const std::byte*, int) {});
    if constexpr (Engine::kRules.splits_k) sit_out_join(slot.task);
  } else if (num_octets <= kMaxNarrowOctets) {
    multiply_within<Format, Engine, 1, kMaxNarrowOctets>(params, block, slot, ring, share, num_octets);
  } else {
    multiply_within<Format, Engine, kMaxNarrowOctets + 1, kMaxOctets>(params, block, slot, ring, share,
                                                                      num_octets);
  }
}

}  // namespace moesaic::gpu
