// The C++ interface of route(), and a warp's share of the work played by threads.

#include "moesaic/route.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <bit>
#include <cstdint>
#include <numeric>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "route/cpu.h"

namespace moesaic {
namespace {

using testing::ElementsAre;
using testing::FloatEq;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;

TEST(Route, ReadsLogitsBackwards) {
  std::array logits{0.0F, -5.0F, 0.0F, -1.0F};
  std::array<int32_t, 2> ids{};
  std::array<float, 2> weights{};
  TensorView reversed = contiguous(&logits.back(), DType::kFp32, {4});
  reversed.strides[0] = -1;
  route({.top_k = 2, .scoring = Scoring::kSigmoid, .scale = 3}, reversed,
        contiguous(ids.data(), DType::kInt32, {2}), contiguous(weights.data(), DType::kFp32, {2}));
  EXPECT_THAT(ids, ElementsAre(1, 3));
  EXPECT_THAT(weights, ElementsAre(FloatEq(1.5F), FloatEq(1.5F)));
}

TEST(Route, RefusesOutputsThatItCannotWrite) {
  std::array<float, 8> memory{};
  const auto routing_to = [&](int ids_at, int weights_at, int width) {
    return [=, &memory] {
      route({.top_k = 2}, contiguous(memory.data(), DType::kFp32, {4}),
            contiguous(&memory.at(ids_at), DType::kInt32, {width}),
            contiguous(&memory.at(weights_at), DType::kFp32, {2}));
    };
  };
  EXPECT_THAT(routing_to(4, 6, 1), ThrowsMessage<std::invalid_argument>(HasSubstr("topk_ids has shape [1]")));
  EXPECT_THAT(routing_to(3, 6, 2), ThrowsMessage<std::invalid_argument>(HasSubstr("overlaps logits")));
  EXPECT_THAT(routing_to(4, 5, 2), ThrowsMessage<std::invalid_argument>(HasSubstr("overlaps topk_ids")));
}

struct ThreadLanes {
  static constexpr int kCount = 32;
  static inline thread_local int lane_idx = 0;
  static inline std::barrier<> barrier{kCount};

  template <class Value>
  static std::array<Value, kCount> gather(Value own) {
    static std::array<Value, kCount> posted;
    posted.at(lane_idx) = own;
    sync();
    const auto all = posted;
    sync();
    return all;
  }

  static int idx() { return lane_idx; }
  static uint32_t max(uint32_t value) { return std::ranges::max(gather(value)); }
  static uint32_t min(uint32_t value) { return std::ranges::min(gather(value)); }
  static uint32_t ballot(bool is_true) {
    const auto all = gather(uint32_t{is_true} << lane_idx);
    return std::reduce(all.begin(), all.end());
  }
  static int count(uint32_t bits) { return std::popcount(bits); }
  template <class Value>
  static Value from(int lane, Value value) {
    return gather(value).at(lane);
  }
  static float widen_fp16(uint32_t bits) { return fp16_value(bits); }
  static float sum(float value) {
    const auto all = gather(value);
    return std::reduce(all.begin(), all.end());
  }
  static void sync() { barrier.arrive_and_wait(); }
};

void route_on_threads(const routing::Call& call) {
  constexpr uint32_t kBest = 0xFFFFFFFF;  // Would win, if it were read before it is written.
  std::vector scratch(routing::Scratch::quads_for(call.num_experts),
                      routing::Quad{{kBest, kBest, kBest, kBest}});
  std::array<std::jthread, ThreadLanes::kCount> lanes;
  for (int lane_idx = 0; lane_idx < ThreadLanes::kCount; ++lane_idx) {
    lanes.at(lane_idx) = std::jthread([&, lane_idx] {
      ThreadLanes::lane_idx = lane_idx;
      routing::TokenRouter<ThreadLanes>(call, {scratch.data(), call.num_experts}).route(0);
    });
  }
}

TEST(Route, AWarpAgreesWithOneLane) {
  struct Sizes {
    int num_experts, top_k, num_groups, top_groups;
  };
  std::mt19937 random(0);
  std::vector<float> logits(kMaxExperts), bias(kMaxExperts);
  for (float& logit : logits) logit = static_cast<float>(random() % 16) / 4;  // Many ties.
  for (float& value : bias) value = -static_cast<float>(random() % 4);

  for (const Sizes sizes : {Sizes{1, 1, 1, 1},
                            {5, 5, 1, 1},
                            {16, 8, 1, 1},
                            {257, 8, 1, 1},
                            {256, 8, 8, 4},
                            {1024, 32, 64, 3},
                            {1024, 32, 1, 1}}) {
    for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid}) {
      std::vector<int32_t> ids(sizes.top_k), warp_ids(sizes.top_k);
      std::vector<float> weights(sizes.top_k), warp_weights(sizes.top_k);
      routing::Call call{.logits = {logits.data(), 1},
                         .bias = {scoring == Scoring::kSigmoid ? bias.data() : nullptr, 1},
                         .num_tokens = 1,
                         .num_experts = sizes.num_experts,
                         .top_k = sizes.top_k,
                         .num_groups = sizes.num_groups,
                         .top_groups = sizes.top_groups,
                         .scoring = scoring,
                         .renormalize = scoring == Scoring::kSigmoid,
                         .topk_ids = ids.data(),
                         .topk_weights = weights.data()};
      routing::run_on_cpu(call);
      call.topk_ids = warp_ids.data();
      call.topk_weights = warp_weights.data();
      route_on_threads(call);
      EXPECT_EQ(warp_ids, ids) << sizes.num_experts << " experts";
      EXPECT_THAT(warp_weights, Pointwise(FloatNear(1e-6F), weights)) << sizes.num_experts << " experts";
    }
  }
}

}  // namespace
}  // namespace moesaic
