// The CPU's steps around the main loop, which are the same code for every instruction set.
#include <gtest/gtest.h>
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "cpu/workspace.h"
#include "cpu_cases.h"

namespace moesaic::cpu::test {
namespace {

constexpr std::array kOneOfEachInputFormat = {Pairing{Format::kNvfp4, InputFormat::kNvfp4},
                                              Pairing{Format::kMxfp4, InputFormat::kMxfp4},
                                              Pairing{Format::kMxfp8, InputFormat::kMxfp8},
                                              Pairing{Format::kMxfp4, InputFormat::kFp8Block},
                                              Pairing{Format::kFp8Block, InputFormat::kFp8BlockUe8m0},
                                              Pairing{Format::kFp8Channel, InputFormat::kFp8Channel},
                                              Pairing{Format::kFp8Tensor, InputFormat::kFp8Tensor}};

template <class Element>
std::vector<Element> transposed(const std::vector<Element>& matrix, size_t num_rows) {
  const size_t width = matrix.size() / num_rows;
  std::vector<Element> result(matrix.size());
  for (size_t idx = 0; idx < matrix.size(); ++idx) result[idx % width * num_rows + idx / width] = matrix[idx];
  return result;
}

class CpuLayer : public testing::Test {
 protected:
  const RunOptions options_{.num_threads = 2};
  const RunOptions one_thread_{.num_threads = 1};
};

class CpuInputFormat : public CpuLayer, public testing::WithParamInterface<Pairing> {
 protected:
  static Config config(LayerKind kind) {
    return {.pairing = GetParam(),
            .kind = kind,
            .hidden = 160,
            .intermediate = 224,
            .num_experts = kind == kLinear ? 1 : 4,
            .has_biases = true,
            .has_expert_input_scales = kind == kGatedExperts && has_stored_scale(GetParam().input_format)};
  }
};

TEST_P(CpuInputFormat, RoundsTheInputOfEachGemm) {
  for (const LayerKind kind : {kGatedExperts, kUngatedExperts, kLinear}) {
    for (const DType dtype : {DType::kBf16, DType::kFp16}) {
      Config typed = config(kind);
      typed.dtype = dtype;
      Layer layer(typed);
      Tokens tokens = layer.random_tokens(20, 3);
      std::fill_n(tokens.x.begin(), typed.hidden, 0);
      tokens.ids[3] = kind == kLinear ? 0 : -1;
      EXPECT_TRUE(layer.matches_reference(tokens, options_));
    }
  }
}

TEST_P(CpuInputFormat, TakesTokensThatArriveQuantized) {
  const InputFormat input_format = GetParam().input_format;
  const bool has_token_blocks = block_size(input_format) == 128;
  const Format format = has_token_blocks ? Format::kFp8Block : GetParam().format;
  std::mt19937 random(2);
  Matrices x(format, {1, 9, 160}, has_token_blocks ? ScaleBlock{0, 7} : traits_of(format).block);
  x.randomize(random, 0.5);
  for (const LayerKind kind : {kGatedExperts, kLinear}) {
    Layer layer(config(kind));
    Tokens tokens = layer.random_tokens(9, 2);
    tokens.quantized_x = &x.stack;
    EXPECT_TRUE(layer.matches_reference(tokens, options_));
  }
}

TEST_P(CpuInputFormat, NanAndInfinityStayInTheirOwnRows) {
  expect_rows_kept_apart(config(kGatedExperts), options_);
}

INSTANTIATE_TEST_SUITE_P(Each, CpuInputFormat, testing::ValuesIn(kOneOfEachInputFormat),
                         [](const auto& test) { return test.param.name(); });

constexpr std::array kGatedActivations = {ActivationKind::kSwiglu, ActivationKind::kSwigluOai,
                                          ActivationKind::kSwigluStep, ActivationKind::kGeglu,
                                          ActivationKind::kGegluTanh};

// The limit is low enough to be met often.
TEST_F(CpuLayer, MatchesTheReferenceWithEveryActivation) {
  const auto matches = [&](LayerKind kind, Activation activation) {
    Layer layer({.pairing = {Format::kFp16},
                 .kind = kind,
                 .hidden = 64,
                 .intermediate = 48,
                 .activation = activation,
                 .has_biases = true});
    return layer.matches_reference(layer.random_tokens(8, 1), one_thread_);
  };
  for (const float limit : {kInfinity, 0.5F}) {
    for (const ActivationKind kind : kGatedActivations) {
      EXPECT_TRUE(matches(kGatedExperts, {.kind = kind, .limit = limit, .alpha = 1.702F, .beta = 1}))
          << message(kind);
    }
    EXPECT_TRUE(matches(kUngatedExperts, {.kind = ActivationKind::kRelu2, .limit = limit}));
  }
}

TEST(CpuOutput, Fp16RoundsToNearestEven) {
  for (uint32_t code = 0; code < 0x7C00; ++code) {
    const float value = fp16_value(code), next = code == 0x7BFF ? 0x1p16F : fp16_value(code + 1);
    const float midpoint = (value + next) / 2;
    ASSERT_EQ(fp16_code(-value), code | 0x8000);
    ASSERT_EQ(fp16_code(std::nextafter(midpoint, 0.0F)), code);
    ASSERT_EQ(fp16_code(midpoint), code + code % 2);
    ASSERT_EQ(fp16_code(std::nextafter(midpoint, kInfinity)), code + 1);
  }
  EXPECT_EQ(fp16_code(kInfinity), 0x7C00);
  EXPECT_TRUE(std::isnan(fp16_value(fp16_code(kNan))));
}

TEST_F(CpuLayer, MatchesTheReferenceAtTheMostExpertsAndSlots) {
  Layer layer({.hidden = 32, .intermediate = 16, .num_experts = 1024});
  Tokens tokens = layer.random_tokens(40, 32);
  tokens.ids[0] = 1023;
  EXPECT_TRUE(layer.matches_reference(tokens, options_));
}

TEST_F(CpuLayer, AnExpertMapRenamesAndDropsIds) {
  Layer layer({.hidden = 64, .intermediate = 32, .num_experts = 2, .has_biases = true});
  Tokens tokens = layer.random_tokens(4, 2);
  tokens.ids = {1, 0, -1, 1, -1, -1, -1, 0};
  const Codes expected = layer.run(tokens, options_);

  tokens.expert_map = {-1, 1, 2, 0};
  tokens.ids = {1, 3, 0, 1, 2, -1, 4, 3};
  EXPECT_EQ(layer.run(tokens, options_), expected);
}

TEST_F(CpuLayer, IdsThatNameNoExpertAddNothing) {
  Layer layer({.hidden = 64, .intermediate = 32, .num_experts = 8, .has_biases = true});
  Tokens tokens = layer.random_tokens(4, 2);
  tokens.ids = {0, 3, 0, 2, 0, 0, 7, 0};
  tokens.weights = {0.5, 0.5, 0, 1, 0, 0, 1, 0};
  const Codes expected = layer.run(tokens, options_);

  tokens.ids = {0, 3, -1, 2, 8, (int64_t{1} << 32) + 1, 7, std::numeric_limits<int64_t>::min()};
  std::ranges::replace(tokens.weights, 0.0F, kNan);
  const Codes out = layer.run(tokens, options_);
  EXPECT_EQ(out, expected);
  EXPECT_EQ(row_of(out, 2, 64), Codes(64, 0));

  std::ranges::fill(tokens.ids, -1);
  EXPECT_EQ(layer.run(tokens, options_), Codes(4 * 64, 0));
}

TEST_F(CpuLayer, TakesAnyStridesAndNarrowRouting) {
  Layer layer({.hidden = 80, .intermediate = 32, .num_experts = 4});
  Tokens tokens = layer.random_tokens(3, 2);
  tokens.weights = {1, 0.5, -2, 0.5, 1, 1};
  const Codes expected = transposed(layer.run(tokens, options_), 3);

  Codes x = transposed(tokens.x, 3);
  std::vector<int32_t> ids(tokens.ids.rbegin(), tokens.ids.rend());
  Codes bf16_weights = {0x3F80, 0x3F00, 0xC000, 0x3F00, 0x3F80, 0x3F80};
  Codes fp16_weights = {0x3C00, 0x3800, 0xC000, 0x3800, 0x3C00, 0x3C00};
  for (const StridedMatrix weights : {StridedMatrix{bf16_weights.data(), 2, 1, DType::kBf16},
                                      StridedMatrix{fp16_weights.data(), 2, 1, DType::kFp16}}) {
    Codes out(x.size());
    LayerCall call = layer.call(tokens);
    call.x = {x.data(), 1, 3, DType::kBf16};
    call.topk_ids = {&ids.back(), -2, -1, DType::kInt32};
    call.topk_weights = weights;
    call.out = {out.data(), 1, 3, DType::kBf16};
    layer.run(call, options_);
    EXPECT_EQ(out, expected);
  }
}

// Most slots are dead, so that the batch outgrows the workspace and still takes little time.
TEST_F(CpuLayer, ALongBatchGoesInChunksAndMayOverwriteItsTokens) {
  Layer layer({.hidden = 2048, .intermediate = 16, .num_experts = 2});
  Tokens tokens = layer.random_tokens(1025, 32);
  ASSERT_LT(chunk_tokens(layer.spec, {tokens.num_tokens, tokens.top_k}), tokens.num_tokens);
  for (size_t pair = 0; pair < tokens.ids.size(); ++pair) {
    if (pair % 32 != 31 - pair / 32 % 3) tokens.ids[pair] = -1;
  }
  Tokens overwritten = tokens;
  LayerCall call = layer.call(overwritten);
  call.out = call.x;
  layer.run(call, options_);
  for (int token = 0; token < tokens.num_tokens; ++token) {
    Tokens single = single_token(tokens, token);
    ASSERT_EQ(row_of(overwritten.x, token, 2048), layer.run(single, one_thread_)) << "token " << token;
  }
}

TEST_F(CpuLayer, EachChunkOfQuantizedTokensHasItsOwnScales) {
  constexpr int kTokens = 1025, kSlots = 32;
  Layer layer({.pairing = {Format::kMxfp4, InputFormat::kMxfp4}, .hidden = 2048, .intermediate = 32});
  ASSERT_LT(chunk_tokens(layer.spec, {kTokens, kSlots}), kTokens);
  std::mt19937 random(2);
  Matrices x(Format::kMxfp4, {1, kTokens, 2048});
  x.randomize(random, 0.5);
  Tokens tokens = layer.random_tokens(kTokens, kSlots);
  tokens.quantized_x = &x.stack;
  std::ranges::fill(tokens.ids, -1);
  tokens.ids.front() = tokens.ids.back() = 0;
  EXPECT_TRUE(layer.matches_reference(tokens, options_));
}

TEST(CpuPlan, TheWorkspaceIsBoundedAndNeverShrinks) {
  const LayerSpec spec = spec_of({.pairing = {Format::kNvfp4, InputFormat::kNvfp4},
                                  .hidden = 7168,
                                  .intermediate = 2048,
                                  .num_experts = 256,
                                  .has_expert_input_scales = true});
  const DeviceSpec device = describe();
  const auto bytes = [&](Batch batch) { return plan(spec, batch, device).workspace_bytes; };
  EXPECT_EQ(bytes({0, 8}), 0);
  for (int top_k = 1; top_k < 32; ++top_k) {
    for (int num_tokens = 1; num_tokens < 5000; ++num_tokens) {
      ASSERT_LE(bytes({num_tokens, top_k}), bytes({num_tokens + 1, top_k}));
      ASSERT_LE(bytes({num_tokens, top_k}), bytes({num_tokens, top_k + 1}));
    }
  }
  EXPECT_LE(bytes({std::numeric_limits<int>::max(), 32}), 256 << 20);
}

}  // namespace
}  // namespace moesaic::cpu::test
