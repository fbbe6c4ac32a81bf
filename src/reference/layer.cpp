// out[t] = the sum over slots j of topk_weights[t, j] x down(silu(gate x[t]) x up x[t]), with the matrices of
// expert topk_ids[t, j].
#include "reference/moe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

namespace moesaic::reference {
namespace {

using Vector = std::vector<double>;

constexpr int64_t kMinParallelProducts = 1 << 20;  // About a millisecond's work.

struct Pair {
  int64_t token;
  double weight;
};

double real_at(const StridedStack& matrix, int64_t row, int64_t column) {
  return matrix.read<double, 1>({0, row, column})[0];
}

int64_t integer_at(const StridedStack& matrix, int64_t row, int64_t column) {
  const StackIndex index{0, row, column};
  return matrix.dtype == DType::kInt32 ? matrix.at<int32_t>(index) : matrix.at<int64_t>(index);
}

std::vector<std::vector<Pair>> pairs_by_expert(const Inputs& inputs, int64_t num_experts) {
  std::vector<std::vector<Pair>> pairs(num_experts);
  for (int64_t token = 0; token < inputs.batch.num_tokens; ++token) {
    for (int64_t slot = 0; slot < inputs.batch.top_k; ++slot) {
      const int64_t id = integer_at(inputs.topk_ids, token, slot);
      if (0 <= id && id < num_experts)
        pairs[id].push_back({token, real_at(inputs.topk_weights, token, slot)});
    }
  }
  return pairs;
}

// Exact: the three factors have 2, 4 and 24 significant bits.
Vector decode_row(const Nvfp4Stack& weights, int64_t expert_idx, int64_t row) {
  static constexpr auto kCodeValues = [] {
    std::array<double, 16> values{};
    for (uint32_t code = 0; code < values.size(); ++code) values[code] = e2m1_value(code);
    return values;
  }();
  Vector values(weights.num_blocks.column * Nvfp4Stack::kBlockWeights);
  for (StackIndex block{expert_idx, row, 0}; block.column < weights.num_blocks.column; ++block.column) {
    const double scale = double{e4m3_value(weights.scale(block))} * weights.global_scale(expert_idx);
    for (int idx = 0; idx < Nvfp4Stack::kBlockWeights; ++idx) {
      values[first_weight_of(block).column + idx] = kCodeValues[weights.code(block, idx)] * scale;
    }
  }
  return values;
}

// An expert's matrix times each of `inputs`.
std::vector<Vector> multiply(const Nvfp4Stack& weights, int64_t expert_idx,
                             const std::vector<Vector>& inputs) {
  std::vector<Vector> outputs(inputs.size(), Vector(weights.num_blocks.row));
  const int64_t num_products = weights.num_blocks.row * std::ssize(inputs) * std::ssize(inputs.front());
#pragma omp parallel for if (num_products >= kMinParallelProducts)
  for (int64_t row = 0; row < weights.num_blocks.row; ++row) {
    const Vector values = decode_row(weights, expert_idx, row);
    for (size_t idx = 0; idx < inputs.size(); ++idx) {
      outputs[idx][row] = std::transform_reduce(values.begin(), values.end(), inputs[idx].begin(), 0.0);
    }
  }
  return outputs;
}

double swiglu(double gate, double up) { return gate / (1 + std::exp(-gate)) * up; }

std::vector<Vector> apply_expert(const ExpertStacks& weights, int64_t expert_idx,
                                 const std::vector<Vector>& tokens) {
  const std::vector<Vector> gate = multiply(weights.gate, expert_idx, tokens);
  std::vector<Vector> activations = multiply(weights.up, expert_idx, tokens);
  for (size_t idx = 0; idx < tokens.size(); ++idx) {
    std::ranges::transform(gate[idx], activations[idx], activations[idx].begin(), swiglu);
  }
  return multiply(weights.down, expert_idx, activations);
}

}  // namespace

void moe(const ExpertStacks& weights, const Inputs& inputs, const StridedStack& out) {
  const int64_t num_experts = weights.down.num_blocks.matrix, hidden = weights.down.num_blocks.row;
  for (int64_t token = 0; token < inputs.batch.num_tokens; ++token) {
    for (int64_t column = 0; column < hidden; ++column) out.at<double>({0, token, column}) = 0;
  }

  const std::vector<std::vector<Pair>> pairs_of = pairs_by_expert(inputs, num_experts);
  for (int64_t expert_idx = 0; expert_idx < num_experts; ++expert_idx) {
    const std::vector<Pair>& pairs = pairs_of[expert_idx];
    if (pairs.empty()) continue;
    std::vector<Vector> tokens(pairs.size(), Vector(hidden));
    for (size_t idx = 0; idx < pairs.size(); ++idx) {
      for (int64_t column = 0; column < hidden; ++column)
        tokens[idx][column] = real_at(inputs.x, pairs[idx].token, column);
    }
    const std::vector<Vector> results = apply_expert(weights, expert_idx, tokens);
    for (size_t idx = 0; idx < pairs.size(); ++idx) {
      for (int64_t column = 0; column < hidden; ++column) {
        out.at<double>({0, pairs[idx].token, column}) += pairs[idx].weight * results[idx][column];
      }
    }
  }
}

}  // namespace moesaic::reference
