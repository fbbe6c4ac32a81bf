// Hopper's engine for FP8 prefill. Tokens are the MMA's rows, and both operands stay in shared memory.
//
// Each 128 of K has its own scales, so its products are summed apart and then added in FP32. A thread has
// only two tokens, and 128 weight rows share their scales, so that takes one FMA for each sum. While one
// warpgroup does those, the other keeps the tensor cores busy.
//
//   over 64 tokens   each warpgroup takes 64 of them, and all the strips
//   fewer            each takes them all, and half the strips
#pragma once

#include <algorithm>
#include <array>

#include "cuda/layer/engines/engine.cuh"
#include "cuda/layer/epilogue/store_rows.cuh"
#include "cuda/layer/loaders/tokens_bulk.cuh"
#include "cuda/layer/loaders/tokens_gather.cuh"
#include "cuda/layer/loaders/weights.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "format/fp8.h"

namespace moesaic::gpu {

struct WideEngine {
  static constexpr Engine kEngine = Engine::kWgmmaWide;
  static constexpr bool kIsCompiled = ptx::kRunsWgmma;
  using Shared = SharedState<kWideBlock>;

  template <class Weights, class Action>
  static __device__ void load_weights(const LayerParams& params, Shared& shared, const Task& tile,
                                      TaskSlot& slot, WeightCursor& ring, Action before_last_stage) {
    stream_weights<kRulesOf<Weights, WideEngine>>(params, shared, tile, slot, ring, before_last_stage);
  }

  template <class Weights>
  static __device__ void load_tokens(const LayerParams& params, Shared& shared, const TaskSlot& slot,
                                     Cursor& ring) {
    constexpr TileRules kRules = kRulesOf<Weights, WideEngine>;
    if (params.gemm(slot.task.kind).input.box_rows > 0)
      return copy_tokens<kRules>(params, shared, slot.task, ring);
    gather_tokens<kRules>(params, shared, slot, ring);
  }

  template <class Weights>
  static __device__ __forceinline__ void run_tile(const LayerParams& params, Shared& shared,
                                                  const TaskSlot& slot, Cursor& ring) {
    const Task& tile = slot.task;
    prefetch_row_terms(params, tile);
    const int width = ptx::uniform(warpgroup_share(tile.stage).strips.count);
    TileSums sums{};
    if (is_irregular(shared, slot, ring)) {
      multiply_by_strips<Weights>(params, shared, tile, ring, width, sums);
    } else if (width == 16 && may_sum_all_of_k(params, slot)) {
      multiply_all_of_k<Weights>(params, shared, tile, ring, sums);
    } else if (width == 16) {
      multiply<Weights, 16>(params, shared, tile, ring, sums);
    } else if (width == 8) {
      multiply<Weights, 8>(params, shared, tile, ring, sums);
    } else if (width == 4) {
      multiply<Weights, 4>(params, shared, tile, ring, sums);
    } else if (width == 2) {
      multiply<Weights, 2>(params, shared, tile, ring, sums);
    } else {
      multiply<Weights, 1>(params, shared, tile, ring, sums);
    }
    store_rows(params, shared, slot, sums);
  }

 private:
  // A warpgroup's share of one atom of a stage.
  struct Operands {
    ptx::SwizzledRows tokens, weights;
    float2 token_scales;  // Of the lane's two tokens.
    const AtomScales* strip_scales;
  };

  // A full tile's stage holds one atom. Its shape is then a constant, and little lies between one MMA and the
  // next.
  template <class Weights, bool kIsFull, class Visitor>
  static __device__ __forceinline__ void for_each_atom(const LayerParams& params, Shared& shared,
                                                       const Task& tile, Cursor& ring, Visitor visit) {
    constexpr TileRules kRules = kRulesOf<Weights, WideEngine>;
    const StageShape shape = kIsFull ? StageShape{kMaxTileStrips, kFullTileTokens, 1, 1} : tile.stage;
    const auto [first_row, strips] = warpgroup_share(shape);
    const auto uniform = [](int value) { return kIsFull ? value : ptx::uniform(value); };
    const int tokens_offset = uniform(first_row * kLineBytes);
    const int weights_offset = uniform(shape.weights_offset(kRules) + strips.first * kRules.atom_bytes);
    const int strip_scales_offset =
        uniform(shape.atom_scales_offset(kRules) + strips.first * int{sizeof(AtomScales)});
    const int token_scales_offset =
        shape.token_scales_offset(kRules) + (first_row + lane_row()) * sizeof(float);
    const int token_rows = uniform(shape.token_rows), num_strips = uniform(shape.strips);
    const bool is_gathered = ptx::uniform(params.gemm(tile.kind).input.box_rows) == 0;
    for_each_stage(params, shared, tile, ring, [&](const std::byte* stage, Span atoms) {
      if (is_gathered)
        ptx::fence_async_proxy();  // Those copies were ordinary, and wgmma reads by the async proxy.
      __builtin_assume(atoms.count > 0);
#pragma unroll 1
      for (int atom = 0; atom < (kIsFull ? 1 : atoms.count); ++atom) {
        const float* scales = reinterpret_cast<const float*>(stage + token_scales_offset) + atom * token_rows;
        visit(Operands{
            .tokens = ptx::SwizzledRows(stage + tokens_offset + atom * token_rows * kLineBytes),
            .weights = ptx::SwizzledRows(stage + weights_offset + atom * num_strips * kRules.atom_bytes),
            .token_scales = {scales[0], scales[kOctetTokens]},
            .strip_scales =
                reinterpret_cast<const AtomScales*>(stage + strip_scales_offset) + atom * num_strips});
      }
    });
  }

  // sums += one atom's products, for kCount strips that share their scales.
  template <int kCount>
  static __device__ __forceinline__ void add_strips(const Operands& atom, int first_strip, TileSums& sums) {
    std::array<float, std::size_t{kCount} * kStripSums> products;  // The first step overwrites them.
    std::array<float, 2> rows{atom.strip_scales[first_strip].even, atom.strip_scales[first_strip].odd};
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kAtomSteps; ++step) {
      ptx::wgmma<kCount * kStripRows>(
          products.data(), atom.tokens.descriptor(step * kStepBytes),
          atom.weights.descriptor(first_strip * int{sizeof(Fp8ForFp8::Atom)} + step * kStepBytes),
          /*adds=*/step > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin_registers<products.size()>(products.data());
    ptx::pin_registers<2>(rows.data());  // Or an MMA would be held up until they had been read.
    const std::array<float, 4> scales{rows[0] * atom.token_scales.x, rows[0] * atom.token_scales.y,
                                      rows[1] * atom.token_scales.x, rows[1] * atom.token_scales.y};
    float* own = &sums[first_strip * kStripSums];
#pragma unroll
    for (int i = 0; i < products.size(); ++i) own[i] = fmaf(products[i], scales[i % kStripSums / 2], own[i]);
    ptx::pin_registers<products.size()>(own);
  }

  template <class Weights, int kWidth>
  static __device__ __forceinline__ void multiply(const LayerParams& params, Shared& shared, const Task& tile,
                                                  Cursor& ring, TileSums& sums) {
    constexpr int kCount = std::min(kWidth, int{Weights::kBlockStrips});
    for_each_atom<Weights, kWidth == kMaxTileStrips>(params, shared, tile, ring, [&](const Operands& atom) {
#pragma unroll
      for (int first = 0; first < kWidth; first += kCount) add_strips<kCount>(atom, first, sums);
    });
  }

  static __device__ bool may_sum_all_of_k(const LayerParams& params, const TaskSlot& slot) {
    return block_size(params.spec.input_format) == kWholeRow && !params.plan.is_batch_invariant &&
           !ptx::uniform(slot.scales[LayerParams::gemm_idx(slot.task.kind)].needs_second_sums);
  }

  // Where no scale changes along K.
  template <class Weights>
  static __device__ __forceinline__ void multiply_all_of_k(const LayerParams& params, Shared& shared,
                                                           const Task& tile, Cursor& ring, TileSums& sums) {
    float2 token_scales{};
    for_each_atom<Weights, true>(params, shared, tile, ring, [&](const Operands& atom) {
      token_scales = atom.token_scales;
      ptx::pin_registers<TileSums{}.size()>(sums.data());
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kAtomSteps; ++step) {
        ptx::wgmma<kMaxTileStrips * kStripRows>(sums.data(), atom.tokens.descriptor(step * kStepBytes),
                                                atom.weights.descriptor(step * kStepBytes), /*adds=*/true);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin_registers<TileSums{}.size()>(sums.data());
    });
#pragma unroll
    for (int i = 0; i < sums.size(); ++i) sums[i] *= i / 2 % 2 == 0 ? token_scales.x : token_scales.y;
  }

  // For an irregular matrix, in which each strip may have scales of its own.
  template <class Weights>
  static __device__ __forceinline__ void multiply_by_strips(const LayerParams& params, Shared& shared,
                                                            const Task& tile, Cursor& ring, int width,
                                                            TileSums& sums) {
    for_each_atom<Weights, false>(params, shared, tile, ring, [&](const Operands& atom) {
#pragma unroll
      for (int strip = 0; strip < kMaxTileStrips; ++strip) {
        if (strip < width) add_strips<1>(atom, strip, sums);
      }
    });
  }
};

}  // namespace moesaic::gpu
