// Quantises an expert layer to NVFP4, runs it on the CPU by itself and in a block with a router, and checks
// both against the FP64 reference. On a GPU the calls are the same, with device memory in the views and a
// stream as the last argument.

#include <moesaic/block.h>
#include <moesaic/moe.h>
#include <moesaic/reference.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

namespace {

using moesaic::contiguous;
using moesaic::DType;

constexpr int64_t kExperts = 8, kHidden = 256, kIntermediate = 128, kTokens = 3, kTopK = 2;

std::vector<float> random_values(int64_t count, float deviation) {
  static std::mt19937 generator(0);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

// One random NVFP4 matrix for each expert, with the memory that holds them.
struct Matrices {
  Matrices(int64_t rows, int64_t k)
      : data(kExperts * rows * k / 2),
        scales(kExperts * rows * k / 16),
        global_scales(kExperts),
        view{.format = moesaic::Format::kNvfp4,
             .data = contiguous(data.data(), DType::kUint8, {kExperts, rows, k / 2}),
             .scales = contiguous(scales.data(), DType::kFloat8E4m3, {kExperts, rows, k / 16}),
             .global_scale = contiguous(global_scales.data(), DType::kFp32, {kExperts})} {
    std::vector<float> weights = random_values(kExperts * rows * k, 1 / std::sqrt(static_cast<float>(k)));
    moesaic::quantize(contiguous(weights.data(), DType::kFp32, {kExperts, rows, k}), view);
  }

  std::vector<uint8_t> data, scales;
  std::vector<float> global_scales;
  moesaic::QuantizedView view;
};

double relative_error(const std::vector<uint16_t>& bf16s, const std::vector<double>& expected) {
  double error = 0, size = 0;
  for (size_t idx = 0; idx < expected.size(); ++idx) {
    error += std::pow(std::bit_cast<float>(uint32_t{bf16s[idx]} << 16) - expected[idx], 2);
    size += std::pow(expected[idx], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace

int main() {
  const Matrices gate(kIntermediate, kHidden), up(kIntermediate, kHidden), down(kHidden, kIntermediate);
  const moesaic::MoeWeights weights{.gate = gate.view, .up = up.view, .down = down.view};

  // Once for each layer. After this, only the packed weights are needed.
  const moesaic::MoeConfig config{.hidden = kHidden, .intermediate = kIntermediate, .num_experts = kExperts};
  const moesaic::Moe moe(config, {.type = moesaic::DeviceType::kCpu});
  std::vector<uint8_t> packed_bytes(kExperts * moe.packed_expert_bytes());
  const auto packed = contiguous(packed_bytes.data(), DType::kUint8, {kExperts, moe.packed_expert_bytes()});
  moe.pack(weights, packed);

  // Once for the largest batch.
  const int64_t workspace_bytes = moe.plan({.num_tokens = kTokens, .top_k = kTopK}).workspace_bytes;
  std::vector<uint8_t> workspace(workspace_bytes);

  // For each batch. The last token has one empty slot.
  std::vector<uint16_t> x, y(kTokens * kHidden);
  for (const float value : random_values(kTokens * kHidden, 1))
    x.push_back(std::bit_cast<uint32_t>(value) >> 16);
  std::vector<int32_t> topk_ids{0, 3, 5, 3, 7, -1};
  std::vector<float> topk_weights{0.6F, 0.4F, 0.5F, 0.5F, 1.0F, 0.0F};
  const moesaic::MoeInputs inputs{
      .x = contiguous(x.data(), DType::kBf16, {kTokens, kHidden}),
      .topk_ids = contiguous(topk_ids.data(), DType::kInt32, {kTokens, kTopK}),
      .topk_weights = contiguous(topk_weights.data(), DType::kFp32, {kTokens, kTopK})};
  const auto out = contiguous(y.data(), DType::kBf16, {kTokens, kHidden});
  moe.run(packed, inputs, out, contiguous(workspace.data(), DType::kUint8, {workspace_bytes}));

  const auto is_right = [&](const char* name) {
    std::vector<double> expected(y.size());
    moesaic::reference_moe(config, weights, inputs,
                           contiguous(expected.data(), DType::kFp64, {kTokens, kHidden}));
    const double error = relative_error(y, expected);
    std::cout << name << ": relative error " << error << '\n';
    return error < 6e-3;
  };
  if (!is_right("layer")) return 1;

  // A block chooses the experts itself, and can write its choices out. Shared experts are a third argument.
  std::vector<float> router_weight = random_values(kExperts * kHidden, 1.0F / 16);
  const moesaic::Router router{.top_k = kTopK,
                               .renormalize = true,
                               .weight = contiguous(router_weight.data(), DType::kFp32, {kExperts, kHidden})};
  const moesaic::MoeBlock block(router, {.layer = moe, .packed = packed});
  const int64_t block_bytes = block.plan(kTokens).experts.workspace_bytes;
  workspace.resize(block_bytes);
  block.run({.x = inputs.x}, {.out = out, .topk_ids = inputs.topk_ids, .topk_weights = inputs.topk_weights},
            contiguous(workspace.data(), DType::kUint8, {block_bytes}));
  return is_right("block") ? 0 : 1;
}
