// Random layers and tokens for the CPU back end, with their reference.
#pragma once

#include <gtest/gtest.h>
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "api/packing.h"
#include "common/message.h"
#include "common/names.h"
#include "cpu/elements.h"
#include "cpu/layer.h"
#include "format/packings.h"
#include "format/scalars.h"
#include "reference/layer.h"

namespace moesaic::cpu::test {

using Codes = std::vector<uint16_t>;  // Of BF16 or FP16 numbers.
using enum LayerKind;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline uint16_t code_of(float value, DType dtype) {
  return dtype == DType::kFp16 ? fp16_code(value) : bf16_code(value);
}
inline float value_of(uint16_t code, DType dtype) {
  return dtype == DType::kFp16 ? fp16_value(code) : bf16_value(code);
}

inline float uniform(std::mt19937& random, float low, float high) {
  return std::uniform_real_distribution(low, high)(random);
}

inline StridedStack dense(void* data, StackIndex shape, DType dtype) {
  return {data, {shape.row * shape.column, shape.column, 1}, dtype};
}
inline StridedMatrix first_matrix(const StridedStack& stack) {
  return {stack.data, stack.strides.row, stack.strides.column, stack.dtype};
}

// Matrices of zeros, with the memory behind their stack.
class Matrices {
 public:
  // Every packing of int4 holds groups of 64.
  Matrices(Format format, StackIndex shape)
      : Matrices(format, shape, format == Format::kInt4 ? ScaleBlock{0, 6} : traits_of(format).block) {}
  Matrices(Format format, StackIndex shape, ScaleBlock block)
      : stack{.format = format, .shape = shape, .block = block},
        data_(shape.size()),
        scales_(stack.num_blocks().size()),
        global_scales_(shape.matrix, 1),
        zeros_(scales_.size()) {
    stack.data = dense(data_.data(), shape, traits_of(format).data_dtype);
    const DType scale_dtype = format == Format::kNvfp4 ? DType::kFloat8E4m3
                              : is_mx(format)          ? DType::kUint8
                                                       : DType::kFp32;
    if (is_quantized(format) && format != Format::kFp8Tensor)
      stack.scales = dense(scales_.data(), stack.num_blocks(), scale_dtype);
    if (is_integer(format)) stack.zeros = dense(zeros_.data(), stack.num_blocks(), DType::kUint8);
    if (format == Format::kNvfp4 || format == Format::kFp8Tensor) {
      stack.global_scales = dense(global_scales_.data(), {shape.matrix, 1, 1}, DType::kFp32);
    }
  }
  Matrices(const Matrices&) = delete;
  Matrices& operator=(const Matrices&) = delete;

  void set_code(StackIndex weight, uint32_t code) const {
    if (!is_quantized(stack.format)) {
      stack.data.at<uint16_t>(weight) = code;
      return;
    }
    const int shift = stack.has_nibbles() && weight.column % 2 == 1 ? 4 : 0;
    const uint32_t mask = (stack.has_nibbles() ? 0xF : 0xFF) << shift;
    stack.byte_of(weight) = (stack.byte_of(weight) & ~mask) | (code << shift & mask);
  }

  // Weights of about `size`, with scales that differ from block to block and from matrix to matrix.
  void randomize(std::mt19937& random, float size) {
    for (int64_t idx = 0; idx < stack.shape.size(); ++idx) {
      const uint32_t code =
          is_quantized(stack.format) ? random() : code_of(uniform(random, -2, 2) * size, stack.data.dtype);
      set_code(stack.shape.nth(idx), stack.data.dtype == DType::kFloat8E4m3 && is_e4m3_nan(code) ? 0 : code);
    }
    const float unit = size / (stack.has_nibbles() ? 3 : 100);
    const auto scale = [&] { return unit * uniform(random, 0.25, 2); };
    for (int64_t idx = 0; stack.scales.is_present() && idx < stack.num_blocks().size(); ++idx) {
      const StackIndex block = stack.num_blocks().nth(idx);
      switch (stack.scales.dtype) {
        case DType::kFloat8E4m3: stack.scales.at<uint8_t>(block) = e4m3_code(uniform(random, 0.25, 2)); break;
        case DType::kUint8: stack.scales.at<uint8_t>(block) = ue8m0_code_up(scale()); break;
        default: stack.scales.at<float>(block) = scale(); break;
      }
      if (!is_integer(stack.format)) continue;
      auto& value = stack.scales.at<float>(block);
      value = bf16_value(bf16_code(random() % 2 == 0 ? value : -value));
      stack.zeros.at<uint8_t>(block) = random() % (2 * stack.middle_code());
    }
    std::ranges::generate(global_scales_, scale);
  }

  MatrixStack stack;

 private:
  std::vector<uint16_t> data_;
  std::vector<float> scales_, global_scales_;
  std::vector<uint8_t> zeros_;
};

// A weight format, and an input format that gives it its packing.
struct Pairing {
  Format format;
  InputFormat input_format = InputFormat::kNone;
  bool has_small_groups = false;

  [[nodiscard]] Packing packing() const { return packing_for(format, input_format, 0, has_small_groups); }
  [[nodiscard]] DType dtype() const { return format == Format::kFp16 ? DType::kFp16 : DType::kBf16; }
  [[nodiscard]] std::string name() const {
    return message(format, has_small_groups ? "_by_32_x_" : "_x_", input_format);
  }
};

struct Config {
  Pairing pairing{Format::kNvfp4};
  LayerKind kind = kGatedExperts;
  int hidden = 0, intermediate = 0, num_experts = 1;
  Activation activation{.kind = kind == kUngatedExperts ? ActivationKind::kRelu2 : ActivationKind::kSwiglu};
  DType dtype = pairing.dtype();
  bool has_biases = false;
  bool has_expert_input_scales = false;
};

inline LayerSpec spec_of(const Config& config) {
  return {.layout = expert_layout({.kind = config.kind,
                                   .atom = atom_shape(config.pairing.packing()),
                                   .hidden = config.hidden,
                                   .intermediate = config.intermediate,
                                   .num_experts = config.num_experts,
                                   .has_row_scales = needs_row_scales(config.pairing.format, 1),
                                   .has_fc1_biases = config.has_biases,
                                   .has_fc2_biases = config.has_biases}),
          .input_format = config.pairing.input_format,
          .has_expert_input_scales = config.has_expert_input_scales,
          .activation = config.activation,
          .dtype = config.dtype};
}

inline std::vector<std::byte> packed(const LayerWeights& weights, const ExpertLayout& layout) {
  std::vector<std::byte> bytes(layout.num_experts * layout.expert_bytes);
  pack_layer(weights, layout, bytes.data(), Device{}, nullptr);
  return bytes;
}

struct Tokens {
  int num_tokens, top_k;
  Codes x;
  std::vector<int64_t> ids;
  std::vector<float> weights;
  const MatrixStack* quantized_x = nullptr;  // In place of x.
  std::vector<int32_t> expert_map{};
};

// Random weights, which keep tokens, activations and results near 1.
class Layer {
 public:
  explicit Layer(const Config& config)
      : spec(spec_of(config)), width(spec.layout.output_columns()), config_(config) {
    weights_.kind = config.kind;
    if (config.kind == kGatedExperts) add_projection(weights_.fc1, config.intermediate, config.hidden);
    add_projection(weights_.fc1, config.intermediate, config.hidden);
    if (config.kind != kLinear) add_projection(weights_.fc2, config.hidden, config.intermediate);
    if (has_stored_scale(spec.input_format)) {
      weights_.fc1.input_scales = input_scales(config.has_expert_input_scales);
      weights_.fc2.input_scales = input_scales(true);
    }
    packed_ = packed(weights_, spec.layout);
  }

  // Experts are drawn independently, so a token may have one twice.
  Tokens random_tokens(int num_tokens, int top_k) {
    if (config_.kind == kLinear) top_k = 1;
    Tokens tokens{num_tokens, top_k, Codes(int64_t{num_tokens} * config_.hidden), {}, {}};
    for (uint16_t& code : tokens.x) code = code_of(uniform(random_, -1, 1), spec.dtype);
    for (int pair = 0; pair < num_tokens * top_k; ++pair) {
      tokens.ids.push_back(static_cast<int64_t>(random_() % config_.num_experts));
      tokens.weights.push_back(uniform(random_, -1, 1));
    }
    return tokens;
  }

  // A call with neither output nor workspace.
  LayerCall call(Tokens& tokens) const {
    LayerCall call{.packed = packed_.data(),
                   .matrix = first_matrix(matrices_.front()->stack.data),
                   .num_tokens = tokens.num_tokens,
                   .top_k = tokens.top_k,
                   .x = {tokens.x.data(), config_.hidden, 1, spec.dtype}};
    if (const MatrixStack* x = tokens.quantized_x) {
      call.x = first_matrix(x->data);
      call.x_scales = x->scales.is_present() ? first_matrix(x->scales)
                                             : StridedMatrix{x->global_scales.data, 0, 0, DType::kFp32};
      if (x->format == Format::kNvfp4) call.x_global_scale = &x->global_scales.at<float>({});
    }
    if (config_.kind == kLinear) return call;
    call.topk_ids = {tokens.ids.data(), tokens.top_k, 1, DType::kInt64};
    call.topk_weights = {tokens.weights.data(), tokens.top_k, 1, DType::kFp32};
    call.expert_map = tokens.expert_map.empty() ? nullptr : tokens.expert_map.data();
    call.num_mapped_ids = static_cast<int>(tokens.expert_map.size());
    return call;
  }

  // Lends the call a workspace full of `fill`, and checks that it keeps within it.
  void run(LayerCall call, const RunOptions& options, uint8_t fill = 0xFF) const {
    const size_t bytes = plan(spec, {call.num_tokens, call.top_k}, describe()).workspace_bytes;
    std::vector<uint8_t> memory(bytes + 2 * size_t{kWorkspaceAlignment}, fill);
    void* start = memory.data();
    size_t space = memory.size();
    call.workspace = static_cast<std::byte*>(std::align(kWorkspaceAlignment, bytes, start, space));
    run_layer(spec, call, options);
    EXPECT_EQ(std::ranges::count(std::span(memory).last(space - bytes), fill), space - bytes);
  }

  Codes run(Tokens& tokens, const RunOptions& options, uint8_t fill = 0xFF) const {
    Codes out(int64_t{tokens.num_tokens} * width, fill * 0x101);
    LayerCall whole_call = call(tokens);
    whole_call.out = {out.data(), width, 1, spec.dtype};
    run(whole_call, options, fill);
    return out;
  }

  // All is FP32 until the output is rounded, which moves each value by at most 2^-8 of itself in BF16, and
  // 2^-11 in FP16. A rounded intermediate that is near a tie may also fall the other way. A BF16 loop
  // rounds the intermediate as a GPU does, and is held to a GPU's limit.
  [[nodiscard]] testing::AssertionResult matches_reference(Tokens tokens, const RunOptions& options) const {
    const bool rounds_intermediate = spec.input_format != InputFormat::kNone && config_.kind != kLinear;
    const bool has_bf16_intermediate =
        options.instruction_set->main_loop(spec.layout.atom.packing).takes_bf16 && config_.kind != kLinear;
    const double max_error = has_bf16_intermediate                               ? 6e-3
                             : spec.dtype == DType::kBf16 || rounds_intermediate ? 0x1p-8
                                                                                 : 0x1p-11;
    const Codes out = run(tokens, options);
    const std::vector<double> expected = reference_results(tokens);
    double error = 0, norm = 0;
    for (size_t idx = 0; idx < out.size(); ++idx) {
      error += std::pow(value_of(out[idx], spec.dtype) - expected[idx], 2);
      norm += std::pow(expected[idx], 2);
    }
    if (std::sqrt(error) <= max_error * std::sqrt(norm)) return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << "relative error " << std::sqrt(error / norm) << " with " << config_.pairing.name() << ", kind "
           << static_cast<int>(config_.kind) << ", H " << config_.hidden << ", I " << config_.intermediate
           << ", " << tokens.num_tokens << " tokens";
  }

  const LayerSpec spec;
  const int width;  // Of the output.

 private:
  void add_projection(GemmWeights& gemm, int num_rows, int k) {
    auto& matrices = matrices_.emplace_back(
        std::make_unique<Matrices>(config_.pairing.format, StackIndex{config_.num_experts, num_rows, k}));
    matrices->randomize(random_, 1 / std::sqrt(static_cast<float>(k)));
    Projection& projection = gemm.projections.emplace_back(Projection{.matrices = matrices->stack});
    if (!config_.has_biases) return;
    std::vector<float>& biases = floats_.emplace_back(int64_t{config_.num_experts} * num_rows);
    for (float& bias : biases) bias = uniform(random_, -1, 1);
    projection.biases = dense(biases.data(), {config_.num_experts, num_rows, 1}, DType::kFp32);
  }

  // Where they differ, neighbours are ten times apart, and the smaller scale clips.
  StridedStack input_scales(bool differ) {
    const float scale = spec.input_format == InputFormat::kNvfp4 ? 0.1F / kE4m3Max : 0.6F / kE4m3Max;
    std::vector<float>& scales = floats_.emplace_back(config_.num_experts, scale);
    for (size_t idx = 1; differ && idx < scales.size(); idx += 2) scales[idx] *= 10;
    return dense(scales.data(), {config_.num_experts, 1, 1}, DType::kFp32);
  }

  [[nodiscard]] std::vector<double> reference_results(Tokens& tokens) const {
    const StackIndex slots{1, tokens.num_tokens, tokens.top_k};
    reference::Inputs inputs{.num_tokens = tokens.num_tokens,
                             .top_k = tokens.top_k,
                             .x = dense(tokens.x.data(), {1, tokens.num_tokens, config_.hidden}, spec.dtype),
                             .topk_ids = dense(tokens.ids.data(), slots, DType::kInt64),
                             .topk_weights = dense(tokens.weights.data(), slots, DType::kFp32)};
    if (tokens.quantized_x != nullptr) inputs.quantized_x = *tokens.quantized_x;
    std::vector<double> results(int64_t{tokens.num_tokens} * width);
    reference::run_layer(weights_, spec.input_format, spec.activation, inputs,
                         dense(results.data(), {1, tokens.num_tokens, width}, DType::kFp64));
    return results;
  }

  Config config_;
  std::mt19937 random_{1};
  std::vector<std::unique_ptr<Matrices>> matrices_;
  std::vector<std::vector<float>> floats_;
  LayerWeights weights_;
  std::vector<std::byte> packed_;
};

template <class Element>
std::vector<Element> row_of(const std::vector<Element>& matrix, int64_t row, int64_t width) {
  return {matrix.begin() + row * width, matrix.begin() + (row + 1) * width};
}

inline Tokens single_token(const Tokens& tokens, int token) {
  return {1, tokens.top_k, row_of(tokens.x, token, tokens.x.size() / tokens.num_tokens),
          row_of(tokens.ids, token, tokens.top_k), row_of(tokens.weights, token, tokens.top_k)};
}

inline void expect_rows_kept_apart(const Config& config, const RunOptions& options) {
  Layer layer(config);
  const int64_t width = layer.width;
  Tokens tokens = layer.random_tokens(8, 2);
  const Codes clean = layer.run(tokens, options, 0);
  tokens.x[3 * width + 5] = code_of(kNan, config.dtype);
  tokens.x[4 * width + 5] = code_of(kInfinity, config.dtype);
  const Codes out = layer.run(tokens, options);
  for (const int token : {0, 1, 2, 5, 6, 7})
    EXPECT_EQ(row_of(out, token, width), row_of(clean, token, width));
  EXPECT_TRUE(std::isnan(value_of(out[3 * width], config.dtype)));
}

}  // namespace moesaic::cpu::test
