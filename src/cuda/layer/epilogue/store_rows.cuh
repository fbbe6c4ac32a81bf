// What becomes of a warpgroup's accumulators where tokens are the MMA's rows. Lane 4g + t of its warp w has
// the tokens 16w + g and 16w + g + 8, and of each strip the rows 4t to 4t + 3:
//
//   sum of the strip   0      1        2      3        4        5        6        7
//   token              first  first    second second   first    first    second   second
//   row                4t     4t + 2   4t     4t + 2   4t + 1   4t + 3   4t + 1   4t + 3
//
// So with a gate, a lane has gate and up for two neighbouring columns, and four lanes have a token's whole
// tile.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/layer/epilogue/activation.cuh"
#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/rows/operand_rows.cuh"
#include "cuda/layer/rows/rounding.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/copy.cuh"

namespace moesaic::gpu {

constexpr int kStripSums = 8;
using TileSums = std::array<float, std::size_t{kMaxTileStrips} * kStripSums>;

// For each of the lane's two tokens, and each strip: rows 4t and 4t + 2 in x and y, and the others in z and
// w. With two warps to a scheduler, only the tokens' independent work hides the instructions' latencies.
constexpr int kLaneTokens = 2;
using TileResults = LaneResults<std::size_t{kLaneTokens} * kMaxTileStrips>;

struct WarpgroupShare {
  int first_row;
  Span strips;  // Of the stage, which may have room for more than the tile has.
};

__device__ inline WarpgroupShare warpgroup_share(const StageShape& stage) {
  const int idx = ptx::warp_idx() / kWarpgroupWarps, strips = stage.strips;
  if (stage.token_rows > kWarpgroupTokens) return {idx * kWarpgroupTokens, {0, strips}};
  return {0, {idx * strips / 2, strips / 2}};
}

// The lane's first token, among its warpgroup's.
__device__ inline int lane_row() {
  return ptx::warp_idx() % kWarpgroupWarps * 2 * kOctetTokens + ptx::lane_idx() / 4;
}

__device__ inline void prefetch_row_terms(const LayerParams& params, const Task& tile) {
  const GemmLayout& gemm = params.gemm(tile.kind).layout;
  const int64_t offset = ptx::thread_idx() == 0   ? gemm.row_scales_offset
                         : ptx::thread_idx() == 1 ? gemm.biases_offset
                                                  : 0;
  constexpr int kStripBytes = kStripRows * sizeof(float);
  if (offset != 0)
    ptx::prefetch_to_l2(params.expert(tile.expert_idx) + offset + tile.span.first * kStripBytes,
                        tile.span.count * kStripBytes);
}

// `strips` are the warpgroup's, within the matrix.
__device__ __forceinline__ void apply_row_terms(const LayerParams& params, const TaskSlot& slot, Span strips,
                                                TileSums& sums) {
  const Task& tile = slot.task;
  const GemmLayout& gemm = params.gemm(tile.kind).layout;
  const auto for_each_term = [&](int64_t offset, auto apply) {
    const float4* terms = reinterpret_cast<const float4*>(params.expert(tile.expert_idx) + offset) +
                          4 * strips.first + ptx::lane_idx() % 4;
#pragma unroll
    for (int strip = 0; strip < kMaxTileStrips; ++strip) {
      // A branch also keeps the compiler from starting all the loads at once, and running out of registers.
      if (strip % 8 == 0 && strip >= strips.count) break;
      const float4 rows = terms[4 * std::min(strip, strips.count - 1)];
      const std::array<float, kStripSums> by_sum{rows.x, rows.z, rows.x, rows.z,
                                                 rows.y, rows.w, rows.y, rows.w};
#pragma unroll
      for (int i = 0; i < kStripSums; ++i) apply(sums[strip * kStripSums + i], by_sum[i]);
    }
  };
  const GemmScales header = slot.scales[LayerParams::gemm_idx(tile.kind)];
  if (gemm.row_scales_offset != 0) {
    for_each_term(gemm.row_scales_offset, [](float& sum, float scale) { sum *= scale; });
  } else if (ptx::uniform(header.even != 1 || header.odd != 1)) {
#pragma unroll
    for (int i = 0; i < sums.size(); ++i)
      sums[i] *= i % kStripSums < kStripSums / 2 ? header.even : header.odd;
  }
  if (gemm.biases_offset != 0 && tile.k_part == 0)
    for_each_term(gemm.biases_offset, [](float& sum, float bias) { sum += bias; });
}

// The lane's tokens' rows of the output, from the warpgroup's first column on.
struct RowDestination {
  Rows rows;        // From the first token.
  int rows_left;    // Counted from that one.
  int num_columns;  // That are to be stored.

  [[nodiscard]] __device__ std::byte* row(int token) const { return rows.row(token * kOctetTokens); }
  [[nodiscard]] __device__ int columns_of(int token) const {
    return token * kOctetTokens < rows_left ? num_columns : 0;
  }
};

// Two neighbouring lanes trade strips, so that each stores 16 bytes.
template <bool kIsFp16>
__device__ __forceinline__ void store_16_bit(const RowDestination& to, const TileResults& results) {
  constexpr int kRunStrips = 4;
  const int t = ptx::lane_idx() % 4, lane_column = t % 2 * kStripRows + t / 2 * 8;
  const bool is_odd = t % 2 == 1;
  const auto rounded = [](float4 four) {
    return uint2{round_pair(four.x, four.z, kIsFp16), round_pair(four.y, four.w, kIsFp16)};
  };
#pragma unroll
  for (int first_strip = 0; first_strip < kMaxTileStrips; first_strip += kRunStrips) {
    if (first_strip * kStripRows >= to.num_columns) break;
    std::array<uint4, kRunStrips> vectors;
#pragma unroll
    for (int i = 0; i < kRunStrips; ++i) {
      const float4* pair = &results[i / 2 * kMaxTileStrips + first_strip + i % 2 * 2];
      const uint2 first = rounded(pair[0]), second = rounded(pair[1]);
      const uint32_t x = __shfl_xor_sync(ptx::kAllLanes, is_odd ? first.x : second.x, 1);
      const uint32_t y = __shfl_xor_sync(ptx::kAllLanes, is_odd ? first.y : second.y, 1);
      vectors[i] = is_odd ? uint4{x, y, second.x, second.y} : uint4{first.x, first.y, x, y};
    }
#pragma unroll
    for (int i = 0; i < kRunStrips; ++i) {
      const int column = lane_column + (first_strip + i % 2 * 2) * kStripRows;
      ptx::store_if(column < to.columns_of(i / 2), to.row(i / 2) + 2 * column, vectors[i]);
    }
  }
}

__device__ __forceinline__ void store_fp32(const RowDestination& to, bool is_gated,
                                           const TileResults& results) {
  const int t = ptx::lane_idx() % 4;
#pragma unroll
  for (int strip = 0; strip < kMaxTileStrips; ++strip) {
    if (strip * kStripRows >= to.num_columns) break;
#pragma unroll
    for (int token = 0; token < kLaneTokens; ++token) {
      const float4 four = results[token * kMaxTileStrips + strip];
      const bool has_token = to.columns_of(token) > 0;
      ptx::store_if(has_token && is_gated, to.row(token) + (4 * strip + t) * sizeof(float2),
                    float2{four.x, four.y});
      ptx::store_if(has_token && !is_gated, to.row(token) + (4 * strip + t) * sizeof(float4),
                    __builtin_bit_cast(uint4, (float4{four.x, four.z, four.y, four.w})));
    }
  }
}

// For a linear layer's output that cannot be stored in vectors.
__device__ __forceinline__ void store_scattered(const StridedMatrix& out, int first_token, int first_column,
                                                const RowDestination& to, const TileResults& results) {
  const int lane_column = ptx::lane_idx() % 4 * 4;
  const bool is_fp16 = out.dtype == DType::kFp16;
#pragma unroll
  for (int idx = 0; idx < results.size(); ++idx) {
    const float4 four = results[idx];
    uint64_t numbers = round_pair(four.x, four.z, is_fp16) | uint64_t{round_pair(four.y, four.w, is_fp16)}
                                                                 << 32;
    const int token = idx / kMaxTileStrips, first = idx % kMaxTileStrips * kStripRows + lane_column;
#pragma unroll 1
    for (int column = first; column < std::min(first + 4, to.columns_of(token)); ++column, numbers >>= 16)
      out.at<uint16_t>(first_token + token * kOctetTokens, first_column + column) = numbers;
  }
}

// Of each token's whole tile, whose other half the other warpgroup may have.
__device__ __forceinline__ float2 tile_amax(SharedState<kWideBlock>& shared, bool has_half,
                                            const std::array<SegmentBatch, kLaneTokens>& runs) {
  constexpr int kOtherWarpgroup = kWarpgroupWarps * kWarpLanes;
  const float2 amax{max_over_lanes<4>(batch_amax(runs[0])), max_over_lanes<4>(batch_amax(runs[1]))};
  if (!has_half) return amax;
  MathBarrier<kWideBlock>::sync();
  shared.maxima[ptx::thread_idx()] = amax;
  MathBarrier<kWideBlock>::sync();
  const float2 other = shared.maxima[ptx::thread_idx() ^ kOtherWarpgroup];
  return {ptx::max_or_nan(amax.x, other.x), ptx::max_or_nan(amax.y, other.y)};
}

// A gated tile of all the strips is one block of FC2's input. Columns beyond the matrix become zeros.
__device__ __forceinline__ void store_rounded(const LayerParams& params, SharedState<kWideBlock>& shared,
                                              const TaskSlot& slot, int row, Span room, int num_strips,
                                              const TileResults& results) {
  constexpr int kRunStrips = kLaneColumns / 2, kHalfStrips = kMaxTileStrips / 2;
  const Task& tile = slot.task;
  const int lane = ptx::lane_idx();
  std::array<SegmentBatch, kLaneTokens> runs;
#pragma unroll
  for (int idx = 0; idx < results.size(); ++idx) {
    const int strip = idx % kMaxTileStrips, run = strip / kRunStrips;
    float* pair = &runs[idx / kMaxTileStrips][run][strip % kRunStrips * 2];
    pair[0] = run * kRunStrips < num_strips ? results[idx].x : 0,
    pair[1] = run * kRunStrips < num_strips ? results[idx].y : 0;
  }
  const float2 amax = tile_amax(shared, room.count == kHalfStrips, runs);
  // Even lanes work out the first token's scale and odd ones the second's, since divisions do not overlap.
  const BlockScale own = block_scale(input_format_of<Fp8ForFp8>(params.spec), lane % 2 == 0 ? amax.x : amax.y,
                                     slot.scales[1].input);
  const float own_reciprocal =
      1 / own.unit;  // Where the unit itself is needed, it is stored, and the same for both.

  const GemmInput& to = params.gemms[1].input;
  const int block_idx = tile.span.first / kMaxTileStrips, first_row = tile.rows.first + row,
            rows_left = tile.rows.count - row;
  const int own_row = lane % 2 * kOctetTokens;
  ptx::store_if(own_row < rows_left && lane % 4 < 2 && room.first == 0,
                to.scales.row(first_row + own_row) + block_idx * sizeof(float), __float_as_uint(own.value));
  const Rows codes{to.values.row(first_row) + block_idx * kFp8AtomK + room.first * (kStripRows / 2) +
                       lane % 4 * kVectorBytes,
                   to.values.row_bytes};
#pragma unroll
  for (int token = 0; token < kLaneTokens; ++token)
    divide(runs[token], own, __shfl_sync(ptx::kAllLanes, own_reciprocal, token, kLaneTokens));
  std::array<OperandWords<4>, 2 * kLaneTokens> words;  // Each has the lane's two columns of two strips.
#pragma unroll
  for (int i = 0; i < words.size(); ++i) {
    const uint2 low = fp8_codes(runs[i / 2][i % 2 * 2]), high = fp8_codes(runs[i / 2][i % 2 * 2 + 1]);
    words[i] = {{low.x, low.y, high.x, high.y}};
    transpose_words(words[i], lane);
  }
#pragma unroll
  for (int i = 0; i < words.size(); ++i) {
    const OperandWords<4>& four = words[i];
    ptx::store_if(i / 2 * kOctetTokens < rows_left && i % 2 * kHalfStrips < room.count,
                  codes.row(i / 2 * kOctetTokens) + i % 2 * (kFp8AtomK / 2),
                  uint4{__byte_perm(four[0], four[1], 0x5410), __byte_perm(four[2], four[3], 0x5410),
                        __byte_perm(four[0], four[1], 0x7632), __byte_perm(four[2], four[3], 0x7632)});
  }
}

__device__ __forceinline__ void store_rows(const LayerParams& params, SharedState<kWideBlock>& shared,
                                           const TaskSlot& slot, TileSums& sums) {
  const Task& tile = slot.task;
  const Gemm& gemm = params.gemm(ptx::uniform(tile.kind));
  const GemmOutput& output = gemm.output;
  const auto [first_row, room] = warpgroup_share(tile.stage);
  const Span strips{tile.span.first + room.first,
                    ptx::uniform(std::min(room.count, tile.span.count - room.first))};
  apply_row_terms(params, slot, strips, sums);
  TileResults results;
#pragma unroll
  for (int idx = 0; idx < results.size(); ++idx) {
    const float* own = &sums[idx % kMaxTileStrips * kStripSums + idx / kMaxTileStrips * 2];
    results[idx] = {own[0], own[1], own[4], own[5]};
  }
  if (output.activates != Activates::kNo) activate(params.spec.activation, results);
  const int row = first_row + lane_row();
  if (output.store == Store::kRounded)
    return store_rounded(params, shared, slot, row, {room.first, ptx::uniform(room.count)}, strips.count,
                         results);

  // In the workspace a strip's padding is stored too, since whole vectors of it will be read.
  const int first_column = strips.first * kStripRows,
            output_row = (output.is_batch ? tile.chunk.first : 0) + tile.rows.first + row;
  const bool is_gated = output.activates == Activates::kGated;
  const int column_offset =
      tile.k_part * output.k_part_bytes + first_column * (output.store == Store::kFp32 && !is_gated ? 4 : 2);
  const RowDestination to{
      .rows = {output.rows.row(output_row) + column_offset, output.rows.row_bytes},
      .rows_left = tile.rows.count - row,
      .num_columns = ptx::uniform(std::min(
          strips.count * kStripRows, output.is_batch ? gemm.layout.num_rows - first_column : INT32_MAX))};
  if (output.store == Store::kBf16) {
    store_16_bit<false>(to, results);
  } else if (output.store == Store::kFp16) {
    store_16_bit<true>(to, results);
  } else if (output.store == Store::kFp32) {
    store_fp32(to, is_gated, results);
  } else {
    store_scattered(params.call.out, output_row, first_column, to, results);
  }
}

}  // namespace moesaic::gpu
