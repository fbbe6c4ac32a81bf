// The two queues that tcgen05 adds to a block: buffers of operands, and sets of sums.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/tcgen05.cuh"
#include "plan/tensor_memory.h"

namespace moesaic::gpu::tensor {

using ptx::TensorMemory;
using tcgen05::Form;
using tcgen05::kHalves;
using tcgen05::kMmaStrips;
using Shared = SharedState<kTensorBlock>;

template <class Weights>
constexpr TileRules kRules = tile_rules(Engine::kTcgen05, Weights::kPacking, ptx::kArchitecture);
template <class Weights>
constexpr tcgen05::ColumnPlan kColumnPlan = tcgen05::column_plan(Weights::kPacking);
template <class Weights>
constexpr Form kFormOf = tcgen05::form_of(Weights::kPacking);

// Both are passed once in a tile. At the first, the math warps have rounded the tile's own tokens.
using RoundedBarrier = ptx::UnalignedBarrier<5, kTensorBlock.math_threads() + kTensorBlock.own_threads()>;
using TensorBarrier = ptx::UnalignedBarrier<6, kTensorBlock.own_threads()>;

// Who applies a tile's scales, where they are FP32 numbers.
enum class Scaling : uint8_t {
  kByMma,     // They are powers of two. Also said of tiles that have none.
  kAtTheEnd,  // The math warps, once, since none changes along K.
  kByAtom     // The math warps. A set then holds the sums of one atom.
};

struct Buffer {
  ptx::Barrier fed;       // By the feeders.
  ptx::Barrier consumed;  // By the MMAs.
};

struct Set {
  ptx::Barrier summed;   // By the MMAs, and by the issuer, who thereby passes on all that it has waited for.
  ptx::Barrier drained;  // By the math warps.
  Scaling scaling;
};

struct Places {
  Cursor buffer, set;
};

struct Queues {
  std::array<Buffer, tcgen05::kMaxBuffers> buffers;
  std::array<Set, tcgen05::kMaxSets> sets;
  ptx::Barrier allocated;  // By the issuer.
  ptx::Barrier finished;   // By its last commit.
  uint32_t address;
  std::array<Places, kTensorBlock.math_warps> places;  // Here, they take no registers from other tasks.

  [[nodiscard]] __device__ TensorMemory memory() {
    allocated.wait(0);
    TensorMemory::fence_after_sync();
    return TensorMemory(ptx::uniform(address));
  }
};

__device__ inline Queues& queues_of(Shared& shared) {
  static_assert(sizeof(Queues) <= sizeof(shared.engine_state));
  return reinterpret_cast<Queues&>(shared.engine_state);
}

// For the whole block.
template <class Weights>
__device__ void set_up_queues(Shared& shared) {
  constexpr int kFeeders =
      kColumnPlan<Weights>.math_warps_feed ? kTensorBlock.math_warps : kTensorBlock.own_warps;
  Queues& queues = queues_of(shared);
  const int idx = ptx::warp_idx();
  if (ptx::lane_idx() == 0 && idx < kTensorBlock.math_warps) {
    queues.places[idx] = {};
    if (idx < tcgen05::kMaxBuffers) {
      queues.buffers[idx].fed.init(kFeeders * kWarpArrivals);
      queues.buffers[idx].consumed.init(1);
    } else if (const int set_idx = idx - tcgen05::kMaxBuffers; set_idx < tcgen05::kMaxSets) {
      queues.sets[set_idx].summed.init(1 + kWarpArrivals);
      queues.sets[set_idx].drained.init(kTensorBlock.math_warps * kWarpArrivals);
    } else if (set_idx == tcgen05::kMaxSets) {
      queues.allocated.init(kWarpArrivals);
      queues.finished.init(1);
    }
    ptx::fence_async_proxy();
  }
  __syncthreads();
}

// After a warp's loads from tensor memory, or its stores, have been waited for.
__device__ inline void hand_over(ptx::Barrier& barrier) {
  TensorMemory::fence_before_sync();
  arrive_as_warp(barrier);
}

__device__ inline void take_over(ptx::Barrier& barrier, uint32_t parity) {
  barrier.wait(parity);
  __syncwarp();
  TensorMemory::fence_after_sync();
}

// What every warp needs of a tile, in uniform registers.
struct Tile {
  StageShape shape;
  int num_strips, num_tokens, num_atoms;

  __device__ explicit Tile(const Task& task)
      : shape{.strips = ptx::uniform(task.stage.strips),
              .token_rows = ptx::uniform(task.stage.token_rows),
              .atoms = ptx::uniform(task.stage.atoms),
              .k_split = 1},
        num_strips(ptx::uniform(task.span.count)),
        num_tokens(ptx::uniform(task.rows.count)),
        num_atoms(ptx::uniform(task.atoms.count)) {}

  // Calls visit(the tile's atoms that it holds) for each stage, while `ring` is at it. It waits for nothing.
  template <class Visitor>
  __device__ __forceinline__ void walk_stages(const LayerParams& params, Cursor& ring, Visitor visit) const {
#pragma unroll 1
    for (int first = 0; first < num_atoms; first += shape.atoms, ring.advance(params.plan.num_stages))
      visit(Span{first, std::min(shape.atoms, num_atoms - first)});
  }
};

// For its scales. They then free the stage, and otherwise the MMAs do.
__device__ inline bool math_warps_read(Scaling scaling, const Tile& tile, Span stage_atoms) {
  return scaling == Scaling::kByAtom ||
         (scaling == Scaling::kAtTheEnd && stage_atoms.end() == tile.num_atoms);
}

// Where a stage's parts lie. A tile that rounds its own tokens has them in the side buffer.
template <class Weights>
struct StageParts {
  const std::byte *tokens, *token_scales, *weights;
  const AtomScales* atom_scales;

  __device__ StageParts(const LayerParams& params, Shared& shared, const Tile& tile, int stage_idx,
                        int first_atom) {
    constexpr TileRules kOwn = kRules<Weights>;
    const StageShape shape = tile.shape;
    tokens = shared.stage(params.plan, stage_idx);
    token_scales = tokens + shape.token_scales_offset(kOwn);
    weights = tokens + shape.weights_offset(kOwn);
    atom_scales = reinterpret_cast<const AtomScales*>(tokens + shape.atom_scales_offset(kOwn));
    if (takes_rounded_inputs(Weights::kPacking) && params.plan.rounds_in_tiles) {
      tokens = shared.side_buffer() + first_atom * shape.token_atom_bytes(kOwn.operand);
      token_scales = shared.side_buffer() + tile.num_atoms * shape.token_atom_bytes(kOwn.operand) +
                     first_atom * shape.scale_atom_bytes(kOwn.operand);
    }
  }
};

// A warp reaches two strips of each half. This is the lane of the first of them, or of the second.
__device__ inline int lane_of_strip(int warp_idx, int which) {
  return warp_idx % tcgen05::kQuarters * kWarpLanes + which * kStripRows;
}

}  // namespace moesaic::gpu::tensor
