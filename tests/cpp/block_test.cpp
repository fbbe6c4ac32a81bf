// A whole block: its values on the CPU, what it refuses, and its plans for GPUs that need not be present.
#include "moesaic/block.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <random>
#include <stdexcept>
#include <vector>

#include "common/integers.h"
#include "format/scalars.h"
#include "plan/block_plan.h"
#include "plan/problem.h"
#include "test_layer.h"

namespace moesaic {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

auto refuses(const char* text) { return testing::ThrowsMessage<std::invalid_argument>(HasSubstr(text)); }

// The experts' weights and the tokens are all 1, and expert e has a logit of e.
class Block : public testing::Test {
 protected:
  static constexpr int64_t kTokens = 2, kHidden = 32, kIntermediate = 16, kExperts = 4, kTopK = 2;
  // SiLU leaves a gate of 32 as it is.
  static constexpr float kExpertOutput = kIntermediate * 32 * 32;

  Block() {
    routed.pack(), shared_layer.pack();
    for (int expert = 0; expert < kExperts; ++expert) rows[expert * kHidden] = static_cast<float>(expert);
  }

  [[nodiscard]] MoeBlock block() { return {router, experts, shared}; }

  void run() {
    const MoeBlock whole = block();
    std::vector<uint8_t> scratch(whole.plan(kTokens, inputs.logits.data != nullptr).experts.workspace_bytes,
                                 0xFF);
    whole.run(inputs, outputs, contiguous(scratch.data(), DType::kUint8, {std::ssize(scratch)}));
  }

  TestLayer routed{kExperts, kHidden, kIntermediate}, shared_layer{2, kHidden, kIntermediate};
  std::vector<float> rows = std::vector<float>(kExperts * kHidden), weigher = std::vector<float>(kHidden);
  std::vector<uint16_t> x = std::vector<uint16_t>(kTokens * kHidden, bf16_code(1.0F)), y = x;
  std::vector<int32_t> ids = std::vector<int32_t>(kTokens * kTopK);
  std::vector<float> weights = std::vector<float>(kTokens * kTopK);

  Router router{.top_k = kTopK,
                .renormalize = true,
                .weight = contiguous(rows.data(), DType::kFp32, {kExperts, kHidden})};
  RoutedExperts experts{routed.moe(), routed.packed()};
  SharedExperts shared{shared_layer.moe(), shared_layer.packed()};
  BlockInputs inputs{.x = contiguous(x.data(), DType::kBf16, {kTokens, kHidden})};
  BlockOutputs outputs{contiguous(y.data(), DType::kBf16, {kTokens, kHidden}),
                       contiguous(ids.data(), DType::kInt32, {kTokens, kTopK}),
                       contiguous(weights.data(), DType::kFp32, {kTokens, kTopK})};
};

TEST_F(Block, AddsItsSharedExpertsToTheRoutedOnesAndGivesItsChoices) {
  run();
  EXPECT_THAT(y, testing::Each(bf16_code((1 + 2) * kExpertOutput)));
  EXPECT_THAT(ids, ElementsAre(3, 2, 3, 2));
  EXPECT_NEAR(weights[0], 1 / (1 + std::exp(-1.0)), 1e-6);
}

TEST_F(Block, WeighsItsSharedExpertsByASigmoidAndMayReplaceItsTokens) {
  shared.weigher = contiguous(weigher.data(), DType::kFp32, {1, kHidden});
  outputs = {.out = inputs.x};
  run();
  EXPECT_THAT(x, testing::Each(bf16_code((1 + 2 * 0.5F) * kExpertOutput)));
}

TEST_F(Block, TakesLogitsInPlaceOfItsOwn) {
  std::vector<float> logits{5, 0, 4, 0, 0, 1, 1, 1};
  inputs.logits = contiguous(logits.data(), DType::kFp32, {kTokens, kExperts});
  run();
  EXPECT_THAT(ids, ElementsAre(0, 2, 1, 2));
}

TEST_F(Block, GivesPaddingNoRoutedExpert) {
  std::vector<uint8_t> is_padding{0, 7};
  inputs.is_padding = contiguous(is_padding.data(), DType::kUint8, {kTokens});
  run();
  EXPECT_EQ(y.front(), bf16_code((1 + 2) * kExpertOutput));
  EXPECT_LE(y.back(), bf16_code(2 * kExpertOutput));
}

TEST_F(Block, NeedsNoMemoryForNoTokens) {
  const TensorView none = contiguous(nullptr, DType::kBf16, {0, kHidden});
  EXPECT_EQ(block().plan(0).experts.workspace_bytes, 0);
  EXPECT_NO_THROW(block().run({.x = none}, {.out = none}, {}));
}

TEST_F(Block, RefusesPartsThatDoNotFit) {
  const auto build = [this] { std::ignore = block(); };
  TestLayer wide{1, 2 * kHidden, kIntermediate};
  shared = {wide.moe(), wide.packed()};
  EXPECT_THAT(build, refuses("hidden size is 64, but must be the routed experts', 32"));
  shared = {Moe(shared_layer.config, Device{}, {.batch_invariant = true}), shared_layer.packed()};
  EXPECT_THAT(build, refuses("batch_invariant is set for only one"));
  router.weight.shape[0] = kExperts - 1;
  EXPECT_THAT(build, refuses("a row for each of the layer's experts"));
}

TEST_F(Block, RefusesABadCallBeforeItWrites) {
  const std::vector<uint16_t> before = y;
  EXPECT_THAT([this] { block().run(inputs, outputs, {}); }, refuses("workspace"));
  outputs.topk_weights.data = rows.data();
  EXPECT_THAT([this] { run(); }, refuses("overlap"));
  outputs.topk_ids.shape[1] = 1;
  EXPECT_THAT([this] { run(); }, refuses("topk_ids has shape [2, 1]"));
  EXPECT_EQ(y, before);
}

TEST(Logits, AreTheProductAndDependOnNoOtherToken) {
  constexpr int64_t kTokens = 19, kExperts = 11, kHidden = 203;
  std::mt19937 generator(0);
  std::uniform_int_distribution<int> eighths(-64, 64);
  std::normal_distribution<float> normal;
  std::vector<float> values(kTokens * kHidden), rows(kExperts * kHidden), bias(kExperts);
  std::ranges::generate(values, [&] { return static_cast<float>(eighths(generator)) / 8; });
  std::ranges::generate(rows, [&] { return normal(generator); });
  std::ranges::generate(bias, [&] { return normal(generator); });
  std::vector<uint16_t> x(values.size());
  std::ranges::transform(values, x.begin(), [](float value) { return bf16_code(value); });
  const Router router{.weight = contiguous(rows.data(), DType::kFp32, {kExperts, kHidden}),
                      .bias = contiguous(bias.data(), DType::kFp32, {kExperts})};
  const auto logits_of = [&](int64_t first, int64_t count, DType dtype = DType::kBf16) {
    std::vector<float> logits(count * kExperts);
    compute_logits(router, contiguous(&x[first * kHidden], dtype, {count, kHidden}),
                   contiguous(logits.data(), DType::kFp32, {count, kExperts}));
    return logits;
  };

  const std::vector<float> all = logits_of(0, kTokens);
  for (int token = 0; token < kTokens; ++token) {
    EXPECT_THAT(logits_of(token, 1), testing::ElementsAreArray(&all[token * kExperts], kExperts));
    for (int expert = 0; expert < kExperts; ++expert) {
      double sum = bias[expert], magnitude = std::abs(sum);
      for (int k = 0; k < kHidden; ++k) {
        const double term = double{values[token * kHidden + k]} * rows[expert * kHidden + k];
        sum += term, magnitude += std::abs(term);
      }
      EXPECT_NEAR(all[token * kExperts + expert], sum, kHidden * 0x1p-24 * magnitude);  // Any order of sums.
    }
  }
  EXPECT_THAT([&] { logits_of(0, 1, DType::kFp32); }, refuses("x has dtype"));
}

struct ModelBlock {
  ModelBlock(MoeConfig config, int top_k, bool has_shared, Format shared_format)
      : experts(spec_of(config)), top_k(top_k), has_shared(has_shared) {
    config.num_experts = 1;
    if (shared_format != config.format) config.format = shared_format, config.input_format = {};
    shared = spec_of(config);
  }

  [[nodiscard]] BlockLaunches plan(int64_t num_tokens, const DeviceSpec& device,
                                   const PlanOptions& options = {}) const {
    const BlockSpec spec{experts, has_shared ? &shared : nullptr, experts.layout.num_experts, top_k,
                         has_shared};
    return plan_block(spec, num_tokens, device, options, options);
  }

  LayerSpec experts, shared;
  int top_k;
  bool has_shared;
};

// Those of Qwen3-30B-A3B, of Qwen3.5-35B-A3B, and of Qwen3.5-397B over four ranks.
std::vector<ModelBlock> model_blocks(MoeConfig formats = {}, Format shared_format = Format::kNvfp4) {
  const auto sized = [&](int64_t hidden, int64_t intermediate, int64_t num_experts) {
    formats.hidden = hidden, formats.intermediate = intermediate, formats.num_experts = num_experts;
    return formats;
  };
  return {{sized(2048, 768, 128), 8, false, shared_format},
          {sized(2048, 512, 256), 8, true, shared_format},
          {sized(4096, 256, 512), 10, true, shared_format}};
}

TEST(BlockPlan, ModelsBlocksAreOneLaunchUpTo16TokensOnAnH100) {
  const DeviceSpec gpu = describe("h100");
  for (const ModelBlock& block : model_blocks()) {
    for (int num_tokens = 1; num_tokens <= 17; ++num_tokens) {
      const BlockLaunches launches = block.plan(num_tokens, gpu);
      EXPECT_EQ(launches.routes_inside(), num_tokens <= 16) << num_tokens << launches.why_router_is_apart;
      EXPECT_EQ(launches.why_shared_are_apart, "");
    }
  }
  const BlockLaunches beside_bf16 = model_blocks({}, Format::kBf16).back().plan(1, gpu);
  EXPECT_TRUE(beside_bf16.routes_inside());
  EXPECT_THAT(beside_bf16.why_shared_are_apart, HasSubstr("formats differ"));
}

TEST(BlockPlan, TheWorkspaceNeverShrinks) {
  std::vector<ModelBlock> blocks = model_blocks();
  for (const auto& others :
       {model_blocks({}, Format::kBf16), model_blocks({.input_format = InputFormat::kNvfp4}),
        model_blocks({.format = Format::kFp8Block, .input_format = InputFormat::kFp8Block},
                     Format::kFp8Block)}) {
    blocks.insert(blocks.end(), others.begin(), others.end());
  }
  for (const DeviceSpec& device :
       {describe(Device{}), describe("rtx-3090"), describe("h100"), describe("b200"), describe("rtx-5090")}) {
    for (const bool batch_invariant : {false, true}) {
      for (size_t idx = 0; idx < blocks.size(); ++idx) {
        int64_t before = 0;
        for (int64_t num_tokens = 1; num_tokens < 100'000; num_tokens += 1 + num_tokens / 32) {
          const int64_t bytes =
              blocks[idx].plan(num_tokens, device, {.batch_invariant = batch_invariant}).workspace.bytes;
          ASSERT_GE(bytes, before) << device.name << ", block " << idx << ", " << num_tokens << " tokens";
          before = bytes;
        }
      }
    }
  }
}

// Tiles are dealt along experts and then tokens, so any with sides of 1 to 8 cover every logit. With a whole
// GPU, no block has to take a second.
TEST(BlockPlan, LogitTilesCoverEveryLogitInOneRound) {
  for (const char* name : {"h100", "h200", "b200", "rtx-pro-6000", "rtx-5090"}) {
    const DeviceSpec gpu = describe(name);
    for (const ModelBlock& block : model_blocks()) {
      for (int num_tokens = 1; num_tokens <= 16; ++num_tokens) {
        for (const int max_sms : {1, 7, static_cast<int>(gpu.num_sms)}) {
          const BlockLaunches launches = block.plan(num_tokens, gpu, {.max_sms = max_sms});
          if (!launches.routes_inside()) continue;
          const auto [experts, tokens, across, count] = launches.logit_tile;
          ASSERT_TRUE(1 <= experts && experts <= kOctetTokens && 1 <= tokens && tokens <= kOctetTokens);
          EXPECT_EQ(across, ceil_div(block.experts.layout.num_experts, experts) + (block.has_shared ? 1 : 0));
          EXPECT_EQ(count, across * ceil_div(num_tokens, tokens));
          if (max_sms == gpu.num_sms) {
            EXPECT_LE(count, max_sms) << name << ", " << num_tokens;
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace moesaic
