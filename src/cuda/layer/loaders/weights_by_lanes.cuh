// What weights.cuh does, for chips that have no bulk copy: each of the scheduler warp's lanes copies 16 bytes
// at a time. A stage comes out the same.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/layer/loaders/row_major.cuh"
#include "cuda/layer/loaders/weights.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/copy.cuh"

namespace moesaic::gpu {

// A stage's packed weights are a run of bytes for each strip. Where strips are few, runs are cut into parts,
// so that there are up to sixteen, and half of the warp copies each.
//
// A copy holds its address's registers until it has left a queue that the math warps keep full. So every part
// has registers of its own, and its vectors lie at constant offsets from them.
template <TileRules kRules>
class PackedRuns {
 public:
  __device__ PackedRuns(const LayerParams& params, const Task& task) {
    const int lane = ptx::lane_idx(), num_strips = task.span.count;
    const int strip_bytes = params.gemm(task.kind).layout.num_atoms * kRules.atom_bytes,
              run_bytes = task.stage.atoms * kRules.atom_bytes,
              run_parts = quotient(kMaxTileStrips, num_strips);
    part_bytes_ = round_up<unsigned>(quotient(run_bytes + run_parts - 1, run_parts), kLineBytes / 2);
    lane_offset_ = lane % kHalfLanes * kVectorBytes;
    const std::byte* first = atom_of<kRules>(params, task, task.atoms.first);
    static_assert(kRules.strip_multiple == 2);
#pragma unroll
    for (int i = 0, strip = lane / kHalfLanes, offset = lane_offset_; i < kHalfParts; ++i) {
      parts_[i] = {first + (strip * strip_bytes + offset), strip * run_bytes + offset, offset};
      strip += 2;
      if (strip >= num_strips) strip -= num_strips, offset += part_bytes_;
    }
  }

  // The next stage's. Runs are shorter in a tile's last.
  __device__ void copy(uint32_t to, Span atoms) {
    const int run_bytes = atoms.count * kRules.atom_bytes, most_bytes = std::min(part_bytes_, run_bytes);
#pragma unroll 1
    for (int done = 0; done < most_bytes; done += kBatchBytes) {
      std::array<Copy, kHalfParts> copies;
#pragma unroll
      for (int i = 0; i < kHalfParts; ++i) {
        const auto [from, part_to, offset] = parts_[i];
        copies[i] = {from + (first_byte_ + done), to + part_to + done,
                     std::min(part_bytes_ - lane_offset_, run_bytes - offset) - done};
      }
      copy_from<0>(copies, most_bytes - done);
    }
    first_byte_ += run_bytes;
  }

 private:
  static constexpr int kHalfLanes = kWarpLanes / 2, kHalfParts = kMaxTileStrips / 2;
  static constexpr int kHalfBytes = kHalfLanes * kVectorBytes,
                       kBatchBytes = round_up(2 * kRules.atom_bytes, kHalfBytes);

  // Of the lane's first vector.
  struct Part {
    const std::byte* from;
    int to, offset;  // Within the stage's weights, and within the run.
  };

  struct Copy {
    const std::byte* from;
    uint32_t to;
    int bytes_left;
  };

  template <int kOffset>
  static __device__ __forceinline__ void copy_from(const std::array<Copy, kHalfParts>& copies,
                                                   int most_bytes) {
#pragma unroll
    for (int i = 0; i < kHalfParts; ++i)
      ptx::stream_16_bytes<kOffset>(copies[i].to, copies[i].from, kOffset < copies[i].bytes_left);
    if constexpr (constexpr int kNext = kOffset + kHalfBytes; kNext < kBatchBytes) {
      if (kNext < most_bytes) copy_from<kNext>(copies, most_bytes);
    }
  }

  std::array<Part, kHalfParts> parts_;
  int part_bytes_, lane_offset_;
  unsigned first_byte_ = 0;
};

// The same for 16-bit weights.
template <TileRules kRules>
class RowMajorRuns {
 public:
  __device__ RowMajorRuns(const LayerParams& params, const Task& task)
      : matrix_(row_major_matrix(params.call, params.spec.layout, params.gemm(task.kind).layout,
                                 task.expert_idx)),
        strips_(task.span) {}

  __device__ void copy(uint32_t to, Span atoms) const {
#pragma unroll 1
    for (int atom = atoms.first; atom < atoms.end(); ++atom, to += strips_.count * kRules.atom_bytes)
      matrix_.copy_atoms(to, strips_, atom);
  }

 private:
  RowMajorMatrix matrix_;
  Span strips_;
};

template <TileRules kRules>
__device__ void copy_atom_scales_by_lanes(const LayerParams& params, const Task& task, Span atoms,
                                          std::byte* to) {
  static_assert(sizeof(AtomScales) == kVectorBytes);
  const int lane = ptx::lane_idx(), strip = lane % kMaxTileStrips;
  const GemmLayout& gemm = params.gemm(task.kind).layout;
#pragma unroll 1
  for (int atom = lane / kMaxTileStrips; atom < atoms.count; atom += kWarpLanes / kMaxTileStrips) {
    ptx::copy_16_bytes(
        to + (atom * task.stage.strips + strip) * sizeof(AtomScales),
        params.expert(task.expert_idx) + gemm.atom_scale_offset(task.span.first + strip, atoms.first + atom),
        strip < task.span.count, false);
  }
  __syncwarp();
}

template <TileRules kRules, class Action, BlockShape kShape>
__device__ void stream_weights_by_lanes(const LayerParams& params, SharedState<kShape>& shared,
                                        const Task& task, TaskSlot& slot, Cursor& ring,
                                        Action before_last_stage) {
  const bool has_one_stage = task.stage.atoms == task.atoms.count;
  if (has_one_stage) before_last_stage();
  const int offset = ptx::lane_idx() * kVectorBytes;
  ptx::copy_16_bytes(reinterpret_cast<std::byte*>(&slot.scales) + offset,
                     params.expert(task.expert_idx) + offset, offset < sizeof(slot.scales), false);
  std::conditional_t<is_row_major(kRules.packing), RowMajorRuns<kRules>, PackedRuns<kRules>> runs(params,
                                                                                                  task);
#pragma unroll 1
  for (int atom = task.atoms.first; atom < task.atoms.end(); atom += task.stage.atoms) {
    auto& [full, empty] = shared.stages[ring.idx()];
    const Span atoms{atom, std::min(task.stage.atoms, task.atoms.end() - atom)};
    empty.wait(ring.previous_parity());
    if (!has_one_stage && atoms.end() == task.atoms.end()) before_last_stage();
    std::byte* stage = shared.stage(params.plan, ring.idx());
    runs.copy(ptx::shared_address(stage + task.stage.weights_offset(kRules)), atoms);
    if constexpr (has_atom_scales(kRules.packing))
      copy_atom_scales_by_lanes<kRules>(params, task, atoms, stage + task.stage.atom_scales_offset(kRules));
    full.arrive_after_copies();
    ring.advance(params.plan.num_stages);
  }
}

}  // namespace moesaic::gpu
