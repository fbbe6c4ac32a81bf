// The limits of a layer, on every device that can be planned for.
#include "moesaic/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <utility>
#include <vector>

namespace moesaic {
namespace {

using testing::HasSubstr;
using testing::Optional;

constexpr MoeConfig kBase{.hidden = 256, .intermediate = 128, .num_experts = 8};
constexpr MoeConfig kLargest{.hidden = 65536, .intermediate = 65536, .num_experts = 1024};
constexpr Batch kBatch{.num_tokens = 4, .top_k = 2};
constexpr int64_t kMostTokens = (int64_t{1} << 31) - 1;

std::vector<DeviceSpec> all_devices() {
  std::vector devices{describe(Device{})};
  for (const char* name :
       {"a100", "rtx-3090", "l4", "h100", "h200", "b200", "b300", "rtx-pro-6000", "rtx-5090", "dgx-spark"}) {
    devices.push_back(describe(name));
  }
  return devices;
}

TEST(Plan, TheLimitsThemselvesAreSupportedWithinAGibibyteOfWorkspace) {
  for (const DeviceSpec& device : all_devices()) {
    const Plan largest = plan(kLargest, {kMostTokens, 32}, device);
    EXPECT_GT(largest.workspace_bytes, 0) << device.name;
    EXPECT_LE(largest.workspace_bytes, 1 << 30) << device.name;
    EXPECT_LE(largest.shared_bytes, device.shared_bytes) << device.name;
    EXPECT_EQ(why_unsupported({.hidden = 16, .intermediate = 16, .num_experts = 1}, {0, 1}, device),
              std::nullopt);
  }
}

TEST(Plan, OneBeyondEachLimitIsRefusedByName) {
  for (const DeviceSpec& device : all_devices()) {
    const auto why = [&](int64_t MoeConfig::* member, int64_t value) {
      MoeConfig config = kBase;
      config.*member = value;
      return why_unsupported(config, kBatch, device);
    };
    EXPECT_THAT(why(&MoeConfig::hidden, 65552),
                Optional(HasSubstr("hidden is 65552, but must be from 1 to 65536")));
    EXPECT_THAT(why(&MoeConfig::intermediate, 0), Optional(HasSubstr("intermediate is 0")));
    EXPECT_THAT(why(&MoeConfig::intermediate, 24), Optional(HasSubstr("Pad the weights with zeros to 32")));
    EXPECT_THAT(why(&MoeConfig::num_experts, 0), Optional(HasSubstr("num_experts is 0")));
    EXPECT_THAT(why(&MoeConfig::num_experts, 1025), Optional(HasSubstr("num_experts is 1025")));
    EXPECT_THAT(why_unsupported(kBase, {4, 33}, device), Optional(HasSubstr("top_k is 33")));
    EXPECT_THAT(why_unsupported(kBase, {kMostTokens + 1, 2}, device),
                Optional(HasSubstr("num_tokens is 2147483648")));
    EXPECT_THROW(plan(kBase, {4, 0}, device), std::invalid_argument);
  }
}

TEST(Plan, AWorkspaceNeverShrinksAsTheBatchGrows) {
  const MoeConfig config{.hidden = 7168, .intermediate = 2048, .num_experts = 256};
  for (const DeviceSpec& device : all_devices()) {
    int64_t previous_bytes = 0;
    for (int64_t num_tokens = 0; num_tokens <= kMostTokens; num_tokens += 1 + num_tokens / 200) {
      const int64_t bytes = plan(config, {num_tokens, 8}, device).workspace_bytes;
      ASSERT_GE(bytes, previous_bytes) << num_tokens << " tokens on " << device.name;
      previous_bytes = bytes;
    }
  }
}

TEST(Plan, AnEngineIsUsedWhereItExistsAndRefusedElsewhere) {
  MoeConfig config = kBase;
  config.input_format = InputFormat::kNvfp4;
  for (const DeviceSpec& device : all_devices()) {
    const bool is_gpu = device.type == DeviceType::kCuda;
    for (const auto& [engine, exists] : {std::pair{Engine::kCpu, !is_gpu},
                                         {Engine::kMma, is_gpu},
                                         {Engine::kWgmma, device.architecture == 90},
                                         {Engine::kBlockScaled, device.architecture >= 120},
                                         {Engine::kTcgen05, device.architecture / 10 == 10}}) {
      if (exists) {
        EXPECT_EQ(plan(config, kBatch, device, {.engine = engine}).engine, engine);
      } else {
        EXPECT_THAT(why_unsupported(config, kBatch, device, {.engine = engine}),
                    Optional(HasSubstr("engine is '")));
      }
    }
  }
}

TEST(Plan, BlockScaledIsRefusedForAPairingThatItHasNoInstructionFor) {
  EXPECT_THAT(why_unsupported(kBase, kBatch, describe("rtx-5090"), {.engine = Engine::kBlockScaled}),
              Optional(HasSubstr("no instruction for nvfp4 weights with input_format")));
  EXPECT_EQ(plan(kBase, kBatch, describe("rtx-5090")).engine, Engine::kMma);
}

TEST(Plan, MaxSmsBoundsTheGrid) {
  const DeviceSpec gpu = describe("dgx-spark");
  EXPECT_EQ(plan(kBase, {4096, 2}, gpu, {.max_sms = 1}).num_blocks, 1);
  EXPECT_LE(plan(kBase, {4096, 2}, gpu, {.max_sms = 48}).num_blocks, 48);
  EXPECT_THAT(why_unsupported(kBase, kBatch, gpu, {.max_sms = 49}), Optional(HasSubstr("from 1 to 48")));
  EXPECT_THAT(why_unsupported(kBase, kBatch, gpu, {.max_sms = 0}), Optional(HasSubstr("max_sms is 0")));
}

TEST(Plan, AGpuWithoutKernelsIsRefused) {
  DeviceSpec gpu = describe("h100");
  gpu.architecture = 75;
  EXPECT_THAT(why_unsupported(kBase, kBatch, gpu), Optional(HasSubstr("is SM75, but the kernels need SM80")));
}

TEST(Plan, PlainWeightsTakeTokensOfTheirOwnTypeAndOthersEither) {
  const auto why = [](Format format, DType dtype) {
    return why_unsupported(
        LinearConfig{.format = format, .in_features = 32, .out_features = 1, .dtype = dtype}, 1,
        describe("h100"));
  };
  EXPECT_EQ(why(Format::kMxfp4, DType::kFp16), std::nullopt);
  EXPECT_EQ(why(Format::kFp16, DType::kFp16), std::nullopt);
  EXPECT_THAT(why(Format::kBf16, DType::kFp16), Optional(HasSubstr("dtype is float16")));
  EXPECT_THAT(why(Format::kMxfp4, DType::kFp32), Optional(HasSubstr("dtype is float32")));
}

TEST(Plan, AParameterThatAnActivationLacksIsRefused) {
  const auto why = [](Activation activation) {
    MoeConfig config = kBase;
    config.activation = activation;
    return why_unsupported(config, kBatch, describe("h100"));
  };
  EXPECT_EQ(why(kSwigluOai), std::nullopt);
  EXPECT_THAT(why({.kind = ActivationKind::kGeglu, .alpha = 2}),
              Optional(HasSubstr("alpha is 2, but geglu has none")));
  EXPECT_THAT(why({.kind = ActivationKind::kRelu2, .beta = 1}),
              Optional(HasSubstr("beta is 1, but relu2 has none")));
}

TEST(Plan, TheLargestLinearLayerIsSupportedWithinAGibibyteOfWorkspace) {
  LinearConfig config{.in_features = 65536, .out_features = 262144, .input_format = InputFormat::kNvfp4};
  for (const DeviceSpec& device : all_devices()) {
    EXPECT_LE(plan(config, kMostTokens, device).workspace_bytes, 1 << 30) << device.name;
  }
  ++config.out_features;
  EXPECT_THAT(why_unsupported(config, 1, describe("h100")), Optional(HasSubstr("out_features is 262145")));
}

}  // namespace
}  // namespace moesaic
