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

// What memory delivers in the time that routing takes.
constexpr int64_t kPrefetchBytes = 4'000'000;

// Up to about ten tokens an expert, wgmma's fixed cost for each instruction outweighs its rate. With few
// tokens in all, mma also has the finer tiles.
Engine choose_engine(const ExpertLayout& layout, Batch batch, const DeviceSpec& gpu) {
  const bool is_decode = batch.num_tokens <= (layout.is_linear() ? 2 : 1) * int64_t{kOctetTokens} ||
                         batch.num_tokens * batch.top_k <= int64_t{10} * layout.num_experts;
  return gpu.architecture == kHopper && !is_decode ? Engine::kWgmma : Engine::kMma;
}

int stage_bytes_for(int num_stages, const DeviceSpec& gpu) {
  return (gpu.shared_bytes - kControlBytes) / num_stages / kStageAlignment * kStageAlignment;
}

// A stage must hold one atom of the largest tile. If large ones cannot hold two, there may as well be more.
int choose_num_stages(const TileRules& rules, int num_pairs, bool is_short, const DeviceSpec& gpu) {
  const TileSize largest{kNumMathWarps, std::min(rules.max_tokens, num_pairs), 1};
  const int least_bytes = stage_shape(rules, largest, gpu.shared_bytes).bytes(rules, kNumMathWarps);
  const bool holds_two = 2 * least_bytes <= stage_bytes_for(kNumLargeStages, gpu);
  int num_stages = is_short || !holds_two ? kMaxStages : kNumLargeStages;
  while (stage_bytes_for(num_stages, gpu) < least_bytes) --num_stages;
  return num_stages;
}

// Blocks share a linear layer's K if some would otherwise have no tile.
int choose_k_parts(const TileRules& rules, const GemmLayout& gemm, int64_t num_tokens, int num_blocks) {
  constexpr int kMinPartAtoms = 8;
  const int tile_strips = rules.splits_k ? 1 : kNumMathWarps;
  const int64_t num_tiles = ceil_div(num_tokens, rules.max_tokens) * ceil_div(gemm.num_strips, tile_strips);
  return std::max(
      1, std::min({static_cast<int>(num_blocks / num_tiles), gemm.num_atoms / kMinPartAtoms, kMaxKParts}));
}

// The rows of a group, under even routing.
int typical_group_rows(const TileRules& rules, int num_pairs, int num_experts) {
  const int expert_rows = ceil_div(num_pairs, num_experts);
  return ceil_div(expert_rows, ceil_div(expert_rows, rules.max_tokens));
}

}  // namespace

LaunchPlan plan_launch(const LayerSpec& spec, Batch batch, const DeviceSpec& gpu,
                       const PlanOptions& options) {
  constexpr int64_t kLineBytes = 128;
  constexpr int kFinishTaskItems = 4 * kNumMathWarps;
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
  const bool is_short = is_small && engine == Engine::kMma && weight_bytes <= kMaxSmallStageBytes;
  const int num_stages = choose_num_stages(rules, num_pairs, is_short, gpu);
  const int64_t prefetch_bytes = std::min(kPrefetchBytes / batch.top_k, layout.expert_bytes) / num_blocks;

  const int k_parts = layout.is_linear() ? choose_k_parts(rules, layout.fc1, num_tokens, num_blocks) : 1;
  const auto rounded_items = [&](int width) {
    return spec.input_format == InputFormat::kFp8Channel ? 1 : ceil_div(width, kSegmentColumns);
  };
  const int sum_columns = !layout.is_linear() || k_parts > 1 ? layout.output_columns() : 0;
  const bool has_finish = !layout.is_linear() && spec.input_format != InputFormat::kNone;
  const int group_segments = typical_group_rows(rules, num_pairs, layout.num_experts) *
                             ceil_div(layout.intermediate, kSegmentColumns);

  return {.engine = engine,
          .sorting = sorting,
          .deals_tasks = is_small && weight_bytes <= kMaxDealtBytes,
          .stages_rows = stages_rows(spec),
          .num_blocks = num_blocks,
          .num_stages = num_stages,
          .stage_bytes = stage_bytes_for(num_stages, gpu),
          .chunk_tokens = chunk_tokens,
          .prefetch_bytes = sorting == Sorting::kInEveryBlock
                                ? static_cast<int>(prefetch_bytes / kLineBytes * kLineBytes)
                                : 0,
          .k_parts = k_parts,
          .group_finish_tasks = has_finish ? ceil_div(group_segments, kFinishTaskItems) : 0,
          .row_items = {.stage = rounded_items(layout.hidden),
                        .finish = rounded_items(layout.intermediate),
                        .sum = ceil_div(sum_columns, kSegmentColumns)},
          .workspace = lay_out_workspace(spec, {capacity, batch.top_k}, num_blocks)};
}

Plan summarize(const LaunchPlan& plan, const LayerSpec& spec, Batch batch) {
  const ExpertLayout& layout = spec.layout;
  const TileRules rules = tile_rules(plan.engine, layout.atom.packing);
  const int num_pairs = plan.chunk_tokens * static_cast<int>(batch.top_k);
  const int group_rows = typical_group_rows(rules, num_pairs, layout.num_experts);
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
