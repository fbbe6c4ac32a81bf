// The scheduler warp's other job: streams a tile's weights into the ring of stages by bulk copy.
// It never waits for data, only for room.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/tensor_map.h"
#include "format/packings.h"

namespace moesaic::gpu {

struct StageCopy {
  std::byte* to;
  Span atoms;
  ptx::Barrier& landed;
  ptx::L2Policy policy;
};

// Of packed weights: where an atom of the tile's first strip lies.
template <TileRules kRules>
__device__ const std::byte* atom_of(const LayerParams& params, const Task& task, int atom) {
  return params.expert(task.expert_idx) +
         params.gemm(task.kind).layout.atom_offset(task.span.first, atom, kRules.atom_bytes);
}

// Returns false if the stage has another shape than the plan's boxes.
template <TileRules kRules>
__device__ bool copy_as_boxes(const LayerParams& params, const Task& task, const StageCopy& copy) {
  const int gemm_idx = LayerParams::gemm_idx(task.kind);
  const auto [strips, atoms] = params.plan.weight_boxes[gemm_idx];
  if (task.span.count != strips || (!kRules.has_weights_by_descriptor && copy.atoms.count != atoms))
    return false;
#pragma unroll 1
  for (int atom = 0; atom < copy.atoms.count; atom += atoms) {
    const int3 place{(copy.atoms.first + atom) * (kRules.atom_bytes / kStripMapElementBytes), task.span.first,
                     params.call.row_of(task.expert_idx)};
    ptx::copy_box(copy.to + atom * strips * kRules.atom_bytes, params.weight_map(task), place, copy.landed,
                  copy.policy);
  }
  return true;
}

// A copy for each strip, unless the stage holds all of K: then the strips are one run of bytes.
template <TileRules kRules>
__device__ void copy_packed(const LayerParams& params, const Task& task, const StageCopy& copy) {
  const GemmLayout& gemm = params.gemm(task.kind).layout;
  const bool is_one_run = copy.atoms.count == gemm.num_atoms;
  const int bytes = (is_one_run ? task.span.count : 1) * copy.atoms.count * kRules.atom_bytes;
  const std::byte* from = atom_of<kRules>(params, task, copy.atoms.first);
  std::byte* to = copy.to;
#pragma unroll 8
  for (int copies_left = is_one_run ? 1 : task.span.count; copies_left > 0; --copies_left) {
    ptx::copy_bulk(to, from, bytes, copy.landed, copy.policy);
    to += task.stage.atoms * kRules.atom_bytes, from += gemm.num_atoms * kRules.atom_bytes;
  }
}

// A descriptor needs all the strips of an atom together.
template <TileRules kRules>
__device__ void copy_by_atoms(const LayerParams& params, const Task& task, const StageCopy& copy) {
  const GemmLayout& gemm = params.gemm(task.kind).layout;
  const int num_strips = task.span.count, strip_bytes = gemm.num_atoms * kRules.atom_bytes;
  const std::byte* first = atom_of<kRules>(params, task, copy.atoms.first);
#pragma unroll 1
  for (int atom = 0; atom < copy.atoms.count; ++atom) {
    const std::byte* from = first + atom * kRules.atom_bytes;
    std::byte* to = copy.to + atom * task.stage.strips * kRules.atom_bytes;
#pragma unroll 4
    for (int strip = 0; strip < num_strips; ++strip, to += kRules.atom_bytes, from += strip_bytes)
      ptx::copy_bulk(to, from, kRules.atom_bytes, copy.landed, copy.policy);
  }
}

template <TileRules kRules>
__device__ void copy_atom_scales(const LayerParams& params, const Task& task, const StageCopy& copy) {
  const GemmLayout& gemm = params.gemm(task.kind).layout;
  std::byte* to = copy.to + task.stage.atoms * task.stage.strips * kRules.atom_bytes;
  const std::byte* from =
      params.expert(task.expert_idx) + gemm.atom_scale_offset(task.span.first, copy.atoms.first);
#pragma unroll 1
  for (int copies_left = copy.atoms.count; copies_left > 0; --copies_left) {
    ptx::copy_bulk(to, from, task.span.count * sizeof(AtomScales), copy.landed, ptx::l2_policy(false));
    to += task.stage.strips * sizeof(AtomScales), from += gemm.num_strips * sizeof(AtomScales);
  }
}

template <TileRules kRules>
__device__ void copy_row_major(const LayerParams& params, const Task& task, const StageCopy& copy) {
  const CUtensorMap& map = params.weight_map(task);
  std::byte* to = copy.to;
  int3 place{copy.atoms.first * kAtomK, task.span.first * kStripRows, params.call.row_of(task.expert_idx)};
#pragma unroll 8
  for (int boxes_left = copy.atoms.count * task.span.count / kRules.strip_multiple; boxes_left > 0;
       --boxes_left) {
    ptx::copy_box(to, map, place, copy.landed, copy.policy);
    to += kRules.strip_multiple * kRules.atom_bytes;
    place.y += kRules.strip_multiple * kStripRows;
    if (place.y == task.span.end() * kStripRows) place.x += kAtomK, place.y = task.span.first * kStripRows;
  }
}

// What a linear layer's tile can do while an earlier kernel may still be writing its weights.
template <TileRules kRules>
__device__ void prefetch_strips(const LayerParams& params, const Task& task) {
  const int lane = ptx::lane_idx();
  if (lane == 0 &&
      (std::bool_constant<is_row_major(kRules.packing)>() || params.plan.weight_boxes[0].strips > 0))
    ptx::prefetch_map(params.weight_map(task));
  if (is_row_major(kRules.packing) || lane >= task.span.count) return;
  const int num_atoms = std::min(
      quotient(params.plan.prefetch_bytes, task.span.count * kRules.atom_bytes) + 1, task.atoms.count);
  ptx::prefetch_to_l2(atom_of<kRules>(params, task, task.atoms.first) +
                          lane * params.gemms[0].layout.num_atoms * kRules.atom_bytes,
                      num_atoms * kRules.atom_bytes);
}

// Calls before_last_stage() once the ring has room for that stage, or at once if it is the only one.
template <TileRules kRules, class Action, BlockShape kShape>
__device__ void stream_weights(const LayerParams& params, SharedState<kShape>& shared, const Task& task,
                               TaskSlot& slot, WeightCursor& ring, Action before_last_stage) {
  if (starts_early(params)) {
    prefetch_strips<kRules>(params, task);
    ptx::wait_for_earlier_kernels();
  }
  const bool has_one_stage = task.stage.atoms == task.atoms.count;
  if (has_one_stage) before_last_stage();
  const ptx::L2Policy policy = ptx::l2_policy(task.is_only_row_tile);
  // Where another tile's tokens came by ordinary copies, a fence must order those with ours. It takes
  // hundreds of cycles.
  const int end_of_first_lap =
      params.plan.rounds_in_tiles ? 0 : task.atoms.first + params.plan.num_stages * task.stage.atoms;
#pragma unroll 1
  for (int atom = task.atoms.first; atom < task.atoms.end(); atom += task.stage.atoms) {
    auto& [full, empty] = shared.stages[ring.idx()];
    const StageCopy copy{.to = shared.stage(params.plan, ring.idx()) + task.stage.weights_offset(kRules),
                         .atoms = {atom, std::min(task.stage.atoms, task.atoms.end() - atom)},
                         .landed = full,
                         .policy = policy};
    empty.wait(ring.previous_parity());
    if (!has_one_stage && copy.atoms.end() == task.atoms.end()) before_last_stage();
    if (ptx::elect_one()) {
      if (ring.has_lapped() && atom < end_of_first_lap) ptx::fence_async_proxy();
      const int scale_bytes = atom == task.atoms.first ? sizeof(slot.scales) : 0;
      constexpr int kAtomBytes =
          kRules.atom_bytes + (has_atom_scales(kRules.packing) ? sizeof(AtomScales) : 0);
      full.arrive_expecting(task.span.count * copy.atoms.count * kAtomBytes + scale_bytes);
      if (scale_bytes > 0) {
        ptx::copy_bulk(&slot.scales, params.expert(task.expert_idx), scale_bytes, full,
                       ptx::l2_policy(false));
      }
      if constexpr (is_row_major(kRules.packing)) {
        copy_row_major<kRules>(params, task, copy);
      } else if (!copy_as_boxes<kRules>(params, task, copy)) {
        kRules.has_weights_by_descriptor ? copy_by_atoms<kRules>(params, task, copy)
                                         : copy_packed<kRules>(params, task, copy);
      }
      if constexpr (has_atom_scales(kRules.packing)) copy_atom_scales<kRules>(params, task, copy);
    }
    __syncwarp();
    ring.advance(params.plan.num_stages);
  }
}

}  // namespace moesaic::gpu
