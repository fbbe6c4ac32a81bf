// A router's product on the tensor cores. The operands are small and are read once, so they go straight from
// global memory to registers.
//
// K is cut into kLogitParts parts, which warps take one at a time, and which are then added in order. A
// logit's bits therefore do not depend on the tile that it is in, nor on which kernel computes it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/integers.h"
#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/rows/source_rows.cuh"
#include "cuda/ptx/warp.cuh"
#include "plan/block_plan.h"
#include "route/product.h"

namespace moesaic::gpu {

// Lane 4g + t loads columns 8t to 8t + 7 of a run, in row g of each octet. That is not the order in which an
// MMA takes K, but it is the same for both operands.
constexpr int kRunColumns = 4 * kLaneColumns;

// What one warp multiplies.
struct LogitPart {
  const StridedMatrix &weight, &x;
  Span experts, tokens;
  int column, end_column;  // The first is the lane's.
};

__device__ inline LogitPart logit_part(const routing::Product& product, const StridedMatrix& weight,
                                       Span experts, Span tokens, int part_idx) {
  const int part_columns = ceil_div<unsigned>(product.hidden, kLogitParts * kRunColumns) * kRunColumns;
  const int first = part_idx * part_columns;
  return {weight,
          product.x,
          experts,
          tokens,
          first + ptx::lane_idx() % 4 * kLaneColumns,
          std::min(first + part_columns, product.hidden)};
}

// [octet of experts][octet of tokens]. Lane 4g + t has expert g, with tokens 2t and 2t + 1.
template <int kOctets>
using LogitSums = std::array<std::array<float2, kOctets>, kOctets>;

// For weights of the tokens' type, in vectors.
template <int kOctets>
__device__ LogitSums<kOctets> multiply_16_bit(const LogitPart& part) {
  constexpr int kRuns = 8 / kOctets, kPairs = ceil_div(kOctets, 2);  // An MMA takes two octets of experts.
  const int lane_row = ptx::lane_idx() / 4;
  std::array<std::array<std::array<float, 4>, kOctets>, kPairs> sums{};
#pragma unroll 1
  for (int column = part.column; column - column % kRunColumns < part.end_column;
       column += kRuns * kRunColumns) {
    const auto load = [&](const StridedMatrix& matrix, Span rows, int octet, int run) {
      const int row = octet * kOctetTokens + lane_row;
      const auto* first =
          static_cast<const uint16_t*>(matrix.data) + (rows.first + row) * matrix.row_stride + column;
      const bool is_inside =
          octet < kOctets && row < rows.count && column + run * kRunColumns < part.end_column;
      return is_inside ? *reinterpret_cast<const uint4*>(first + run * kRunColumns) : uint4{};
    };
    std::array<std::array<uint4, 2 * kPairs>, kRuns> weights;
    std::array<std::array<uint4, kOctets>, kRuns> tokens;
#pragma unroll
    for (int idx = 0; idx < kRuns * 2 * kPairs; ++idx) {
      const int run = idx % kRuns, octet = idx / kRuns;
      weights[run][octet] = load(part.weight, part.experts, octet, run);
      if (octet < kOctets) tokens[run][octet] = load(part.x, part.tokens, octet, run);
    }
    const auto add_products = [&]<Operand kOperand> {
#pragma unroll
      for (int idx = 0; idx < kRuns * kPairs * kOctets; ++idx) {
        const int run = idx / (kPairs * kOctets), pair = idx / kOctets % kPairs, octet = idx % kOctets;
        const uint4 low = weights[run][2 * pair], high = weights[run][2 * pair + 1],
                    token = tokens[run][octet];
        ptx::mma<kOperand>(sums[pair][octet].data(), {low.x, high.x, low.y, high.y}, token.x, token.y);
        ptx::mma<kOperand>(sums[pair][octet].data(), {low.z, high.z, low.w, high.w}, token.z, token.w);
      }
    };
    part.x.dtype == DType::kFp16 ? add_products.template operator()<Operand::kFp16>()
                                 : add_products.template operator()<Operand::kBf16>();
  }
  LogitSums<kOctets> logits;
#pragma unroll
  for (int idx = 0; idx < kOctets * kOctets; ++idx) {
    const int row = idx / kOctets, octet = idx % kOctets;
    logits[row][octet] = {sums[row / 2][octet][row % 2 * 2], sums[row / 2][octet][row % 2 * 2 + 1]};
  }
  return logits;
}

// For any other weights, an octet at a time. 16-bit numbers are exact in TF32, and an FP32 weight is the sum
// of two such, to within its last bit. The MMA's upper and lower rows take one each.
template <bool kMayBeStrided>
__device__ float2 multiply_in_tf32(const LogitPart& part, bool is_in_vectors) {
  const int row = ptx::lane_idx() / 4;
  std::array<float, 4> sums{};
#pragma unroll 1
  for (int column = part.column; column - column % kRunColumns < part.end_column;
       column += kBatchSegments * kRunColumns) {
    const auto load = [&]<bool kMayBeFp32>(const StridedMatrix& matrix, Span rows) {
      return load_segments<SourceKinds{.fp32 = kMayBeFp32, .codes = false, .strided = kMayBeStrided},
                           kRunColumns>({matrix, {}, is_in_vectors}, rows.first + row, column,
                                        row < rows.count ? part.end_column : 0);
    };
    const SegmentBatch weights = load.template operator()<true>(part.weight, part.experts),
                       tokens = load.template operator()<false>(part.x, part.tokens);
#pragma unroll
    for (int idx = 0; idx < kBatchSegments * kLaneColumns; idx += 2) {
      const float *weight = &weights[idx / kLaneColumns][idx % kLaneColumns],
                  *token = &tokens[idx / kLaneColumns][idx % kLaneColumns];
      const float first = ptx::round_to_tf32(weight[0]), second = ptx::round_to_tf32(weight[1]);
      ptx::mma_tf32(sums.data(), {first, weight[0] - first, second, weight[1] - second}, token[0], token[1]);
    }
  }
  return {sums[0] + sums[2], sums[1] + sums[3]};
}

template <bool kMayBeStrided>
__device__ float2 multiply_octets(const LogitPart& part, bool is_in_vectors) {
  if (is_in_vectors && part.weight.dtype == part.x.dtype) return multiply_16_bit<1>(part)[0][0];
  return multiply_in_tf32<kMayBeStrided>(part, is_in_vectors);
}

// Where the warps' sums for an octet of experts and one of tokens meet: [part][8 x expert + token].
struct alignas(8) LogitParts
    : std::array<std::array<float, std::size_t{kOctetTokens} * kOctetTokens>, kLogitParts> {
  __device__ void put(int part_idx, float2 sums) {
    reinterpret_cast<float2*>((*this)[part_idx].data())[ptx::lane_idx()] = sums;
  }

  [[nodiscard]] __device__ float total(int idx, float bias) const {
    float sum = 0;
#pragma unroll
    for (const auto& part : *this) sum += part[idx];
    return sum + bias;
  }
};

__device__ inline float bias_of(const routing::Product& product, int expert_idx) {
  const routing::ExpertValues& bias = product.bias;
  if (bias.data == nullptr || expert_idx >= product.num_experts) return 0;
  return load_float({const_cast<void*>(bias.data), 0, bias.stride, bias.dtype}, 0, expert_idx);
}

}  // namespace moesaic::gpu
