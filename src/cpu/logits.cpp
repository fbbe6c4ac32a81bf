#include "cpu/logits.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <span>

#include "common/integers.h"
#include "cpu/elements.h"

namespace moesaic::cpu {
namespace {

// A tile's slices are widened once, and stay in the first cache.
constexpr int kTileTokens = 16, kTileRows = 32, kSliceColumns = 256, kRunningSums = 16;

using Slice = std::array<float, kSliceColumns>;

// Zeros follow the end of the row.
void widen(const StridedMatrix& matrix, int64_t row, int first_column, int end_column, Slice& slice) {
  const int count = std::min(kSliceColumns, end_column - first_column);
  read_values(matrix, row, first_column, std::span(slice).first(count));
  std::fill(slice.begin() + count, slice.end(), 0.0F);
}

float dot(const Slice& first, const Slice& second) {
  std::array<float, kRunningSums> sums{};
  for (int column = 0; column < kSliceColumns; column += kRunningSums) {
#pragma omp simd
    for (int idx = 0; idx < kRunningSums; ++idx) sums[idx] += first[column + idx] * second[column + idx];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

// `logits` is [tokens, num_rows].
void multiply(const routing::Product& product, const StridedMatrix& matrix, int num_rows,
              const routing::ExpertValues& bias, float* logits) {
  const StridedMatrix biases{const_cast<void*>(bias.data), 0, bias.stride, bias.dtype};
#pragma omp parallel for collapse(2) if (num_rows > kTileRows || product.num_tokens > kTileTokens)
  for (int64_t first_token = 0; first_token < product.num_tokens; first_token += kTileTokens) {
    for (int first_row = 0; first_row < num_rows; first_row += kTileRows) {
      const auto num_tokens =
          static_cast<int>(std::min<int64_t>(kTileTokens, product.num_tokens - first_token));
      std::array<Slice, kTileTokens> tokens;
      Slice weights;
      for (int column = 0; column < product.hidden; column += kSliceColumns) {
        for (int idx = 0; idx < num_tokens; ++idx)
          widen(product.x, first_token + idx, column, product.hidden, tokens[idx]);
        for (int row = first_row; row < std::min(first_row + kTileRows, num_rows); ++row) {
          widen(matrix, row, column, product.hidden, weights);
          const float start = column == 0 && biases.data != nullptr ? value_at(biases, 0, row) : 0;
          for (int idx = 0; idx < num_tokens; ++idx) {
            float& logit = logits[(first_token + idx) * num_rows + row];
            logit = (column == 0 ? start : logit) + dot(tokens[idx], weights);
          }
        }
      }
    }
  }
}

}  // namespace

void compute_logits(const routing::Product& product) {
  if (product.weight.data != nullptr)
    multiply(product, product.weight, product.num_experts, product.bias, product.logits);
  if (product.has_gate()) multiply(product, product.gate, 1, {}, product.gate_logits);
}

}  // namespace moesaic::cpu
