// What the kernel asks of an engine. An engine owns its block's shape (plan/engines.h), its loaders, and all
// that happens in a tile. The schedule, the counters and the other tasks are common.
#pragma once

#include <algorithm>
#include <concepts>

#include "cuda/layer/shared_state.cuh"
#include "plan/engines.h"

namespace moesaic::gpu {

template <class Policy>
constexpr BlockShape kShapeOf = block_of(Policy::kEngine, ptx::kArchitecture);

template <class Weights, class Policy>
constexpr TileRules kRulesOf = tile_rules(Policy::kEngine, Weights::kPacking, ptx::kArchitecture);

// Each function is for one role, which passes its own place in the ring of stages. The scheduler also passes
// what is to be done just before a tile's last stage is loaded. An engine with warps of its own also has
// set_up(), for the whole block, and run_own_warp().
template <class Policy, class Weights>
concept EnginePolicy =
    requires(const LayerParams& params, SharedState<kShapeOf<Policy>>& shared, const Task& tile,
             TaskSlot& slot, Cursor& ring, WeightCursor& weight_ring, void (*before_last_stage)()) {
      { Policy::kIsCompiled } -> std::convertible_to<bool>;  // For the architecture at hand.
      Policy::template load_weights<Weights>(params, shared, tile, slot, weight_ring, before_last_stage);
      Policy::template load_tokens<Weights>(params, shared, slot, ring);
      Policy::template run_tile<Weights>(params, shared, slot, ring);
    };

// Of a tile that has yet to start. Its matrix's header comes with its first stage.
template <BlockShape kShape>
__device__ bool is_irregular(SharedState<kShape>& shared, const TaskSlot& slot, const Cursor& ring) {
  shared.stages[ring.idx()].full.wait(ring.parity());
  return ptx::uniform(slot.scales[LayerParams::gemm_idx(slot.task.kind)].is_irregular);
}

// Visits each of a tile's stages once it is full, with the atoms of the tile that it holds, and then frees
// it.
template <class Visitor, BlockShape kShape>
__device__ void for_each_stage(const LayerParams& params, SharedState<kShape>& shared, const Task& task,
                               Cursor& ring, Visitor visit) {
  const int stage_atoms = ptx::uniform(task.stage.atoms);
  const int num_atoms = ptx::uniform(task.atoms.count);
  int atoms_left = num_atoms;
#pragma unroll 1
  do {
    auto& [full, empty] = shared.stages[ring.idx()];
    full.wait(ring.parity());
    visit(shared.stage(params.plan, ring.idx()),
          Span{num_atoms - atoms_left, std::min(stage_atoms, atoms_left)});
    arrive_as_warp(empty);
    ring.advance(params.plan.num_stages);
    atoms_left -= stage_atoms;
  } while (atoms_left > 0);
}

}  // namespace moesaic::gpu
