// Every plan for real models' layers, on the GPUs with the least shared memory.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "format/traits.h"
#include "moesaic/plan.h"
#include "plan/launch_plan.h"
#include "plan/problem.h"

namespace moesaic {
namespace {

constexpr int kMostTokens = 16'384;

struct Model {
  const char* name;
  int hidden, intermediate, num_experts, top_k;
  int shared_intermediate = 0;
  ActivationKind activation = ActivationKind::kSwiglu;
};

constexpr std::array kModels{
    Model{"Qwen3-30B-A3B", 2048, 768, 128, 8},
    Model{"Qwen3-235B-A22B", 4096, 1536, 128, 8},
    Model{"Qwen3.5-35B-A3B", 2048, 512, 256, 8, 512},
    Model{"Qwen3.5-397B-A17B", 4096, 1024, 512, 10, 1024},
    Model{"DeepSeek-V3", 7168, 2048, 256, 8, 2048},
    Model{"DeepSeek-V4-Flash", 4096, 2048, 256, 6, 2048},
    Model{"DeepSeek-V4-Pro", 7168, 3072, 384, 6, 3072},
    Model{"Kimi-K2", 7168, 2048, 384, 8, 2048},
    Model{"gpt-oss-20b", 2880, 2880, 32, 4},
    Model{"gpt-oss-120b", 2880, 2880, 128, 4},
    Model{"Nemotron-3-Nano-30B", 2688, 1856, 128, 6, 3712, ActivationKind::kRelu2},
    Model{"Nemotron-3-Super-120B", 1024, 2688, 512, 22, 5376, ActivationKind::kRelu2},
    Model{"GLM-4.5", 5120, 1536, 160, 8, 1536},
    Model{"GLM-5", 6144, 2048, 256, 8, 2048},
    Model{"MiniMax-M2.5", 3072, 1536, 256, 8},
    Model{"Gemma-4-26B-A4B", 2816, 704, 128, 8},
    Model{"Mixtral-8x7B", 4096, 14336, 8, 2},
    Model{"OLMoE-1B-7B", 2048, 1024, 64, 8},
    Model{"Granite-3.1-3B-A800M", 1536, 512, 40, 8},
};

// One for each packing, and for each kind of input that a packing takes.
constexpr std::array<std::pair<Format, InputFormat>, 12> kPairings{{
    {Format::kNvfp4, InputFormat::kNvfp4},
    {Format::kNvfp4, InputFormat::kNone},
    {Format::kMxfp4, InputFormat::kMxfp4},
    {Format::kMxfp4, InputFormat::kMxfp8},
    {Format::kMxfp4, InputFormat::kFp8Block},
    {Format::kMxfp4, InputFormat::kNone},
    {Format::kMxfp8, InputFormat::kMxfp8},
    {Format::kMxfp8, InputFormat::kNone},
    {Format::kFp8Block, InputFormat::kFp8Block},
    {Format::kFp8Channel, InputFormat::kFp8Channel},
    {Format::kFp8Block, InputFormat::kNone},
    {Format::kBf16, InputFormat::kNone},
}};

// Every count up to 320, and then about a hundred to each doubling.
std::vector<int> token_counts() {
  std::vector<int> counts{kMostTokens};
  for (int count = 1; count < kMostTokens; count += std::max(count / 160, 1)) counts.push_back(count);
  for (int count = 512; count < kMostTokens; count *= 2) counts.insert(counts.end(), {count, count + 1});
  return counts;
}

// The experts, split 1 to 8 ways by tensor or by expert parallelism, and the shared expert's two linear
// layers.
std::vector<std::pair<LayerSpec, int>> layers_of(const Model& model, Format format,
                                                 InputFormat input_format) {
  std::vector<std::pair<LayerSpec, int>> layers;  // With top-k.
  for (int ways = 1; ways <= 8; ++ways) {
    const auto share = [&](int size) { return round_up(ceil_div(size, ways), traits_of(format).k_multiple); };
    for (const auto& [intermediate, num_experts] :
         {std::pair{share(model.intermediate), model.num_experts},
          {model.intermediate, ceil_div(model.num_experts, ways)}}) {
      layers.emplace_back(spec_of(MoeConfig{.format = format,
                                            .hidden = model.hidden,
                                            .intermediate = intermediate,
                                            .num_experts = num_experts,
                                            .activation = {model.activation},
                                            .input_format = input_format}),
                          model.top_k);
    }
    if (model.shared_intermediate == 0) continue;
    const int shared = share(model.shared_intermediate);
    for (const auto& [k, n] : {std::pair{model.hidden, 2 * shared}, {shared, model.hidden}}) {
      layers.emplace_back(
          spec_of(LinearConfig{
              .format = format, .in_features = k, .out_features = n, .input_format = input_format}),
          1);
    }
  }
  return layers;
}

// Whatever the routing, no tile is larger than the plan's largest, so one atom of that must fit in a stage.
bool fits(const LaunchPlan& plan, const LayerSpec& spec, Batch batch, const DeviceSpec& gpu) {
  const TileRules rules = plan.rules(spec.layout.atom.packing);
  const TileSize largest{
      .num_strips = plan.fc2_tile_strips,
      .num_tokens = std::min(plan.row_tile_tokens, plan.chunk_tokens * static_cast<int>(batch.top_k)),
      .num_atoms = 1};
  return plan.shared_bytes() <= gpu.shared_bytes && plan.num_blocks <= gpu.num_sms && plan.num_stages >= 2 &&
         plan.num_stages <= kMaxStages && stage_shape(rules, largest, plan.stage_bytes).atoms == 1 &&
         (largest.num_tokens <= rules.warp_tokens || 2 * largest.num_strips <= kMaxTileStrips);
}

class RealModels : public testing::TestWithParam<const char*> {};
class RealModelsOnSm120 : public RealModels {};
const auto kSm120Cards = testing::Values("rtx-pro-6000", "rtx-5090", "dgx-spark");
INSTANTIATE_TEST_SUITE_P(Sm80, RealModels,
                         testing::Values("a100", "a10", "rtx-3090", "l4", "l40s", "rtx-4090"));
INSTANTIATE_TEST_SUITE_P(Sm100, RealModels, testing::Values("b200", "b300"));
INSTANTIATE_TEST_SUITE_P(Sm120, RealModels, kSm120Cards);
INSTANTIATE_TEST_SUITE_P(Sm120, RealModelsOnSm120, kSm120Cards);

TEST_P(RealModels, EveryPlanFitsSharedMemoryWithOneBlockToAnSm) {
  const DeviceSpec gpu = describe(GetParam());
  const std::vector<int> counts = token_counts();
  std::vector<PlanOptions> choices{{.deterministic = false}};
  // Earlier cards have only one way. With an input format, mma is what a later one falls back to.
  if (!is_before_hopper(gpu.architecture))
    choices.insert(choices.end(), {{}, {.engine = Engine::kMma, .deterministic = false}});
  for (const Model& model : kModels) {
    for (const auto& [format, input_format] : kPairings) {
      for (const auto& [spec, top_k] : layers_of(model, format, input_format)) {
        for (const PlanOptions& options : choices) {
          for (const int num_tokens : counts) {
            const Batch batch{num_tokens, top_k};
            ASSERT_TRUE(fits(plan_launch(spec, batch, gpu, options), spec, batch, gpu))
                << model.name << ", " << num_tokens << " tokens";
          }
        }
      }
    }
  }
}

TEST_P(RealModelsOnSm120, Nvfp4TakesEveryTileAndTheShallowestHasSevenStagesOrMore) {
  const DeviceSpec gpu = describe(GetParam());
  std::set<std::tuple<int, int, int>> tiles;
  for (const Model& model : kModels) {
    for (const auto& [spec, top_k] : layers_of(model, Format::kNvfp4, InputFormat::kNvfp4)) {
      for (const int num_tokens : token_counts()) {
        const Plan planned = plan(spec, {num_tokens, top_k}, gpu, {});
        const std::tuple tile{planned.tile.weight_rows, planned.tile.tokens, planned.tile.k};
        ASSERT_EQ(planned.engine, Engine::kBlockScaled);
        ASSERT_TRUE(tile != std::tuple(128, 128, 64) || planned.stages >= 7)
            << model.name << ", " << num_tokens << " tokens, " << planned.stages << " stages";
        tiles.insert(tile);
      }
    }
  }
  for (const auto& tile : {std::tuple{128, 128, 64}, {128, 256, 64}, {256, 128, 64}, {128, 128, 128}})
    EXPECT_TRUE(tiles.contains(tile)) << testing::PrintToString(tile);
}

}  // namespace
}  // namespace moesaic
