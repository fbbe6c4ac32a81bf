// What becomes of a strip's accumulators: scales, biases, the activation, and rounding from FP32.
// Each warp stores its own strip and meets no other, so one warpgroup's stores overlap another's MMAs.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/engines/operands.cuh"
#include "cuda/parts/activation.cuh"
#include "cuda/parts/block.cuh"
#include "cuda/parts/columns.cuh"
#include "cuda/ptx/copy.cuh"

namespace moesaic::gpu {

// Starts copying the strip's row scales and biases, where it has any, so that the main loop hides the wait.
// This and all below are for the warps with the first part of K, so warp i has strip i.
__device__ inline void fetch_row_terms(const LayerParams& params, Block& block, const Task& task) {
  const GemmLayout& gemm = params.gemm(task.kind).layout;
  if (gemm.row_scales_offset == 0 && gemm.biases_offset == 0) return;
  const int strip_idx = ptx::warp_idx(), lane = ptx::lane_idx();
  const int64_t offset = lane < kStripRows ? gemm.row_scales_offset : gemm.biases_offset;
  const auto* column = reinterpret_cast<const float*>(params.expert(task.expert_idx) + offset);
  ptx::copy_4_bytes(&block.row_terms[strip_idx][lane],
                    column + (task.span.first + strip_idx) * kStripRows + lane % kStripRows, offset != 0);
}

// result = accumulator x scale + bias, for the lane's even row (x) and odd row (y).
struct RowTerms {
  float2 scale, bias;
};

__device__ inline RowTerms row_terms(const LayerParams& params, const Block& block, const TaskSlot& slot,
                                     float decode_factor) {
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
      reinterpret_cast<const float2*>(block.row_terms[ptx::warp_idx()].data()) + ptx::lane_idx() / 4;
  if (gemm.row_scales_offset != 0) terms.scale = {terms.scale.x * fetched[0].x, terms.scale.y * fetched[0].y};
  if (gemm.biases_offset != 0 && task.k_part == 0) terms.bias = fetched[kStripRows / 2];
  return terms;
}

// Where a batch of results goes. `first_row` is the first of the tile's rows that the batch has.
struct Destination {
  const GemmOutput& output;
  int first_row, rows_left;
  int first_column;  // Of the strip, before gating halves it.
  int end_column;
};

// With a gate, lane 4g + t has column g of two tokens.
template <size_t kOctets>
__device__ void store_gated(const Destination& to, const LaneResults<kOctets>& results) {
  const int lane = ptx::lane_idx(), g = lane / 4, t = lane % 4;
  const Rows rows = to.output.rows;
  if (to.output.store == Store::kFp32) {
    const Rows own{rows.row(to.first_row + 2 * t) + (to.first_column / 2 + g) * sizeof(float),
                   rows.row_bytes};
#pragma unroll
    for (int octet = 0, row = 0; octet < kOctets; ++octet, row += kOctetTokens) {
      ptx::store_if(row < to.rows_left - 2 * t, own.row(row), __float_as_uint(results[octet].x));
      ptx::store_if(row + 1 < to.rows_left - 2 * t, own.row(row + 1), __float_as_uint(results[octet].y));
    }
    return;
  }
  const Rows own{rows.row(to.first_row + g) + (to.first_column + 4 * t), rows.row_bytes};
#pragma unroll
  for (int octet = 0, row = 0; octet < kOctets; ++octet, row += kOctetTokens) {
    const uint32_t tokens = round_pair(results[octet].x, results[octet].y, to.output.store == Store::kFp16);
    ptx::store_if(row < to.rows_left - g, own.row(row), ptx::transpose_matrix(tokens));
  }
}

// Without, it has columns 2g and 2g + 1 of two tokens.
template <size_t kOctets>
__device__ void store_plain(const LayerParams& params, const Destination& to, int k_part,
                            const LaneResults<kOctets>& results) {
  const int lane = ptx::lane_idx(), first_row = to.first_row + lane % 4 * 2,
            column = to.first_column + lane / 4 * 2;
  const int rows_left = column < to.end_column ? to.rows_left - lane % 4 * 2 : 0;
  const auto for_each_token = [&](int element_bytes, auto store) {
    const Rows own{to.output.rows.row(first_row) + (k_part * to.output.k_part_bytes + column * element_bytes),
                   to.output.rows.row_bytes};
#pragma unroll
    for (int octet = 0, row = 0; octet < kOctets; ++octet, row += kOctetTokens) {
      store(row, own.row(row), results[octet].x, results[octet].z);
      store(row + 1, own.row(row + 1), results[octet].y, results[octet].w);
    }
  };
  const auto store_16_bit = [&](bool is_fp16) {
    for_each_token(2, [&](int row, std::byte* address, float even, float odd) {
      ptx::store_if(row < rows_left, address, round_pair(even, odd, is_fp16));
    });
  };

  if (to.output.store == Store::kBf16) {
    store_16_bit(false);
  } else if (to.output.store == Store::kFp16) {
    store_16_bit(true);
  } else if (to.output.store == Store::kFp32) {
    for_each_token(4, [&](int row, std::byte* address, float even, float odd) {
      ptx::store_if(row < rows_left, address, float2{even, odd});
    });
  } else {
    const StridedMatrix& out = params.call.out;
    for_each_token(0, [&](int row, std::byte*, float even, float odd) {
      const uint32_t pair = round_pair(even, odd, out.dtype == DType::kFp16);
      if (row < rows_left) out.at<uint16_t>(first_row + row, column) = pair;
      if (row < rows_left && column + 1 < to.end_column)
        out.at<uint16_t>(first_row + row, column + 1) = pair >> 16;
    });
  }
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
    const float* own = &sums[(kFirstBatch * kOctets + octet) * kOctetSums];
    results[octet] = {ptx::pinned_fma(own[0], terms.scale.x, terms.bias.x),
                      ptx::pinned_fma(own[1], terms.scale.x, terms.bias.x),
                      ptx::pinned_fma(own[2], terms.scale.y, terms.bias.y),
                      ptx::pinned_fma(own[3], terms.scale.y, terms.bias.y)};
  }
  return results;
}

template <int kBatchOctets, size_t kNumSums>
__device__ void store_strip(const LayerParams& params, const Block& block, const TaskSlot& slot,
                            float decode_factor, const std::array<float, kNumSums>& sums) {
  constexpr int kBatchTokens = kBatchOctets * kOctetTokens,
                kMaxBatches = kNumSums / (kBatchOctets * kOctetSums);
  const Task& task = slot.task;
  const Gemm& gemm = params.gemm(task.kind);
  const RowTerms terms = row_terms(params, block, slot, decode_factor);
  const int first_column = (task.span.first + ptx::warp_idx()) * kStripRows;
  if (first_column >= gemm.layout.num_rows) return;
  // In the workspace a strip's padding is stored too, as zeros, since whole vectors of it will be read.
  const int end_column = gemm.output.is_batch ? gemm.layout.num_rows : first_column + kStripRows;
#pragma unroll 1
  for (int batch_idx = 0; batch_idx < kMaxBatches; ++batch_idx) {
    const Destination to{.output = gemm.output,
                         .first_row = (gemm.output.is_batch ? task.chunk.first : 0) + task.rows.first +
                                      batch_idx * kBatchTokens,
                         .rows_left = task.rows.count - batch_idx * kBatchTokens,
                         .first_column = first_column,
                         .end_column = end_column};
    LaneResults<kBatchOctets> results = scale_batch<kBatchOctets>(sums, batch_idx, terms);
    if (gemm.output.activates) activate(params.spec.activation, results);
    if (gemm.output.activates && params.spec.layout.kind == LayerKind::kGatedExperts) {
      store_gated(to, results);
    } else {
      store_plain(params, to, task.k_part, results);
    }
    if (to.rows_left <= kBatchTokens) break;
  }
}

}  // namespace moesaic::gpu
