// The math warps under tcgen05. Each has one strip of a tile: it may decode it, and it drains and stores its
// sums. They come out of tensor memory as mma.sync would have left them, so the epilogue is the strip
// engines'.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/layer/engines/operands.cuh"
#include "cuda/layer/engines/tcgen05/feed.cuh"
#include "cuda/layer/engines/tcgen05/queues.cuh"
#include "cuda/layer/epilogue/store_strip.cuh"

namespace moesaic::gpu::tensor {

constexpr int kLoadOctets = 2, kLoadTokens = kLoadOctets * kOctetTokens;
constexpr int kSliceOctets = 2 * kLoadOctets,
              kSliceTokens = 2 * kLoadTokens;  // What the epilogue takes at once.
using SliceSums = std::array<float, std::size_t{kSliceOctets} * kOctetSums>;

// Row-major weights leave lane 4g + t the rows g and g + 8, and the epilogue wants 2g and 2g + 1. Each lane
// sends its two sums in the order in which their two receivers ask.
__device__ inline void pair_rows(SliceSums& sums) {
  const int lane = ptx::lane_idx();
  const bool is_odd = (lane & 4) != 0, is_upper = lane >= kWarpLanes / 2;
  const int first_sender = lane % 16 / 4 * 8 + lane % 4 + (is_upper ? 4 : 0);
#pragma unroll
  for (int i = 0; i < sums.size() / 2; ++i) {
    float &low = sums[i / 2 * kOctetSums + i % 2], &high = (&low)[2];
    const float first = __shfl_sync(ptx::kAllLanes, is_odd ? high : low, first_sender);
    const float second = __shfl_sync(ptx::kAllLanes, is_odd ? low : high, first_sender ^ 4);
    low = is_upper ? second : first, high = is_upper ? first : second;
  }
}

template <class Weights>
class MathWarp {
 public:
  __device__ MathWarp(const LayerParams& params, Shared& shared, const TaskSlot& slot)
      : params_(params),
        shared_(shared),
        slot_(slot),
        queues_(queues_of(shared)),
        memory_(queues_.memory()),
        tile_(slot.task),
        warp_idx_(ptx::warp_idx()),
        places_(queues_.places[warp_idx_]) {}

  __device__ __forceinline__ void run_tile(Cursor& ring) {
    if (has_strip()) fetch_row_terms(params_, shared_, slot_.task, warp_idx_, strip_idx());
    if constexpr (kPlan.math_warps_feed) feed(ring);
    if constexpr (has_atom_scales(Weights::kPacking)) {
      Scaling scaling = Scaling::kByAtom;
      if constexpr (Weights::kPacking == Packing::kFp8ForFp8) scaling = ptx::uniform(wait_for_set().scaling);
      if (scaling != Scaling::kByMma) return scale_and_store(scaling, ring);
      tile_.walk_stages(params_, ring, [](Span) {});
    }
    if constexpr (Weights::kPacking != Packing::kFp8) store();
  }

 private:
  static constexpr tcgen05::ColumnPlan kPlan = kColumnPlan<Weights>;
  static constexpr float kDecodeFactor =
      has_scale_bytes(kRules<Weights>.operand) ? 1 : Weights::kDecodeFactor;

  [[nodiscard]] __device__ int half() const { return warp_idx_ / kMmaStrips; }
  [[nodiscard]] __device__ int first_lane() const {
    return lane_of_strip(warp_idx_, warp_idx_ / tcgen05::kQuarters % 2);
  }
  [[nodiscard]] __device__ int strip_idx() const { return half() * kMmaStrips + first_lane() / kStripRows; }
  [[nodiscard]] __device__ bool has_strip() const { return strip_idx() < tile_.num_strips; }

  __device__ __forceinline__ void feed(Cursor& ring) {
    constexpr tcgen05::BufferLayout kBuffer(kFormOf<Weights>);
    constexpr tcgen05::ColumnPlan kColumns = kPlan;
    static_assert(kBuffer.atoms() == 1);
    const int lane = ptx::lane_idx();
    tile_.walk_stages(params_, ring, [&](Span atoms) {
      const StageParts<Weights> stage(params_, shared_, tile_, ring.idx(), atoms.first);
      shared_.stages[ring.idx()].full.wait(ring.parity());
#pragma unroll 1
      for (int atom = 0; atom < atoms.count; ++atom, places_.buffer.advance(kColumns.num_buffers())) {
        fill_buffer(memory_, queues_, places_.buffer, [&] {
          const int column = kColumns.buffer(places_.buffer.idx()) + kBuffer.weights(0, half());
          if (has_strip())
            feed_strip<Weights>(memory_, memory_.at(first_lane(), column),
                                atom_in(stage, tile_, strip_idx(), atom), lane);
        });
      }
    });
  }

  __device__ Set& wait_for_set() {
    Set& set = queues_.sets[places_.set.idx()];
    take_over(set.summed, places_.set.parity());
    return set;
  }

  [[nodiscard]] __device__ uint32_t sums_address() const {
    constexpr tcgen05::ColumnPlan kColumns = kPlan;
    return memory_.at(first_lane(), kColumns.sums(places_.set.idx(), half()));
  }

  __device__ void release_set() {
    hand_over(queues_.sets[places_.set.idx()].drained);
    places_.set.advance(kPlan.num_sets);
  }

  __device__ void save_places() {
    if (ptx::elect_one()) queues_.places[warp_idx_] = places_;
  }

  // The set holds the tile's finished sums.
  __device__ __forceinline__ void store() {
    wait_for_set();
#pragma unroll 1
    for (int first = 0; has_strip() && first < tile_.num_tokens; first += kSliceTokens) {
      const auto low = memory_.load_sums(sums_address() + first),
                 high = memory_.load_sums(sums_address() + first + kLoadTokens);
      SliceSums sums;
#pragma unroll
      for (int i = 0; i < low.size(); ++i) sums[i] = low[i], sums[low.size() + i] = high[i];
      if constexpr (is_row_major(Weights::kPacking)) pair_rows(sums);
      const Span rows{first, std::min(int{kSliceTokens}, tile_.num_tokens - first)};
      store_strip<kSliceOctets, false>(params_, shared_, slot_,
                                       {warp_idx_, strip_idx(), ptx::lane_idx(), rows}, kDecodeFactor, sums);
      __syncwarp();
    }
    release_set();
    save_places();
  }

  // Without uniform(), the compiler works both addresses out again for each load.
  template <size_t kNumSums>
  __device__ __forceinline__ void add_scaled(const StageParts<Weights>& stage, int atom,
                                             std::array<float, kNumSums>& sums) const {
    constexpr Operand kOperand = kRules<Weights>.operand;
    const AtomScales rows = stage.atom_scales[atom * tile_.shape.strips + strip_idx()];
    const uint32_t from = ptx::uniform(sums_address());
    const uint32_t scales =
        ptx::uniform(ptx::shared_address(stage.token_scales) + atom * tile_.shape.scale_atom_bytes(kOperand));
    const auto* columns = static_cast<const float2*>(__cvta_shared_to_generic(scales)) + ptx::lane_idx() % 4;
#pragma unroll
    for (int octet = 0; octet < kNumSums / kOctetSums; octet += kLoadOctets) {
      if (octet * kOctetTokens >= tile_.num_tokens) break;
      const auto terms = memory_.load_sums(from + octet * kOctetTokens);
#pragma unroll
      for (int i = 0; i < terms.size(); ++i) {
        const float2 pair = has_scales(kOperand) ? columns[4 * (octet + i / kOctetSums)] : float2{1, 1};
        float& sum = sums[octet * kOctetSums + i];
        sum =
            fmaf(terms[i], (i % kOctetSums < 2 ? rows.even : rows.odd) * (i % 2 == 0 ? pair.x : pair.y), sum);
      }
    }
  }

  // Each set's sums take the FP32 scales of its last atom, and are added up in registers.
  __device__ __forceinline__ void scale_and_store(Scaling scaling, Cursor& ring) {
    constexpr int kOctets = kPlan.max_tokens / kOctetTokens;
    std::array<float, std::size_t{kOctets} * kOctetSums> sums{};
    tile_.walk_stages(params_, ring, [&](Span atoms) __attribute__((always_inline)) {
      if (!math_warps_read(scaling, tile_, atoms)) return;
      const StageParts<Weights> stage(params_, shared_, tile_, ring.idx(), atoms.first);
#pragma unroll 1
      for (int atom = scaling == Scaling::kByAtom ? 0 : atoms.count - 1; atom < atoms.count; ++atom) {
        wait_for_set();
        if (has_strip()) add_scaled(stage, atom, sums);
        release_set();
      }
      arrive_as_warp(shared_.stages[ring.idx()].empty);
    });
    save_places();
    if (!has_strip()) return;
    store_strip<2, false>(params_, shared_, slot_,
                          {warp_idx_, strip_idx(), ptx::lane_idx(), {0, tile_.num_tokens}}, kDecodeFactor,
                          sums);
  }

  const LayerParams& params_;
  Shared& shared_;
  const TaskSlot& slot_;
  Queues& queues_;
  TensorMemory memory_;
  Tile tile_;
  int warp_idx_;
  Places places_;
};

template <class Weights>
__device__ __forceinline__ void run_math_warp(const LayerParams& params, Shared& shared, const TaskSlot& slot,
                                              Cursor& ring) {
  if (takes_rounded_inputs(Weights::kPacking) && params.plan.rounds_in_tiles) RoundedBarrier::sync();
  MathWarp<Weights>(params, shared, slot).run_tile(ring);
}

}  // namespace moesaic::gpu::tensor
