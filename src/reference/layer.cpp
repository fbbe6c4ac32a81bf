// out[t] = the sum over slots j of topk_weights[t, j] x down(activation(gate(x[t]), up(x[t]))), with the
// projections of expert topk_ids[t, j]. A projection is its matrix times its rounded input, plus its bias.
#include "reference/layer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <numeric>
#include <span>
#include <vector>

#include "format/block_scale.h"

namespace moesaic::reference {
namespace {

using Vector = std::vector<double>;
using Vectors = std::vector<Vector>;

constexpr int64_t kMinParallelProducts = 1 << 20;  // About a millisecond's work.

template <size_t kNumCodes>
Vector table_of(float (*value_of)(uint32_t)) {
  Vector values(kNumCodes);
  for (uint32_t code = 0; code < kNumCodes; ++code) values[code] = value_of(code);
  return values;
}

const Vector& code_values(DType dtype) {
  static const Vector e2m1 = table_of<16>(e2m1_value), e4m3 = table_of<256>(e4m3_value),
                      bf16 = table_of<65536>(bf16_value), fp16 = table_of<65536>(fp16_value);
  return dtype == DType::kUint8        ? e2m1
         : dtype == DType::kFloat8E4m3 ? e4m3
         : dtype == DType::kBf16       ? bf16
                                       : fp16;
}

// Exact: a code and its scales have at most 32 significant bits between them.
void decode_row(const MatrixStack& matrices, int64_t matrix_idx, int64_t row, std::span<double> values) {
  const double* table = code_values(matrices.data.dtype).data();
  const double global_scale = matrices.global_scale(matrix_idx);
  const int64_t k = matrices.shape.column, stride = matrices.data.strides.column;
  for (StackIndex first{matrix_idx, row, 0}; first.column < k; first.column += matrices.block.columns()) {
    const double scale = matrices.scale(first) * global_scale;
    const int64_t length = std::min(matrices.block.columns(), k - first.column);
    double* block = &values[first.column];
    if (is_integer(matrices.format)) {
      for (int64_t idx = 0; idx < length; ++idx)
        block[idx] = matrices.element({matrix_idx, row, first.column + idx}) * scale;
    } else if (matrices.has_fp4_codes()) {
      const uint8_t* pairs = &matrices.byte_of(first);
      for (int64_t idx = 0; idx < length / 2; ++idx) {
        const uint8_t pair = pairs[idx * stride];
        block[2 * idx] = table[pair & 15] * scale;
        block[2 * idx + 1] = table[pair >> 4] * scale;
      }
    } else {
      const auto look_up = [&](const auto* codes) {
        for (int64_t idx = 0; idx < length; ++idx) block[idx] = table[codes[idx * stride]] * scale;
      };
      is_quantized(matrices.format) ? look_up(&matrices.byte_of(first))
                                    : look_up(&matrices.data.at<uint16_t>(first));
    }
  }
}

Vectors project(const Projection& projection, int64_t expert_idx, const Vectors& inputs) {
  const StackIndex shape = projection.matrices.shape;
  Vectors outputs(inputs.size(), Vector(shape.row));
#pragma omp parallel if (shape.row * shape.column * std::ssize(inputs) >= kMinParallelProducts)
  {
    Vector weights(shape.column);
#pragma omp for
    for (int64_t row = 0; row < shape.row; ++row) {
      decode_row(projection.matrices, expert_idx, row, weights);
      const double bias = projection.biases.value_or({expert_idx, row, 0}, 0);
      for (size_t idx = 0; idx < inputs.size(); ++idx) {
        outputs[idx][row] =
            std::transform_reduce(weights.begin(), weights.end(), inputs[idx].begin(), 0.0) + bias;
      }
    }
  }
  return outputs;
}

void round_block(std::span<double> block, InputFormat format, float stored_scale) {
  uint32_t amax_bits = 0;
  for (const double value : block) amax_bits = std::max(amax_bits, magnitude_bits(static_cast<float>(value)));
  const BlockScale scale = block_scale(format, std::bit_cast<float>(amax_bits), stored_scale);
  const double factor = double{scale.value} * (format == InputFormat::kNvfp4 ? stored_scale : 1.0F);
  for (double& value : block) {
    const auto narrow = static_cast<float>(value);
    const float units = narrow == 0           ? 0
                        : scale.by_reciprocal ? narrow * (1 / scale.unit)
                                              : narrow / scale.unit;
    value = factor * (has_fp4_codes(format) ? e2m1_value(e2m1_code(units)) : e4m3_value(e4m3_code(units)));
  }
}

void round_inputs(Vectors& inputs, InputFormat format, const GemmWeights& gemm, int64_t expert_idx) {
  if (format == InputFormat::kNone) return;
  const float stored_scale = gemm.input_scales.value_or({expert_idx, 0, 0}, 1);
  for (Vector& input : inputs) {
    const size_t step = block_size(format) == kWholeRow ? input.size() : block_size(format);
    for (size_t first = 0; first < input.size(); first += step) {
      round_block(std::span(input).subspan(first, std::min(step, input.size() - first)), format,
                  stored_scale);
    }
  }
}

double activate(const Activation& activation, double gate, double up) {
  const double limit = activation.limit;
  const auto swish = [&](double g) { return g / (1 + std::exp(-activation.alpha * g)); };
  const double g = std::min(gate, limit), u = std::clamp(up, -limit, limit), factor = u + activation.beta;
  switch (activation.kind) {
    case ActivationKind::kSwiglu:
    case ActivationKind::kSwigluOai: return swish(g) * factor;
    case ActivationKind::kSwigluStep: return std::min(swish(gate), limit) * factor;
    case ActivationKind::kGeglu: return 0.5 * g * (1 + std::erf(g / std::numbers::sqrt2)) * factor;
    case ActivationKind::kGegluTanh:
      return 0.5 * g * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g))) * factor;
    default: return u < 0 ? 0 : u * u;
  }
}

// The tokens that chose one expert, with their routing weights.
struct Pairs {
  std::vector<int64_t> tokens;
  Vector weights;
};

std::vector<Pairs> pairs_by_expert(const Inputs& inputs, int64_t num_experts) {
  std::vector<Pairs> pairs(num_experts);
  const StridedStack& ids = inputs.topk_ids;
  for (int64_t token = 0; token < inputs.num_tokens; ++token) {
    for (StackIndex slot{0, token, 0}; slot.column < inputs.top_k; ++slot.column) {
      int64_t id = ids.dtype == DType::kInt32 ? ids.at<int32_t>(slot) : ids.at<int64_t>(slot);
      if (inputs.expert_map != nullptr)
        id = 0 <= id && id < inputs.num_mapped_ids ? inputs.expert_map[id] : -1;
      if (id < 0 || id >= num_experts) continue;
      pairs[id].tokens.push_back(token);
      pairs[id].weights.push_back(inputs.topk_weights.value<double>(slot));
    }
  }
  return pairs;
}

struct Layer {
  const LayerWeights& weights;
  InputFormat input_format;
  const Activation& activation;
  const Inputs& inputs;
  const StridedStack& out;

  // As FC1 of an expert sees them.
  [[nodiscard]] Vectors read_tokens(const std::vector<int64_t>& tokens, int64_t expert_idx) const {
    const MatrixStack& matrices = weights.fc1.projections.front().matrices;
    const bool goes_to_bf16 =
        inputs.x.dtype == DType::kFp16 && is_quantized(matrices.format) && input_format == InputFormat::kNone;
    Vectors rows(tokens.size(), Vector(matrices.shape.column));
    for (size_t idx = 0; idx < tokens.size(); ++idx) {
      if (inputs.quantized_x) {
        decode_row(*inputs.quantized_x, 0, tokens[idx], rows[idx]);
        continue;
      }
      for (StackIndex place{0, tokens[idx], 0}; place.column < matrices.shape.column; ++place.column) {
        rows[idx][place.column] =
            goes_to_bf16 ? bf16_value(bf16_code(inputs.x.value(place))) : inputs.x.value<double>(place);
      }
    }
    if (!inputs.quantized_x) round_inputs(rows, input_format, weights.fc1, expert_idx);
    return rows;
  }

  void run_linear() const {
    std::vector<int64_t> tokens(inputs.num_tokens);
    std::iota(tokens.begin(), tokens.end(), 0);
    const Vectors rows = read_tokens(tokens, 0);
    int64_t first_column = 0;
    for (const Projection& part : weights.fc1.projections) {
      const Vectors results = project(part, 0, rows);
      for (const int64_t token : tokens) {
        for (int64_t column = 0; column < part.matrices.shape.row; ++column) {
          out.at<double>({0, token, first_column + column}) = results[token][column];
        }
      }
      first_column += part.matrices.shape.row;
    }
  }

  [[nodiscard]] Vectors apply_expert(int64_t expert_idx, const std::vector<int64_t>& tokens) const {
    const Vectors rows = read_tokens(tokens, expert_idx);
    Vectors values = project(weights.fc1.projections.back(), expert_idx, rows);
    const bool has_gate = weights.kind == LayerKind::kGatedExperts;
    const Vectors gates = has_gate ? project(weights.fc1.projections.front(), expert_idx, rows) : values;
    for (size_t idx = 0; idx < tokens.size(); ++idx) {
      std::ranges::transform(gates[idx], values[idx], values[idx].begin(),
                             [&](double gate, double up) { return activate(activation, gate, up); });
    }
    round_inputs(values, input_format, weights.fc2, expert_idx);
    return project(weights.fc2.projections.front(), expert_idx, values);
  }

  void run_experts() const {
    const StackIndex down_shape = weights.fc2.projections.front().matrices.shape;
    const int64_t num_experts = down_shape.matrix, hidden = down_shape.row;
    for (int64_t token = 0; token < inputs.num_tokens; ++token) {
      for (int64_t column = 0; column < hidden; ++column) out.at<double>({0, token, column}) = 0;
    }
    const std::vector<Pairs> pairs_of = pairs_by_expert(inputs, num_experts);
    for (int64_t expert_idx = 0; expert_idx < num_experts; ++expert_idx) {
      const Pairs& pairs = pairs_of[expert_idx];
      if (pairs.tokens.empty()) continue;
      const Vectors results = apply_expert(expert_idx, pairs.tokens);
      for (size_t idx = 0; idx < results.size(); ++idx) {
        for (int64_t column = 0; column < hidden; ++column) {
          out.at<double>({0, pairs.tokens[idx], column}) += pairs.weights[idx] * results[idx][column];
        }
      }
    }
  }
};

}  // namespace

void run_layer(const LayerWeights& weights, InputFormat input_format, const Activation& activation,
               const Inputs& inputs, const StridedStack& out) {
  const Layer layer{weights, input_format, activation, inputs, out};
  weights.kind == LayerKind::kLinear ? layer.run_linear() : layer.run_experts();
}

}  // namespace moesaic::reference
