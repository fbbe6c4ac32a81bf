// Where a tile's tokens are neighbouring rows, one token loader asks the copy engine for them, which takes
// far fewer instructions than gathering. The other fetches their scales, since a fence would wait for those.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/layer/roles/dependencies.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"

namespace moesaic::gpu {

// A box may reach into the next tile's rows, finished or not. Their results are never stored.
template <TileRules kRules, BlockShape kShape>
__device__ void copy_tokens(const LayerParams& params, SharedState<kShape>& shared, const Task& task,
                            Cursor& ring) {
  static_assert(token_bytes(kRules.operand) == kLineBytes);
  static_assert(kShape.token_warps == 2);
  constexpr int kScaleRows = has_scales(kRules.operand) ? ceil_div(kRules.max_tokens(), kWarpLanes) : 0;
  const GemmInput& input = params.gemm(task.kind).input;
  const CUtensorMap& map = params.token_maps[LayerParams::gemm_idx(task.kind)];
  const Span rows = task.rows, atoms = task.atoms;
  const StageShape shape = task.stage;
  const int lane = ptx::lane_idx(),
            num_boxes = kRules.has_tokens_as_rows && rows.count > input.box_rows ? 2 : 1;
  const bool is_first_warp = ptx::warp_idx() == kShape.first_token_warp();
  const Rows scales{input.scales.row(rows.first + lane), input.scales.row_bytes};
  const int scales_offset = shape.token_scales_offset(kRules) + lane * sizeof(float);

  if (is_first_warp && lane == 0) ptx::prefetch_map(map);
  if (starts_early(params)) ptx::wait_for_earlier_kernels();
  if (task.kind == TaskKind::kFc2) wait_for_row_tile(params, task);
  // Other blocks wrote these rows by ordinary stores, and the copy engine reads by the async proxy.
  if (is_first_warp) ptx::fence_all_async_proxy();
#pragma unroll 1
  for (int stage_atom = atoms.first; stage_atom < atoms.end(); stage_atom += shape.atoms) {
    auto& [full, empty] = shared.stages[ring.idx()];
    std::byte* stage = shared.stage(params.plan, ring.idx());
    const int num_atoms = std::min(shape.atoms, atoms.end() - stage_atom);
    empty.wait(ring.previous_parity());
    if (is_first_warp && ptx::elect_one()) {
      ptx::fence_async_proxy();  // Another tile's tokens may have come to these bytes by ordinary copies.
      full.expect(num_atoms * num_boxes * input.box_rows * kLineBytes);
#pragma unroll 1
      for (int atom = 0; atom < num_atoms; ++atom) {
        std::byte* to = stage + atom * shape.token_atom_bytes(kRules.operand);
        const int k = (stage_atom + atom) * kAtomK;
        ptx::copy_box(to, map, {k, rows.first, 0}, full, ptx::l2_policy(false));
        if (num_boxes > 1)
          ptx::copy_box(to + input.box_rows * kLineBytes, map, {k, rows.first + input.box_rows, 0}, full,
                        ptx::l2_policy(false));
      }
    }
    __syncwarp();
#pragma unroll 1
    for (int atom = 0; kScaleRows > 0 && !is_first_warp && atom < num_atoms; ++atom) {
#pragma unroll
      for (int i = 0, row = 0; i < kScaleRows; ++i, row += kWarpLanes) {
        ptx::copy_4_bytes(
            stage + scales_offset + atom * shape.scale_atom_bytes(kRules.operand) + row * sizeof(float),
            scales.row(row) + (stage_atom + atom) * sizeof(float), lane + row < rows.count);
      }
    }
    full.arrive_after_copies();
    ring.advance(params.plan.num_stages);
  }
}

}  // namespace moesaic::gpu
