// What expert parallelism decides on the host: its buffers, its plans, its limits and its words.
#include "plan/exchange.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>
#include <stdexcept>

#include "api/exchange_checks.h"
#include "moesaic/expert_parallel.h"
#include "plan/launch_plan.h"
#include "plan/problem.h"

namespace moesaic {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr ExchangeConfig kExchange{.num_ranks = 4, .hidden = 2880, .top_k = 4, .max_tokens = 8192};
constexpr MoeConfig kLocal{.hidden = 2880, .intermediate = 64, .num_experts = 5};

auto refuses(const char* text) { return ThrowsMessage<std::invalid_argument>(HasSubstr(text)); }

TEST(Exchange, TablesAndThePartsOfARowLieApart) {
  std::mt19937 random(0);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int trial = 0; trial < 1000; ++trial) {
    const int64_t num_slots = int64_t{up_to(kMaxRanks)} * up_to(kMaxRankTokens);
    const int hidden = up_to(trial % 2 == 0 ? 300 : 65536), top_k = up_to(kMaxTopK);
    const ExchangeLayout layout = exchange_layout(num_slots, hidden, top_k);
    ASSERT_GE(layout.ids_offset, sizeof(ExchangeHeader));
    ASSERT_GE(layout.weights_offset - layout.ids_offset, num_slots * top_k * 4);
    ASSERT_GE(layout.tokens_offset - layout.weights_offset, num_slots * top_k * 4);
    ASSERT_GE(layout.results_offset - layout.tokens_offset, num_slots * layout.row_bytes);
    ASSERT_GE(layout.bytes - layout.results_offset, num_slots * layout.row_bytes);
    ASSERT_EQ((layout.tokens_offset | layout.results_offset | layout.row_bytes | layout.scales_offset) %
                  kVectorBytes,
              0);
    ASSERT_GE(layout.row_bytes, 2 * round_up(hidden, 8));
    ASSERT_GE(layout.scales_offset, round_up(hidden, 8));
    ASSERT_GE(layout.segment_scales_offset - layout.scales_offset, 4 * ceil_div(hidden, 16));
    ASSERT_GE(layout.row_bytes - layout.segment_scales_offset, 4 * ceil_div(hidden, kSegmentColumns));
  }
}

TEST(Exchange, APlanForFewTokensHoldsWhateverOtherRanksSend) {
  for (const char* name : {"rtx-3090", "h100", "rtx-5090"}) {
    for (const Format format : {Format::kNvfp4, Format::kBf16}) {
      MoeConfig config = kLocal;
      config.format = format,
      config.input_format = format == Format::kNvfp4 ? InputFormat::kNvfp4 : InputFormat::kNone;
      const LayerSpec spec = spec_of(config);
      for (const int most_arrivals : {1, 64, kMaxRanks * kMaxRankTokens}) {
        const int64_t workspace_bytes =
            plan_launch(spec, {1, 4}, describe(name), {}, {.most_arrivals = most_arrivals}).workspace.bytes;
        for (int num_tokens = 1; num_tokens <= std::min(most_arrivals, kMaxRankTokens); num_tokens *= 2) {
          const LaunchPlan plan =
              plan_launch(spec, {num_tokens, 4}, describe(name), {}, {.most_arrivals = most_arrivals});
          const TileSize largest{plan.fc2_tile_strips, std::min(plan.row_tile_tokens, 4 * plan.chunk_tokens),
                                 1};
          EXPECT_EQ(stage_shape(plan.rules(spec.layout.atom.packing), largest, plan.stage_bytes).atoms, 1);
          EXPECT_TRUE(plan.sorting == Sorting::kByTasks && !plan.deals_tasks && !plan.rounds_in_tiles);
          EXPECT_GE(plan.chunk_tokens, std::min(most_arrivals, 8192));
          EXPECT_EQ(plan.workspace.bytes, workspace_bytes);
        }
      }
    }
  }
}

TEST(Exchange, WhatIsBeyondItsLimitsIsRefused) {
  const auto size_with = [](auto member, auto value) {
    return [=] {
      ExchangeConfig config = kExchange;
      config.*member = value;
      return Exchange::buffer_bytes(config);
    };
  };
  EXPECT_GT(size_with(&ExchangeConfig::num_ranks, 32)(), 0);
  EXPECT_THAT(size_with(&ExchangeConfig::num_ranks, 33),
              refuses("num_ranks is 33, but must be from 1 to 32"));
  EXPECT_THAT(size_with(&ExchangeConfig::max_tokens, 65536), refuses("max_tokens is 65536"));
  EXPECT_THAT(size_with(&ExchangeConfig::top_k, 0), refuses("top_k is 0"));
  EXPECT_THAT(size_with(&ExchangeConfig::timeout_seconds, NAN), refuses("timeout is nan"));
}

TEST(Exchange, ItsBuffersAreCheckedBeforeItsDevice) {
  alignas(kWorkspaceAlignment) std::array<std::byte, 2> memory{};
  std::array<void*, 4> buffers{memory.data(), memory.data(), memory.data(), memory.data()};
  EXPECT_THAT([&] { Exchange(kExchange, 0, buffers, Device{}); }, refuses("device is the CPU"));
  EXPECT_THAT([&] { Exchange(kExchange, 4, buffers, Device{}); }, refuses("rank is 4"));
  EXPECT_THAT([&] { Exchange(kExchange, 0, std::span(buffers).first(3), Device{}); },
              refuses("buffers has 3 pointers"));
  buffers[2] = &memory[1];
  EXPECT_THAT([&] { Exchange(kExchange, 0, buffers, Device{}); }, refuses("buffers[2] is"));
}

TEST(Exchange, ALayerThatDoesNotFitItIsRefused) {
  const auto check = [](const ExpertParallelConfig& config, const PlanOptions& options = {}) {
    return [=] { check_spread_layer(spec_of(kLocal), options, kExchange, 1, config); };
  };
  EXPECT_NO_THROW(check({.expert_counts = {6, 5, 5, 1}, .combine_format = InputFormat::kNvfp4})());
  EXPECT_THAT(check({.expert_counts = {5, 5}}), refuses("expert_counts has 2 entries"));
  EXPECT_THAT(check({.expert_counts = {5, 6, 5, 5}}), refuses("expert_counts[1] is 6"));
  EXPECT_THAT(check({.expert_counts = {5, 5, 5, 0}}), refuses("count of experts is 0"));
  EXPECT_THAT(check({.expert_counts = {5, 5, 5, 5}, .rounds_before_sending = true}),
              refuses("no input format"));
  EXPECT_THAT(check({.expert_counts = {5, 5, 5, 5}}, {.deterministic = false}),
              refuses("deterministic is off"));
  EXPECT_THAT([] { check_spread_options(48, true, InputFormat::kMxfp8, {.hidden = 48}); },
              refuses("multiple of 32, not 48"));
}

TEST(Exchange, AFailureNamesItsRanks) {
  const auto check = [](uint32_t ranks, Outcome outcome) {
    return [=] { throw_if_failed({ranks, 0, 1, outcome}, kExchange); };
  };
  EXPECT_NO_THROW(check(0b110, Outcome::kMet)());
  EXPECT_THAT(check(0b100, Outcome::kMissing), ThrowsMessage<TimeoutError>(HasSubstr("on rank 2, which")));
  EXPECT_THAT(check(0x80000001, Outcome::kMissing),
              ThrowsMessage<TimeoutError>(HasSubstr("on ranks 0, 31, which")));
  EXPECT_THAT(check(0b10, Outcome::kOutOfStep),
              ThrowsMessage<std::runtime_error>(HasSubstr("rank 1 out of step")));
}

}  // namespace
}  // namespace moesaic
