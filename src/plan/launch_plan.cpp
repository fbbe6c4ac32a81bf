// The thresholds here were measured on an H100, on the benchmark's shapes.
#include "plan/launch_plan.h"

#include <algorithm>

#include "common/integers.h"
#include "plan/schedule.h"
#include "plan/task.h"

namespace moesaic {
namespace {

constexpr int kHopper = 90;

// Claims even out the blocks' speeds, but in a short launch a block claims several tasks before it has
// finished one. Dealing then saves 2 to 4 microseconds, and in a long launch it costs 5%.
constexpr int64_t kMaxDealtBytes = 100'000'000;

// Small stages let the math start and end sooner, and large ones take less work for each byte.
constexpr int64_t kMaxSmallStageBytes = 40'000'000;
constexpr int kNumLargeStages = 4;

// What memory delivers while a block routes, or waits for the kernel before.
constexpr int64_t kPrefetchBytes = 4'000'000;

// Up to about ten tokens an expert, wgmma's fixed cost for each instruction outweighs its rate. With few
// tokens in all, mma also has the finer tiles. Its FP8 form is emulated on Hopper.
Engine choose_engine(const ExpertLayout& layout, Batch batch, const DeviceSpec& gpu) {
  if (gpu.architecture != kHopper) return Engine::kMma;
  if (layout.is_linear())
    return batch.num_tokens <= int64_t{2} * kOctetTokens ? Engine::kMma : Engine::kWgmma;
  if (layout.atom.packing == Packing::kFp8ForFp8) return Engine::kWgmma;
  const bool is_decode =
      batch.num_tokens <= kOctetTokens || batch.num_tokens * batch.top_k <= int64_t{10} * layout.num_experts;
  return is_decode ? Engine::kMma : Engine::kWgmma;
}

int stage_bytes_for(int num_stages, const DeviceSpec& gpu) {
  return (gpu.shared_bytes - kControlBytes) / num_stages / kStageAlignment * kStageAlignment;
}

// A stage must hold one atom of the largest tile. If large ones cannot hold two, there may as well be more,
// unless tasks are dealt: then tiles are small.
int choose_num_stages(const TileRules& rules, int num_pairs, int64_t weight_bytes, bool deals_tasks,
                      const DeviceSpec& gpu) {
  const TileSize largest{kNumMathWarps, std::min(rules.max_tokens, num_pairs), 1};
  const int least_bytes = stage_shape(rules, largest, gpu.shared_bytes).bytes(rules, kNumMathWarps);
  const bool holds_two = 2 * least_bytes <= stage_bytes_for(kNumLargeStages, gpu);
  const bool takes_many =
      deals_tasks ? holds_two && rules.splits_k && weight_bytes <= kMaxSmallStageBytes : !holds_two;
  int num_stages = takes_many ? kMaxStages : kNumLargeStages;
  while (stage_bytes_for(num_stages, gpu) < least_bytes) --num_stages;
  return num_stages;
}

// A tile this wide runs at three quarters of the rate of the widest.
constexpr int kEfficientTokens = 64;

int64_t num_linear_tiles(const GemmLayout& gemm, int64_t num_tokens, int group_tokens, int tile_strips) {
  return ceil_div(num_tokens, group_tokens) * ceil_div(gemm.num_strips, tile_strips);
}

// Blocks share a linear layer's K if some would otherwise have no tile. Adding the parts up takes about
// two microseconds, so the strips must be long enough to repay it.
int choose_k_parts(const TileRules& rules, const GemmLayout& gemm, int64_t num_tokens, int num_blocks) {
  const int least_strip_bytes = rules.splits_k ? 256 * 1024 : 32 * 1024;
  if (gemm.num_atoms * rules.atom_bytes < least_strip_bytes) return 1;
  const int64_t num_tiles = num_linear_tiles(gemm, num_tokens, std::min(rules.max_tokens, kEfficientTokens),
                                             rules.splits_k ? 1 : kNumMathWarps);
  return std::clamp(static_cast<int>(num_blocks / num_tiles), 1, kMaxKParts);
}

// Where tiles are still few, fewer tokens in each read less than fewer strips would.
int choose_group_tokens(const TileRules& rules, const GemmLayout& gemm, int64_t num_tokens, int num_blocks) {
  const auto num_tiles = [&](int tokens) {
    return num_linear_tiles(gemm, num_tokens, tokens, kNumMathWarps);
  };
  if (2 * num_tiles(kEfficientTokens / 2) <= num_blocks) return kEfficientTokens / 2;
  return num_tiles(kEfficientTokens) <= num_blocks ? std::min(rules.max_tokens, kEfficientTokens)
                                                   : rules.max_tokens;
}

// The rows of a group, under even routing.
int typical_group_rows(int group_tokens, int num_pairs, int num_experts) {
  const int expert_rows = ceil_div(num_pairs, num_experts);
  return ceil_div(expert_rows, ceil_div(expert_rows, group_tokens));
}

}  // namespace

LaunchPlan plan_launch(const LayerSpec& spec, Batch batch, const DeviceSpec& gpu,
                       const PlanOptions& options) {
  constexpr int64_t kLineBytes = 128;
  constexpr int kFinishTaskSegments = 16 * kNumMathWarps;
  const ExpertLayout& layout = spec.layout;
  const Engine engine = options.engine.value_or(choose_engine(layout, batch, gpu));
  const TileRules rules = tile_rules(engine, layout.atom.packing);
  const auto num_blocks = static_cast<int>(options.max_sms.value_or(gpu.num_sms));

  const int64_t num_tokens = std::max<int64_t>(batch.num_tokens, 1);
  const int64_t capacity = std::min(num_tokens, max_chunk_tokens(spec, batch.top_k));
  const auto chunk_tokens = static_cast<int>(ceil_div(num_tokens, ceil_div(num_tokens, capacity)));
  const int num_pairs = chunk_tokens * static_cast<int>(batch.top_k);
  const bool is_small = chunk_tokens == num_tokens && num_pairs <= kMaxBlockSortPairs;
  const Sorting sorting = layout.is_linear() ? Sorting::kNone
                          : is_small         ? Sorting::kInEveryBlock
                                             : Sorting::kByTasks;

  const int64_t expert_atoms = int64_t{layout.fc1.num_strips} * layout.fc1.num_atoms +
                               int64_t{layout.fc2.num_strips} * layout.fc2.num_atoms;
  const int64_t weight_bytes = std::min(num_pairs, layout.num_experts) * expert_atoms * layout.atom.bytes;
  const bool deals_tasks = is_small && weight_bytes <= kMaxDealtBytes;
  const int num_stages = choose_num_stages(rules, num_pairs, weight_bytes, deals_tasks, gpu);
  const int64_t idle_bytes =
      kPrefetchBytes * (spec.input_format == InputFormat::kNone ? 1 : 2);  // Staging, too.
  const int64_t prefetch_bytes =
      std::min(idle_bytes / batch.top_k, expert_atoms * layout.atom.bytes) / num_blocks;

  const int k_parts = layout.is_linear() ? choose_k_parts(rules, layout.fc1, num_tokens, num_blocks) : 1;
  const int item_segments = is_small ? 1 : 4;  // Short items are over sooner, and long ones take less work.
  const auto rounded_items = [&](int width) {
    return spec.input_format == InputFormat::kFp8Channel ? 1
                                                         : ceil_div(width, item_segments * kSegmentColumns);
  };
  const int sum_columns = !layout.is_linear() || k_parts > 1 ? layout.output_columns() : 0;
  const bool has_finish = !layout.is_linear() && spec.input_format != InputFormat::kNone;
  const int group_segments = typical_group_rows(rules.max_tokens, num_pairs, layout.num_experts) *
                             ceil_div(layout.intermediate, kSegmentColumns);

  return {.engine = engine,
          .sorting = sorting,
          .deals_tasks = deals_tasks,
          .stages_rows = stages_rows(spec),
          .num_blocks = num_blocks,
          .num_stages = num_stages,
          .stage_bytes = stage_bytes_for(num_stages, gpu),
          .chunk_tokens = chunk_tokens,
          .prefetch_bytes = static_cast<int>(prefetch_bytes / kLineBytes * kLineBytes),
          .group_tokens = layout.is_linear()
                              ? choose_group_tokens(rules, layout.fc1, num_tokens, num_blocks / k_parts)
                              : rules.max_tokens,
          .k_parts = k_parts,
          .group_finish_tasks = has_finish ? ceil_div(group_segments, kFinishTaskSegments) : 0,
          .row_items = {.stage = rounded_items(layout.hidden),
                        .finish = rounded_items(layout.intermediate),
                        .sum = ceil_div(sum_columns, kSegmentColumns)},
          .workspace = lay_out_workspace(spec, {capacity, batch.top_k}, num_blocks)};
}

Plan summarize(const LaunchPlan& plan, const LayerSpec& spec, Batch batch) {
  const ExpertLayout& layout = spec.layout;
  const TileRules rules = tile_rules(plan.engine, layout.atom.packing);
  const int num_pairs = plan.chunk_tokens * static_cast<int>(batch.top_k);
  const int group_rows = typical_group_rows(plan.group_tokens, num_pairs, layout.num_experts);
  const int group_tiles = tiles_per_group(rules, layout.fc1.num_strips,
                                          ceil_div(num_pairs, group_rows) * plan.k_parts, plan.num_blocks);
  const TileSize tile{
      .num_strips = round_up(ceil_div(layout.fc1.num_strips, group_tiles), rules.strip_multiple),
      .num_tokens = group_rows,
      .num_atoms = ceil_div(layout.fc1.num_atoms, plan.k_parts)};
  return {.engine = plan.engine,
          .tile = {.weight_rows = tile.num_strips * kStripRows,
                   .tokens = round_up(group_rows, kOctetTokens),
                   .k = stage_shape(rules, tile, plan.stage_bytes).atoms * layout.atom.k},
          .stages = plan.num_stages,
          .shared_bytes = plan.shared_bytes(),
          .num_blocks = plan.num_blocks,
          .workspace_bytes = plan.workspace.bytes};
}

}  // namespace moesaic
