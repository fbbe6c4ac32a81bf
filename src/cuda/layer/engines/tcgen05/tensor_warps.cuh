// The tensor warps: all four feed, and the first also owns tensor memory and issues the MMAs.
//
// A warp may wait for a stage only if the stage cannot be freed without it, and only when the ring's last lap
// has passed. A feeder meets both conditions, since the MMAs that free a stage wait for its buffers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/layer/engines/tcgen05/feed.cuh"
#include "cuda/layer/engines/tcgen05/queues.cuh"
#include "cuda/ptx/launch.cuh"
#include "format/block_scale.h"

namespace moesaic::gpu::tensor {

// Whether the MMA can apply this tile's scales exactly. Weights can change under a live graph, so the tensor
// warps look, all together. They do so only once the issuer has left the last tile.
__device__ inline bool are_scales_powers_of_two(const LayerParams& params, const Task& task) {
  // Tokens that come quantised may have any scales. And a row must not change its way with its neighbours.
  const bool has_given_scales =
      task.kind == TaskKind::kFc1 && params.call.has_quantized_tokens() && !params.is_expert_parallel();
  if (params.spec.input_format != InputFormat::kFp8BlockUe8m0 || params.plan.is_batch_invariant ||
      ptx::uniform(has_given_scales))
    return false;
  if (starts_early(params)) ptx::wait_for_earlier_kernels();
  const auto is_power_of_two = [](uint32_t bits) {
    return (bits & 0x807FFFFF) == 0 && (bits >> 23) - 1 < 254;
  };
  const GemmLayout& gemm = params.gemm(task.kind).layout;
  const int idx = ptx::thread_idx() % kTensorBlock.own_threads();
  const int strip = task.span.first + std::min(idx % kMaxTileStrips, task.span.count - 1);
  bool are_all = true;
#pragma unroll 4
  for (int atom = task.atoms.first + idx / kMaxTileStrips; atom < task.atoms.end();
       atom += kTensorBlock.own_threads() / kMaxTileStrips) {
    const uint2 rows =
        *reinterpret_cast<const uint2*>(params.expert(task.expert_idx) + gemm.atom_scale_offset(strip, atom));
    are_all &= is_power_of_two(rows.x) & is_power_of_two(rows.y);
  }
  __syncwarp();
  return ptx::uniform(TensorBarrier::all(are_all));
}

template <class Weights, bool kIsIssuer>
class TensorWarp {
 public:
  __device__ TensorWarp(const LayerParams& params, Shared& shared)
      : params_(params), shared_(shared), queues_(queues_of(shared)), memory_(queues_.memory()) {}

  __device__ __forceinline__ void run_tasks() {
    for_each_task(
        params_, shared_, [](int) {},
        [&](TaskSlot& slot, TaskKind kind, uint32_t) __attribute__((always_inline)) {
          if (is_tile(kind)) run_tile(slot);
        });
  }

  // No warp uses tensor memory after the last set has been drained, and no commit arrives after this one.
  __device__ void free_memory() {
#pragma unroll
    for (int i = 0; i < kPlan.num_sets; ++i, places_.set.advance(kPlan.num_sets))
      take_over(queues_.sets[places_.set.idx()].drained, places_.set.previous_parity());
    memory_.commit(queues_.finished);
    take_over(queues_.finished, 0);
    memory_.free(tcgen05::kColumns);
  }

 private:
  static constexpr tcgen05::ColumnPlan kPlan = kColumnPlan<Weights>;

  __device__ __forceinline__ void run_tile(const TaskSlot& slot) {
    if (takes_rounded_inputs(Weights::kPacking) && params_.plan.rounds_in_tiles) RoundedBarrier::sync();
    const Tile tile(slot.task);
    Scaling scaling = has_atom_scales(Weights::kPacking) ? Scaling::kByAtom : Scaling::kByMma;
    if constexpr (Weights::kPacking == Packing::kFp8ForFp8) {
      if (are_scales_powers_of_two(params_, slot.task))
        return multiply<tcgen05::kScaledFp8Form>(tile, Scaling::kByMma);
      if (kIsIssuer && block_size(params_.spec.input_format) == kWholeRow) {
        shared_.stages[ring_.idx()].full.wait(ring_.parity());  // The matrix's header comes with it.
        if (!ptx::uniform(slot.scales[LayerParams::gemm_idx(slot.task.kind)].needs_second_sums))
          scaling = Scaling::kAtTheEnd;
      }
    }
    constexpr Form kForm = kFormOf<Weights>;
    multiply<kForm>(tile, scaling);
  }

  template <Form kForm>
  __device__ __forceinline__ void multiply(const Tile& tile, Scaling scaling) {
    constexpr tcgen05::BufferLayout kBuffer(kForm);
    constexpr bool kFeeds = kBuffer.is_fed() && !kPlan.math_warps_feed;
    constexpr int kBufferAtoms = kBuffer.atoms(), kNumBuffers = kPlan.num_buffers();
    const int warp_idx = kIsIssuer ? 0 : ptx::warp_idx();
    tile.walk_stages(params_, ring_, [&](Span atoms) __attribute__((always_inline)) {
      if constexpr (!kIsIssuer && !kFeeds) return;
      auto& [full, empty] = shared_.stages[ring_.idx()];
      const StageParts<Weights> stage(params_, shared_, tile, ring_.idx(), atoms.first);
      full.wait(ring_.parity());
      __syncwarp();
      // The tokens came by ordinary copies, and the MMAs read by the async proxy.
      if (kIsIssuer) ptx::fence_async_proxy();
#pragma unroll 1
      for (int first = 0; first < atoms.count; first += kBufferAtoms) {
        const int column = column_of_buffer(places_.buffer.idx());
        const int count = kBufferAtoms == 1 ? 1 : std::min(int{kBufferAtoms}, atoms.count - first);
        if constexpr (kFeeds) {
          fill_buffer(memory_, queues_, places_.buffer, [&] {
#pragma unroll
            for (int i = 0; i < kBufferAtoms; ++i) {
              if (i < count)
                feed_quarter<Weights, kForm>(memory_, stage, tile, warp_idx, first + i, column, i);
            }
          });
        }
        if constexpr (kIsIssuer) {
          Buffer& buffer = queues_.buffers[places_.buffer.idx()];
          if (kBuffer.is_fed()) take_over(buffer.fed, places_.buffer.parity());
#pragma unroll 1
          for (int i = 0; i < count; ++i)
            issue<kForm>(stage, tile, scaling, atoms.first, first + i, column, i);
          if (kBuffer.is_fed()) memory_.commit(buffer.consumed);
        }
        if (kBuffer.is_fed()) places_.buffer.advance(kNumBuffers);
      }
      if (kIsIssuer && !math_warps_read(scaling, tile, atoms)) free_stage(empty);
    });
  }

  static __device__ int column_of_buffer(int buffer_idx) {
    constexpr int kFirst = kPlan.buffer(0);
    return kFirst + buffer_idx * tcgen05::kBufferColumns;
  }

  // `atom_idx` is within the stage, which starts at the tile's `first_atom`.
  template <Form kForm>
  __device__ __forceinline__ void issue(const StageParts<Weights>& stage, const Tile& tile, Scaling scaling,
                                        int first_atom, int atom_idx, int buffer_column, int buffer_atom) {
    constexpr tcgen05::BufferLayout kBuffer(kForm);
    constexpr tcgen05::ColumnPlan kColumns = kPlan;
    constexpr int kAtomBytes = sizeof(typename Weights::Atom);
    Set& set = queues_.sets[places_.set.idx()];
    const bool starts_set = scaling == Scaling::kByAtom || first_atom + atom_idx == 0;
    if (starts_set) take_over(set.drained, places_.set.previous_parity());
    if (!kBuffer.is_fed()) TensorMemory::fence_after_sync();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (half * kMmaStrips >= tile.num_strips) break;
      memory_.multiply<kForm>(
          {.weights = kForm.source == tcgen05::Source::kTensorMemory
                          ? memory_.at(0, buffer_column + kBuffer.weights(buffer_atom, half))
                          : ptx::shared_address(stage.weights) +
                                (atom_idx * tile.shape.strips + half * kMmaStrips) * kAtomBytes,
           .tokens = ptx::shared_address(stage.tokens) + atom_idx * tile.shape.token_rows * kForm.row_bytes(),
           .sums = memory_.at(0, kColumns.sums(places_.set.idx(), half)),
           .weight_scales = memory_.at(0, buffer_column + kBuffer.weight_scales(buffer_atom, half)),
           .token_scales = memory_.at(0, buffer_column + kBuffer.token_scales(buffer_atom)),
           .num_tokens = round_up(tile.num_tokens, tcgen05::kTokenMultiple),
           .adds = !starts_set});
    }
    if (scaling != Scaling::kByAtom && first_atom + atom_idx + 1 < tile.num_atoms) return;
    if (has_atom_scales(Weights::kPacking) && ptx::elect_one()) set.scaling = scaling;
    arrive_as_warp(set.summed);
    memory_.commit(set.summed);
    places_.set.advance(kColumns.num_sets);
  }

  // Its barrier counts the math warps. The issuer stands in for all but one, and the MMAs for the last.
  __device__ void free_stage(ptx::Barrier& empty) {
    if (ptx::elect_one()) empty.arrive(kTensorBlock.math_warps * kWarpArrivals - 1);
    memory_.commit(empty);
  }

  const LayerParams& params_;
  Shared& shared_;
  Queues& queues_;
  TensorMemory memory_;
  Cursor ring_;
  Places places_;
};

// Tensor memory is allocated and freed in one branch with no other way out, and no rank is waited for
// between.
template <class Weights>
__device__ void run_tensor_warp(const LayerParams& params, Shared& shared) {
  static_assert(kTensorBlock.first_own_warp() % tcgen05::kQuarters == 0 &&
                kTensorBlock.own_warps == tcgen05::kQuarters);
  if (ptx::warp_idx() != kTensorBlock.first_own_warp())
    return TensorWarp<Weights, false>(params, shared).run_tasks();
  Queues& queues = queues_of(shared);
  TensorMemory::allocate(queues.address, tcgen05::kColumns);
  hand_over(queues.allocated);
  TensorWarp<Weights, true> issuer(params, shared);
  issuer.run_tasks();
  issuer.free_memory();
}

}  // namespace moesaic::gpu::tensor
