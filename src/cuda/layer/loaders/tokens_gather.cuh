// The token loaders gather a tile's rows of a GEMM's input into the ring of stages.
// A bulk copy can neither gather nor swizzle rows, so each lane copies 16 bytes at a time.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "cuda/layer/engines/operands.cuh"
#include "cuda/layer/roles/dependencies.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/layer/tasks/sort.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"

namespace moesaic::gpu {

// The loaders form teams, and a team copies one atom's K of one row at a time, a vector to a thread.
constexpr int num_teams(BlockShape shape, Operand operand) {
  return shape.token_threads() * kVectorBytes / token_bytes(operand);
}

// Each team has a row in every pass; where there are few rows, teams share one and take turns along K.
// Rows past the tile's last are left as they are: their columns of the MMA are never stored.
template <TileRules kRules, int kPasses, BlockShape kShape>
__device__ void gather_rows(const LayerParams& params, SharedState<kShape>& shared, const Task& task,
                            Cursor& ring) {
  constexpr int kTokenBytes = token_bytes(kRules.operand), kTeams = num_teams(kShape, kRules.operand),
                kTeamThreads = kShape.token_threads() / kTeams;
  constexpr int kTeamBits = std::countr_zero(unsigned{kTeams});
  const int loader_idx = ptx::thread_idx() % kShape.token_threads();
  const int team_idx = loader_idx / kTeamThreads, vector_idx = loader_idx % kTeamThreads;
  const Span rows = task.rows, atoms = task.atoms;
  const StageShape shape = task.stage;
  const int row_bits = kPasses == 1 ? 32 - __clz(rows.count - 1) : kTeamBits;
  const int first_row = team_idx & ((1 << row_bits) - 1);
  const int first_atom = team_idx >> row_bits, atom_step = kTeams >> row_bits;
  const auto has_row = [&](int pass) { return first_row + pass * kTeams < rows.count; };

  const GemmInput& input = params.gemm(task.kind).input;
  const uint16_t* token_of_row = routes_of(params, shared).token_of_row;
  const auto source_row = [&](int tile_row) {
    const int row = rows.first + tile_row;
    return input.is_by_token && tile_row < rows.count ? token_of_row[row] : row;
  };
  const Rows vectors{input.values.row(input.is_batch ? task.chunk.first : 0) + vector_idx * kVectorBytes,
                     input.values.row_bytes};
  // Row numbers would take half the registers, but a product for each copy costs prefill 5 to 10% on an H100.
  std::array<const std::byte*, kPasses> sources;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass)
    sources[pass] = vectors.row(source_row(first_row + pass * kTeams));
  const int end_offset = input.valid_bytes - vector_idx * kVectorBytes;

  // The threads of a team also take turns at its rows' scales, a pass each.
  constexpr int kScaleRows = has_scales(kRules.operand) ? ceil_div(kPasses, kTeamThreads) : 0;
  const int first_scale_row = first_row + vector_idx * kTeams;
  std::array<const float*, kScaleRows> scales;
#pragma unroll
  for (int i = 0; i < kScaleRows; ++i)
    scales[i] = reinterpret_cast<const float*>(
        input.scales.row(source_row(first_scale_row + i * kShape.token_threads())));
  const int scales_offset =
      shape.token_scales_offset(kRules) + scale_slot(kRules.operand, first_scale_row) * sizeof(float);

  if (starts_early(params)) ptx::wait_for_earlier_kernels();
  if (task.kind == TaskKind::kFc2)
    wait_for_row_tile(params, task);  // Last, so that the loads follow at once.
#pragma unroll 1
  for (int stage_atom = atoms.first; stage_atom < atoms.end(); stage_atom += shape.atoms) {
    auto& [full, empty] = shared.stages[ring.idx()];
    std::byte* stage = shared.stage(params.plan, ring.idx());
    const int num_atoms = std::min(shape.atoms, atoms.end() - stage_atom);
    empty.wait(ring.previous_parity());
#pragma unroll 1
    for (int atom = first_atom; atom < num_atoms; atom += atom_step) {
      const uint32_t offset = (stage_atom + atom) * kTokenBytes;
      std::byte* to = stage + swizzled_offset(first_row, vector_idx, kTokenBytes) +
                      atom * shape.token_atom_bytes(kRules.operand);
      // Past the end of K the weights are zero, but zero times NaN is not.
      const bool is_padding = static_cast<int>(offset) >= end_offset;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        ptx::copy_16_bytes(to + pass * kTeams * kTokenBytes, sources[pass] + offset, has_row(pass),
                           is_padding);
      }
#pragma unroll
      for (int i = 0; i < kScaleRows; ++i) {
        ptx::copy_4_bytes(stage + scales_offset + atom * shape.scale_atom_bytes(kRules.operand) +
                              i * kShape.token_threads() * sizeof(float),
                          scales[i] + stage_atom + atom,
                          first_scale_row + i * kShape.token_threads() < rows.count);
      }
    }
    full.arrive_after_copies();
    ring.advance(params.plan.num_stages);
  }
}

// For a tile that brings its own tokens.
template <BlockShape kShape>
__device__ void pass_stages(const LayerParams& params, SharedState<kShape>& shared, const Task& task,
                            Cursor& ring) {
#pragma unroll 1
  for (int atom = 0; atom < task.atoms.count; atom += task.stage.atoms) {
    auto& [full, empty] = shared.stages[ring.idx()];
    empty.wait(ring.previous_parity());
    full.arrive();
    ring.advance(params.plan.num_stages);
  }
}

// They land with the tile's first stage.
template <BlockShape kShape>
__device__ void fetch_row_targets(const LayerParams& params, SharedState<kShape>& shared,
                                  const TaskSlot& slot) {
  const Span rows = slot.task.rows;
  auto* to = reinterpret_cast<uint32_t*>(shared.row_targets(params.plan, slot));
  const auto* from = reinterpret_cast<const uint32_t*>(params.row_targets() + rows.first);
#pragma unroll 1
  for (int word = ptx::thread_idx() % kShape.token_threads(); word < 2 * rows.count;
       word += kShape.token_threads())
    ptx::copy_4_bytes(to + word, from + word, true);
}

template <TileRules kRules, BlockShape kShape>
__device__ void gather_tokens(const LayerParams& params, SharedState<kShape>& shared, const TaskSlot& slot,
                              Cursor& ring) {
  const Task& task = slot.task;
  if (params.plan.rounds_in_tiles) return pass_stages(params, shared, task, ring);
  if (params.plan.adds_atomically && task.kind == TaskKind::kFc2) fetch_row_targets(params, shared, slot);
  constexpr int kTeams = num_teams(kShape, kRules.operand), kMaxPasses = kRules.max_tokens() / kTeams;
  constexpr int kFew = ceil_div(kMaxPasses, 4),
                kMost = kRules.splits_tokens ? kMaxPasses / 2 : kMaxPasses * 3 / 4;
  const int num_rows = task.rows.count;
  if (num_rows <= kTeams) {
    gather_rows<kRules, 1>(params, shared, task, ring);
  } else if (num_rows <= kFew * kTeams) {
    gather_rows<kRules, kFew>(params, shared, task, ring);
  } else if (num_rows <= kMost * kTeams) {
    gather_rows<kRules, kMost>(params, shared, task, ring);
  } else {
    gather_rows<kRules, kMaxPasses>(params, shared, task, ring);
  }
}

}  // namespace moesaic::gpu
