// What becomes of a strip's accumulators: scales, biases, the activation, and rounding from FP32.
// Each warp stores its own strip and meets no other, so one warpgroup's stores overlap another's MMAs.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/layer/engines/operands.cuh"
#include "cuda/layer/epilogue/activation.cuh"
#include "cuda/layer/epilogue/round_results.cuh"
#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/copy.cuh"

namespace moesaic::gpu {

// Starts copying the strip's row scales and biases, where it has any, so that the main loop hides the wait.
template <BlockShape kShape>
__device__ void fetch_row_terms(const LayerParams& params, SharedState<kShape>& shared, const Task& task,
                                int terms_idx, int strip_idx) {
  const GemmLayout& gemm = params.gemm(task.kind).layout;
  if (gemm.row_scales_offset == 0 && gemm.biases_offset == 0) return;
  const int lane = ptx::lane_idx();
  const int64_t offset = lane < kStripRows ? gemm.row_scales_offset : gemm.biases_offset;
  const auto* column = reinterpret_cast<const float*>(params.expert(task.expert_idx) + offset);
  ptx::copy_4_bytes(&shared.row_terms[terms_idx][lane],
                    column + (task.span.first + strip_idx) * kStripRows + lane % kStripRows, offset != 0);
}

struct StripLane {
  int terms_idx;  // Among the block's row_terms.
  int strip_idx;  // Within the tile.
  int lane;
  Span rows;  // The warp's, within the tile's.
};

// result = accumulator x scale + bias, for the lane's even row (x) and odd row (y).
struct RowTerms {
  float2 scale, bias;

  [[nodiscard]] __device__ float4 applied_to(const float* octet_sums) const {
    return {ptx::pinned_fma(octet_sums[0], scale.x, bias.x), ptx::pinned_fma(octet_sums[1], scale.x, bias.x),
            ptx::pinned_fma(octet_sums[2], scale.y, bias.y), ptx::pinned_fma(octet_sums[3], scale.y, bias.y)};
  }
};

template <BlockShape kShape>
__device__ RowTerms row_terms(const LayerParams& params, const SharedState<kShape>& shared,
                              const TaskSlot& slot, StripLane own, float decode_factor) {
  const Task& task = slot.task;
  const GemmLayout& gemm = params.gemm(task.kind).layout;
  const GemmScales stored = slot.scales[LayerParams::gemm_idx(task.kind)];
  if (params.spec.input_format == InputFormat::kNvfp4) {
    const bool has_own_scale = task.kind == TaskKind::kFc1 && params.call.has_quantized_tokens();
    decode_factor *= has_own_scale ? *params.call.x_global_scale : stored.input;
  }
  RowTerms terms{.scale = {stored.even * decode_factor, stored.odd * decode_factor}, .bias = {0, 0}};
  if (gemm.row_scales_offset == 0 && gemm.biases_offset == 0) return terms;

  ptx::wait_for_copies();
  __syncwarp();
  const auto* fetched =
      reinterpret_cast<const float2*>(shared.row_terms[own.terms_idx].data()) + own.lane / 4;
  if (gemm.row_scales_offset != 0) terms.scale = {terms.scale.x * fetched[0].x, terms.scale.y * fetched[0].y};
  if (gemm.biases_offset != 0 && task.k_part == 0) terms.bias = fetched[kStripRows / 2];
  return terms;
}

// Where a lane's results go. It is worked out once, since loads queue behind the stores once those begin.
struct Destination {
  Store store;
  Rows rows;      // From the lane's first row and column.
  int rows_left;  // Counted from that row.
};

// Lane 4g + t has the tokens 2t and 2t + 1 of each octet: their column g with a gate, and otherwise their
// columns 2g and 2g + 1. Gated 16-bit results are transposed, to columns 2t and 2t + 1 of token g.
__device__ inline Destination destination_of(const Gemm& gemm, const Task& task, StripLane own) {
  const GemmOutput& output = gemm.output;
  const int g = own.lane >> 2, t = own.lane & 3,
            first_column = (task.span.first + own.strip_idx) * kStripRows;
  const bool is_gated = output.activates == Activates::kGated, is_fp32 = output.store == Store::kFp32;
  const bool transposes = is_gated && !is_fp32;
  const int row = transposes ? g : 2 * t;
  const int column = is_gated ? first_column / 2 + (transposes ? 2 * t : g) : first_column + 2 * g;
  // In the workspace a strip's padding is stored too, as zeros, since whole vectors of it will be read.
  const bool is_stored = (output.is_batch ? column : first_column) < gemm.layout.num_rows;
  std::byte* first_row =
      output.rows.row((output.is_batch ? task.chunk.first : 0) + task.rows.first + own.rows.first + row);
  return {.store = output.store,
          .rows = {first_row + (task.k_part * output.k_part_bytes + column * (is_fp32 ? 4 : 2)),
                   output.rows.row_bytes},
          .rows_left = is_stored ? own.rows.count - row : 0};
}

template <size_t kOctets>
__device__ void store_gated(const Destination& to, const LaneResults<kOctets>& results) {
  const auto store = [&](int row, uint32_t word) {
    ptx::store_if(row < to.rows_left, to.rows.row(row), word);
  };
  if (to.store == Store::kFp32) {
#pragma unroll
    for (int octet = 0, row = 0; octet < kOctets; ++octet, row += kOctetTokens) {
      store(row, __float_as_uint(results[octet].x)), store(row + 1, __float_as_uint(results[octet].y));
    }
  } else {
#pragma unroll
    for (int octet = 0, row = 0; octet < kOctets; ++octet, row += kOctetTokens) {
      store(row,
            ptx::transpose_matrix(round_pair(results[octet].x, results[octet].y, to.store == Store::kFp16)));
    }
  }
}

// Calls visit(row, even column's result, odd column's) for each of the lane's tokens.
template <size_t kOctets, class Visitor>
__device__ void for_each_token(const LaneResults<kOctets>& results, Visitor visit) {
#pragma unroll
  for (int octet = 0, row = 0; octet < kOctets; ++octet, row += kOctetTokens) {
    visit(row, results[octet].x, results[octet].z), visit(row + 1, results[octet].y, results[octet].w);
  }
}

template <size_t kOctets>
__device__ void store_plain(const Destination& to, const LaneResults<kOctets>& results) {
  const auto store = [&](int row, auto pair) { ptx::store_if(row < to.rows_left, to.rows.row(row), pair); };
  if (to.store == Store::kBf16) {
    for_each_token(results,
                   [&](int row, float even, float odd) { store(row, round_pair(even, odd, false)); });
  } else if (to.store == Store::kFp16) {
    for_each_token(results, [&](int row, float even, float odd) { store(row, round_pair(even, odd, true)); });
  } else {
    for_each_token(results, [&](int row, float even, float odd) { store(row, float2{even, odd}); });
  }
}

// For a linear layer's output whose columns cannot be stored in pairs.
template <size_t kOctets>
__device__ void store_strided(const LayerParams& params, const Task& task, StripLane own, int rows_left,
                              const LaneResults<kOctets>& results) {
  const StridedMatrix& out = params.call.out;
  const int first_token = task.chunk.first + task.rows.first + own.rows.end() - rows_left;
  const int column = (task.span.first + own.strip_idx) * kStripRows + own.lane / 4 * 2;
  for_each_token(results, [&](int row, float even, float odd) {
    if (row >= rows_left) return;
    const uint32_t pair = round_pair(even, odd, out.dtype == DType::kFp16);
    out.at<uint16_t>(first_token + row, column) = pair;
    if (column + 1 < params.spec.layout.intermediate)
      out.at<uint16_t>(first_token + row, column + 1) = pair >> 16;
  });
}

// Registers cannot be indexed, so each batch has its own few instructions here, and all share the rest.
template <int kOctets, int kFirstBatch = 0, size_t kNumSums>
__device__ LaneResults<kOctets> scale_batch(const std::array<float, kNumSums>& sums, int batch_idx,
                                            RowTerms terms) {
  if constexpr ((kFirstBatch + 1) * kOctets * kOctetSums < kNumSums) {
    if (batch_idx > kFirstBatch) return scale_batch<kOctets, kFirstBatch + 1>(sums, batch_idx, terms);
  }
  LaneResults<kOctets> results;
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    results[octet] = terms.applied_to(&sums[(kFirstBatch * kOctets + octet) * kOctetSums]);
  }
  return results;
}

// FC2's case. Its K may be so short that the loop below would cost as much as the tile's MMAs.
template <size_t kNumSums>
__device__ void store_unrolled(const Destination& to, int num_rows, RowTerms terms,
                               const std::array<float, kNumSums>& sums) {
#pragma unroll
  for (int octet = 0, row = 0; octet < kNumSums / kOctetSums; ++octet, row += kOctetTokens) {
    if (row >= num_rows) break;
    const float4 result = terms.applied_to(&sums[octet * kOctetSums]);
    ptx::store_if(row < to.rows_left, to.rows.row(row), round_pair(result.x, result.z, false));
    ptx::store_if(row + 1 < to.rows_left, to.rows.row(row + 1), round_pair(result.y, result.w, false));
  }
}

// FC2's case when there is no sum task: weighs the results, and adds them to their tokens' rows.
template <bool kIsFp16, size_t kNumSums>
__device__ void add_to_output(const Gemm& gemm, const Task& task, const RowTarget* targets, StripLane own,
                              RowTerms terms, const std::array<float, kNumSums>& sums) {
  const int column = (task.span.first + own.strip_idx) * kStripRows + own.lane / 4 * 2;
  const Rows out{gemm.output.rows.row(task.chunk.first) + 2 * column, gemm.output.rows.row_bytes};
  const int num_rows = own.rows.count, first_row = own.lane % 4 * 2;
  const int rows_left = column < gemm.layout.num_rows ? num_rows - first_row : 0;
  const auto* pairs =
      static_cast<const RowTarget*>(__builtin_assume_aligned(targets + own.rows.first + first_row, 16));
#pragma unroll
  for (int octet = 0, row = 0; octet < kNumSums / kOctetSums; ++octet, row += kOctetTokens) {
    if (row >= num_rows) break;
    const float4 result = terms.applied_to(&sums[octet * kOctetSums]);
    const auto add = [&](int idx, float even, float odd) {
      const auto [token, weight] = pairs[idx];
      ptx::add_pair_if<kIsFp16>(idx < rows_left, out.row(token),
                                round_pair(even * weight, odd * weight, kIsFp16));
    };
    add(row, result.x, result.z), add(row + 1, result.y, result.w);
  }
}

template <int kBatchOctets, bool kMayRound, size_t kNumSums, BlockShape kShape>
__device__ void store_strip(const LayerParams& params, SharedState<kShape>& shared, const TaskSlot& slot,
                            StripLane own, float decode_factor, const std::array<float, kNumSums>& sums) {
  constexpr int kBatchTokens = kBatchOctets * kOctetTokens;
  constexpr bool kHasOneBatch = kNumSums == kBatchOctets * kOctetSums;
  const Task& task = slot.task;
  const Gemm& gemm = params.gemm(task.kind);
  const RowTerms terms = row_terms(params, shared, slot, own, decode_factor);
  if (!ptx::kIsBeforeHopper && gemm.output.store == Store::kAdded) {
    const RowTarget* targets = shared.row_targets(params.plan, slot);
    return params.spec.dtype == DType::kFp16 ? add_to_output<true>(gemm, task, targets, own, terms, sums)
                                             : add_to_output<false>(gemm, task, targets, own, terms, sums);
  }
  const Activates activates = gemm.output.activates;
  Destination to = destination_of(gemm, task, own);
  if (!kHasOneBatch && activates == Activates::kNo && to.store == Store::kBf16) {
    return store_unrolled(to, own.rows.count, terms, sums);
  }
  const int num_batches = kHasOneBatch ? 1 : ceil_div<unsigned>(own.rows.count, kBatchTokens);
#pragma unroll 1
  for (int batch_idx = 0; batch_idx < num_batches; ++batch_idx) {
    LaneResults<kBatchOctets> results = scale_batch<kBatchOctets>(sums, batch_idx, terms);
    if (activates != Activates::kNo) activate(params.spec.activation, results);
    if (kMayRound && to.store == Store::kRounded) {
      keep_results(shared, own.strip_idx, batch_idx * kBatchTokens, own.rows.count, results);
    } else if (activates == Activates::kGated) {
      store_gated(to, results);
    } else if (to.store == Store::kStridedOut) {
      store_strided(params, task, own, to.rows_left, results);
    } else {
      store_plain(to, results);
    }
    to.rows.data = to.rows.row(kBatchTokens), to.rows_left -= kBatchTokens;
  }
}

}  // namespace moesaic::gpu
