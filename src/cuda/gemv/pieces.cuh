// A block's strips, and each warp's pieces of them.
//
//   the block's strips   | strip 0       | strip 1       | strip 2       |
//   their pieces         | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 | 8 | 9 |10 |11 |
//   the warps'           | warp 0    | warp 1    | warp 2    | warp 3    |
//   the parts            | 0         | 1 | 2     | 3     | 4 | 5         |    part = warp + strip
//
// A warp streams its own pieces through a ring of its own, so it waits for no other warp. Each of its lanes
// works out one piece, and asks for it when its turn comes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/integers.h"
#include "cuda/gemv/shared_state.cuh"
#include "cuda/layer/engines/mma.cuh"
#include "cuda/layer/loaders/row_major.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/copy.cuh"

namespace moesaic::gpu {

// A block's share of one GEMM.
struct GemmShare {
  int first;       // FC1: among the strips of all the live slots. FC2: among those of the output.
  int num_strips;  // FC2 has one for each live slot and strip of the output.
  int warp_pieces;
};

struct StripPlace {
  int live_idx, strip_idx;  // Its slot, and its place in that expert's matrix.
};

struct BlockShare {
  GemmShare fc1, fc2;
  int num_live;

  // FC1's may be another block's.
  template <bool kIsLinear>
  static __device__ BlockShare of(const GemvPlan& plan, int fc1_block_idx, int num_live) {
    const auto share = [&](int gemm_idx, int first, int num_strips) {
      return GemmShare{first, num_strips,
                       static_cast<int>(ceil_div<unsigned>(num_strips * plan.gemms[gemm_idx].strip_pieces,
                                                           warps_of_gemm(gemm_idx)))};
    };
    const Span fc1 = even_part(num_live * plan.gemms[0].num_strips, plan.num_blocks, fc1_block_idx);
    const Span fc2 = kIsLinear
                         ? Span{}
                         : even_part(plan.gemms[1].num_strips, plan.num_blocks, static_cast<int>(blockIdx.x));
    return {share(0, fc1.first, fc1.count), share(1, fc2.first, fc2.count * num_live), num_live};
  }

  template <bool kIsLinear>
  [[nodiscard]] __device__ StripPlace place_of(const GemvPlan& plan, bool is_fc1, int own_strip) const {
    if (kIsLinear) return {0, fc1.first + own_strip};
    const int idx = own_strip + (is_fc1 ? fc1.first : 0),
              period = is_fc1 ? plan.gemms[0].num_strips : num_live;
    const int high = quotient(idx, period), low = idx - high * period;
    return is_fc1 ? StripPlace{high, low} : StripPlace{low, fc2.first + high};
  }
};

template <class Weights, bool kIsLinear>
class Pieces {
 public:
  // Before the kernel before has ended.
  __device__ Pieces(const GemvParams& params, GemvShared& shared)
      : params_(params), shared_(shared), lane_(own_lane()), warp_(own_warp()) {
    if (lane_ < kGemvStages) shared.landed[warp_][lane_].init(kWeightArrivals);
    ptx::fence_async_proxy();
    __syncwarp();
  }

  // This needs no experts, and touches no memory.
  __device__ void deal(const BlockShare& share) {
    const GemvPlan& plan = params_.plan;
    const auto count = [&](const GemmShare& gemm, int gemm_idx) {
      const int num_left = gemm.num_strips * plan.gemms[gemm_idx].strip_pieces - warp_ * gemm.warp_pieces;
      return std::max(std::min(num_left, int{gemm.warp_pieces}), 0);
    };
    num_fc1_ = count(share.fc1, 0), num_all_ = num_fc1_ + (kIsLinear ? 0 : count(share.fc2, 1));
    const bool is_fc1 = kIsLinear || lane_ < num_fc1_;
    const int idx =
        is_fc1 ? warp_ * share.fc1.warp_pieces + lane_ : warp_ * share.fc2.warp_pieces + lane_ - num_fc1_;
    const int strip_pieces = is_fc1 ? plan.gemms[0].strip_pieces : plan.gemms[1].strip_pieces;
    const int num_atoms = is_fc1 ? params_.matrices[0].num_atoms : params_.matrices[1].num_atoms;
    const int own_strip = quotient(idx, strip_pieces);
    first_atom_ = (idx - own_strip * strip_pieces) * kAtoms;
    place_ = share.place_of<kIsLinear>(plan, is_fc1, own_strip);
    const bool ends_part =
        first_atom_ + kAtoms >= num_atoms || lane_ + 1 == num_fc1_ || lane_ + 1 == num_all_;
    work_ = __builtin_bit_cast(
        uint32_t, (Work{.num_atoms = static_cast<uint32_t>(std::min(int{kAtoms}, num_atoms - first_atom_)),
                        .ends_part = ends_part,
                        .own_strip = static_cast<uint32_t>(own_strip),
                        .token_atom = static_cast<uint32_t>(first_atom_ +
                                                            (is_fc1 ? 0 : place_.live_idx * num_atoms))}));
    asm volatile(""
                 : "+r"(work_), "+r"(place_.live_idx),
                   "+r"(place_.strip_idx));  // Or this would wait until it is needed.
  }

  // Fills the ring, and fetches the scales and biases that lie apart.
  __device__ void start() {
    if (lane_ < num_all_) start_own_piece();
    if constexpr (ptx::kIsBeforeHopper) {
      __syncwarp();
#pragma unroll 1
      for (int idx = 0; idx < std::min(num_all_, int{kGemvStages}); ++idx)
        copy_by_lanes(idx, (ring_.idx() + idx) % kGemvStages);
    }
  }

  // Leaves the parts in shared memory, as [part][token][row].
  template <int kGemmIdx>
  __device__ void multiply() {
    constexpr Operand kOperand = kOperandOf<Weights>;
    const GemvGemm& gemm = params_.plan.gemms[kGemmIdx];
    const int num_tokens = kIsLinear ? params_.call.num_tokens : 1;
    const StageShape shape{.strips = 1, .token_rows = num_tokens, .atoms = kAtoms, .k_split = 1};
    if (kGemmIdx == 0 && has_atom_scales(Weights::kPacking)) wait_for_terms(), __syncwarp();
    WarpSums<1, kOctetSums> warp_sums{};
    auto& [sums] = warp_sums;
#pragma unroll 1
    for (int idx = kGemmIdx == 0 ? 0 : num_fc1_; idx < (kGemmIdx == 0 ? num_fc1_ : num_all_); ++idx) {
      const auto piece = __builtin_bit_cast(Work, __shfl_sync(ptx::kAllLanes, work_, idx));
      shared_.landed[warp_][ring_.idx()].wait(ring_.parity());
      MmaLoop::multiply<Weights, 1>(
          {.first_tokens =
               shared_.at(gemm.tokens_offset + piece.token_atom * shape.token_atom_bytes(kOperand)),
           .first_token_scales =
               shared_.at(gemm.token_scales_offset + piece.token_atom * shape.scale_atom_bytes(kOperand)),
           .token_atom_bytes = shape.token_atom_bytes(kOperand),
           .scale_atom_bytes = shape.scale_atom_bytes(kOperand),
           .atom_scales = atom_scales(idx),
           .weights = reinterpret_cast<const typename Weights::Atom*>(stage(ring_.idx())),
           .num_strips = 1,
           .first_atom = 0,
           .end_atom = static_cast<int>(piece.num_atoms),
           .shape = shape,
           .lane = lane_,
           .is_last = false},
          warp_sums);
      __syncwarp();
      if constexpr (ptx::kIsBeforeHopper) {
        if (idx + kGemvStages < num_all_) copy_by_lanes(idx + kGemvStages, ring_.idx());
      } else {
        if (lane_ == idx + kGemvStages && lane_ < num_all_) copy_to(ring_.idx());
      }
      __syncwarp();
      ring_.advance(kGemvStages);
      if (!piece.ends_part) continue;
      const int token = lane_ % 4 * 2;
      float2* pairs = shared_.at<float2>(params_.plan.parts_offset) +
                      ((warp_ + piece.own_strip) * num_tokens + token) * (kStripRows / 2) + lane_ / 4;
      if (token < num_tokens) pairs[0] = {sums[0], sums[2]};
      if (token + 1 < num_tokens) pairs[kStripRows / 2] = {sums[1], sums[3]};
      sums = {};
    }
    wait_for_terms();
  }

  // After FC1: lets FC2's first pieces land, so that the ring can be filled anew.
  __device__ void drain() {
#pragma unroll 1
    for (int idx = num_fc1_; idx < std::min(num_all_, num_fc1_ + kGemvStages); ++idx) {
      shared_.landed[warp_][ring_.idx()].wait(ring_.parity());
      ring_.advance(kGemvStages);
    }
    __syncwarp();
  }

 private:
  static constexpr int kAtomBytes = atom_shape(Weights::kPacking).bytes,
                       kAtoms = piece_atoms(kAtomBytes, ptx::kArchitecture);

  // What the whole warp needs to know of a piece. A block has at most 512 pieces.
  struct Work {
    uint32_t num_atoms : 3, ends_part : 1, own_strip : 12, token_atom : 16;
  };

  [[nodiscard]] __device__ Work work() const { return __builtin_bit_cast(Work, work_); }
  [[nodiscard]] __device__ int gemm_idx() const { return kIsLinear || lane_ < num_fc1_ ? 0 : 1; }
  [[nodiscard]] __device__ std::byte* stage(int stage_idx) const {
    return shared_.at(params_.plan.ring_offset + (stage_idx * kGemvWarps + warp_) * params_.plan.stage_bytes);
  }
  [[nodiscard]] __device__ AtomScales* atom_scales(int piece_idx) const {
    return shared_.at<AtomScales>(params_.plan.atom_scales_offset) +
           (piece_idx * kGemvWarps + warp_) * kAtoms;
  }

  __device__ void start_own_piece() {
    const ExpertLayout& layout = params_.spec.layout;
    const GemmLayout& matrix = params_.matrices[gemm_idx()];
    expert_idx_ = kIsLinear ? 0 : shared_.live[place_.live_idx].expert_idx;
    const std::byte* expert = kIsLinear ? params_.call.packed : params_.call.expert(expert_idx_, layout);
    from_ = expert + matrix.atom_offset(place_.strip_idx, first_atom_, kAtomBytes);
    if constexpr (has_atom_scales(Weights::kPacking)) {
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        ptx::copy_16_bytes(atom_scales(lane_) + atom,
                           expert + matrix.atom_scale_offset(place_.strip_idx, first_atom_ + atom),
                           atom < work().num_atoms, false);
      }
    }
    if (!ptx::kIsBeforeHopper && lane_ < kGemvStages) copy_to((ring_.idx() + lane_) % kGemvStages);
    if (first_atom_ == 0) fetch_terms(expert, matrix);
  }

  // The whole warp calls this. Once a piece has landed, so have all of the lanes' earlier copies.
  __device__ void copy_by_lanes(int piece_idx, int stage_idx) const {
    const auto of_piece = [&](auto own) { return __shfl_sync(ptx::kAllLanes, own, piece_idx); };
    const int num_atoms = of_piece(static_cast<int>(work().num_atoms));
    const uint32_t to = ptx::shared_address(stage(stage_idx));
    if constexpr (is_row_major(Weights::kPacking)) {
      const RowMajorMatrix matrix = row_major_matrix(
          params_.call, params_.spec.layout, params_.matrices[of_piece(gemm_idx())], of_piece(expert_idx_));
      const int strip_idx = of_piece(place_.strip_idx), first_atom = of_piece(first_atom_);
#pragma unroll 1
      for (int atom = 0; atom < num_atoms; ++atom)
        matrix.copy_atoms(to + atom * kAtomBytes, {strip_idx, 1}, first_atom + atom);
    } else {
      const auto* from = __builtin_bit_cast(const std::byte*, of_piece(__builtin_bit_cast(uint64_t, from_)));
#pragma unroll
      for (int done = 0; done < kAtoms * kAtomBytes; done += kWarpLanes * kVectorBytes) {
        const int offset = done + lane_ * kVectorBytes;
        ptx::stream_16_bytes<0>(to + offset, from + offset, offset < num_atoms * kAtomBytes);
      }
    }
    shared_.landed[warp_][stage_idx].arrive_after_copies();
  }

  // Where weights come by such copies too, the wait would be for them, and their barriers do instead.
  static __device__ void wait_for_terms() {
    if constexpr (!ptx::kIsBeforeHopper) ptx::wait_for_copies();
  }

  __device__ void copy_to(int stage_idx) const {
    ptx::Barrier& landed = shared_.landed[warp_][stage_idx];
    const int num_atoms = static_cast<int>(work().num_atoms);
    const ptx::L2Policy policy = ptx::l2_policy(true);
    landed.arrive_expecting(num_atoms * kAtomBytes);
    if constexpr (is_row_major(Weights::kPacking)) {
#pragma unroll 1
      for (int atom = 0; atom < num_atoms; ++atom) {
        ptx::copy_box(
            stage(stage_idx) + atom * kAtomBytes,
            params_.weight_maps[gemm_idx()].of(params_.call, expert_idx_),
            {(first_atom_ + atom) * kAtomK, place_.strip_idx * kStripRows, params_.call.row_of(expert_idx_)},
            landed, policy);
      }
    } else {
      ptx::copy_bulk(stage(stage_idx), from_, num_atoms * kAtomBytes, landed, policy);
    }
  }

  __device__ void fetch_terms(const std::byte* expert, const GemmLayout& matrix) const {
    StripTerms& terms = shared_.at<StripTerms>(params_.plan.gemms[gemm_idx()].terms_offset)[work().own_strip];
    ptx::copy_16_bytes(&terms.header, expert + matrix.scales_offset, true, false);
    if (matrix.row_scales_offset == 0 && matrix.biases_offset == 0) return;
    const std::byte* column = expert + place_.strip_idx * kStripRows * sizeof(float);
#pragma unroll
    for (int row = 0; row < kStripRows; row += 4) {
      ptx::copy_16_bytes(&terms.scales[row], column + matrix.row_scales_offset + row * sizeof(float),
                         matrix.row_scales_offset != 0, false);
      ptx::copy_16_bytes(&terms.biases[row], column + matrix.biases_offset + row * sizeof(float),
                         matrix.biases_offset != 0, false);
    }
  }

  const GemvParams& params_;
  GemvShared& shared_;
  int lane_, warp_;
  Cursor ring_;
  int num_fc1_ = 0, num_all_ = 0;  // Of the warp's pieces.
  // The rest is of the lane's own piece.
  uint32_t work_ = 0;
  StripPlace place_{};
  int first_atom_ = 0, expert_idx_ = 0;
  const std::byte* from_ = nullptr;
};

// The results of two neighbouring rows of a strip, for one token, once all warps have left their parts.
template <class Weights, int kGemmIdx>
__device__ float2 add_parts(const GemvParams& params, GemvShared& shared, const GemmShare& share,
                            int own_strip, int num_tokens, int token, int pair_idx) {
  const GemvGemm& gemm = params.plan.gemms[kGemmIdx];
  const GemmLayout& matrix = params.matrices[kGemmIdx];
  const int first_warp = quotient(own_strip * gemm.strip_pieces, share.warp_pieces),
            last_warp = quotient((own_strip + 1) * gemm.strip_pieces - 1, share.warp_pieces);
  const StripTerms& terms = shared.at<StripTerms>(gemm.terms_offset)[own_strip];
  float2 scale{terms.header.even * Weights::kDecodeFactor, terms.header.odd * Weights::kDecodeFactor}, bias{},
      sum{};
  if (matrix.row_scales_offset != 0)
    scale = {scale.x * terms.scales[2 * pair_idx], scale.y * terms.scales[2 * pair_idx + 1]};
  if (matrix.biases_offset != 0) bias = {terms.biases[2 * pair_idx], terms.biases[2 * pair_idx + 1]};
  const float2* pairs = shared.at<float2>(params.plan.parts_offset) +
                        (own_strip * num_tokens + token) * (kStripRows / 2) + pair_idx;
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int first = first_warp; first <= last_warp; first += kAtOnce) {
#pragma unroll
    for (int warp = first; warp < first + kAtOnce; ++warp) {
      const float2 part = warp <= last_warp ? pairs[warp * num_tokens * (kStripRows / 2)] : float2{};
      sum = {sum.x + part.x, sum.y + part.y};
    }
  }
  return {fmaf(sum.x, scale.x, bias.x), fmaf(sum.y, scale.y, bias.y)};
}

}  // namespace moesaic::gpu
