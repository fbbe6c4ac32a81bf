#include "plan/launch_plan.h"

#include <algorithm>

#include "common/call.h"
#include "common/integers.h"
#include "plan/schedule.h"
#include "plan/task.h"

namespace moesaic {
namespace {

constexpr int kHopper = 90;
constexpr int64_t kBf16Bytes = 2;

const TileRules& rules_of(Engine engine) { return engine == Engine::kWgmma ? kWgmmaRules : kMmaRules; }

WorkspaceLayout lay_out_workspace(const ExpertLayout& layout, int64_t num_tokens, int64_t top_k) {
  const int64_t num_pairs = num_tokens * top_k;
  const int64_t max_groups = layout.num_experts + num_pairs / kMmaRules.max_tokens;
  int64_t end = 0;
  const auto take = [&](int64_t bytes) {
    const int64_t offset = end;
    end += round_up(bytes, kWorkspaceAlignment);
    return offset;
  };
  return {.group_counters = take(max_groups * int64_t{sizeof(int)}),
          .token_of_row = take(num_pairs * int64_t{sizeof(uint16_t)}),
          .row_of_pair = take(num_pairs * int64_t{sizeof(uint16_t)}),
          .staged_tokens = take(num_tokens * layout.hidden * kBf16Bytes),
          .intermediate = take(num_pairs * layout.intermediate * kBf16Bytes),
          .partials = take(num_pairs * layout.hidden * kBf16Bytes),
          .bytes = end};
}

int64_t max_chunk_tokens(const ExpertLayout& layout, int64_t top_k) {
  constexpr int64_t kTableBytes = int64_t{1} << 19;  // More than the counters and routes of any chunk.
  const int64_t token_bytes = (layout.hidden + top_k * (layout.intermediate + layout.hidden)) * kBf16Bytes;
  return std::min(kMaxChunkPairs / top_k, (kMaxWorkspaceBytes - kTableBytes) / token_bytes);
}

// The thresholds below were measured on an H100, on the benchmark's shapes at 1 to 256 tokens.

// Up to about ten tokens an expert, wgmma's fixed cost for each instruction outweighs its rate.
Engine choose_engine(const ExpertLayout& layout, Batch batch, const DeviceSpec& gpu) {
  const bool is_decode =
      batch.num_tokens <= kOctetTokens || batch.num_tokens * batch.top_k <= int64_t{10} * layout.num_experts;
  return gpu.architecture == kHopper && !is_decode ? Engine::kWgmma : Engine::kMma;
}

// Claims even out the blocks' speeds, but in a short launch a block claims several tasks before it has
// finished one. Dealing then saves 2 to 4 microseconds, and in a long launch it costs 5%.
constexpr int64_t kMaxDealtBytes = 100'000'000;

// Small stages let the math start and end sooner, and large ones take less work for each byte.
constexpr int64_t kMaxSmallStageBytes = 40'000'000;
constexpr int kNumLargeStages = 4;

// What memory delivers in the time that routing takes.
constexpr int64_t kPrefetchBytes = 4'000'000;

int stage_bytes_for(int num_stages, const DeviceSpec& gpu) {
  return (gpu.shared_bytes - kControlBytes) / num_stages / kStageAlignment * kStageAlignment;
}

int choose_num_stages(const ExpertLayout& layout, Engine engine, bool is_short, const DeviceSpec& gpu) {
  const int largest_atoms = kNumMathWarps * layout.atom_bytes + rules_of(engine).max_tokens * kTokenAtomBytes;
  int num_stages = is_short ? kMaxStages : kNumLargeStages;
  while (stage_bytes_for(num_stages, gpu) < largest_atoms) --num_stages;
  return num_stages;
}

}  // namespace

LaunchPlan plan_launch(const ExpertLayout& layout, Batch batch, const DeviceSpec& gpu,
                       const PlanOptions& options) {
  constexpr int64_t kLineBytes = 128;
  const int64_t num_tokens = std::max<int64_t>(batch.num_tokens, 1), num_pairs = num_tokens * batch.top_k;
  const int64_t capacity = std::min(num_tokens, max_chunk_tokens(layout, batch.top_k));
  const int64_t weight_bytes = std::min<int64_t>(num_pairs, layout.num_experts) * layout.expert_bytes;
  const int64_t num_blocks = options.max_sms.value_or(gpu.num_sms);
  const int64_t prefetch_bytes = std::min(kPrefetchBytes / batch.top_k, layout.expert_bytes) / num_blocks;
  const bool is_small = num_pairs <= kMaxBlockSortPairs;
  const Engine engine = options.engine.value_or(choose_engine(layout, batch, gpu));
  const int num_stages =
      choose_num_stages(layout, engine, is_small && weight_bytes <= kMaxSmallStageBytes, gpu);
  return {.engine = engine,
          .num_blocks = static_cast<int>(num_blocks),
          .num_stages = num_stages,
          .stage_bytes = stage_bytes_for(num_stages, gpu),
          .chunk_tokens = static_cast<int>(ceil_div(num_tokens, ceil_div(num_tokens, capacity))),
          .prefetch_bytes = is_small ? static_cast<int>(prefetch_bytes / kLineBytes * kLineBytes) : 0,
          .sorts_in_every_block = is_small,
          .deals_tasks = is_small && weight_bytes <= kMaxDealtBytes,
          .workspace = lay_out_workspace(layout, capacity, batch.top_k)};
}

Plan summarize(const LaunchPlan& plan, const ExpertLayout& layout, Batch batch) {
  const TileRules& rules = rules_of(plan.engine);
  const int num_pairs = plan.chunk_tokens * static_cast<int>(batch.top_k);
  const int num_experts_hit = std::min(num_pairs, layout.num_experts);
  const int expert_rows = ceil_div(num_pairs, num_experts_hit);
  const int expert_groups = ceil_div(expert_rows, rules.max_tokens);
  const int group_rows = ceil_div(expert_rows, expert_groups);
  const int group_tiles =
      tiles_per_group(rules, layout.fc1.num_strips, num_experts_hit * expert_groups, plan.num_blocks);
  const int num_strips = round_up(ceil_div(layout.fc1.num_strips, group_tiles), rules.strip_multiple);
  const StageShape stage =
      stage_shape(rules, num_strips, group_rows, layout.fc1.num_atoms, layout.atom_bytes, plan.stage_bytes);
  return {.engine = plan.engine,
          .tile = {.weight_rows = num_strips * kStripRows,
                   .tokens = round_up(group_rows, kOctetTokens),
                   .k = stage.atoms * kAtomK},
          .stages = plan.num_stages,
          .shared_bytes = plan.shared_bytes(),
          .num_blocks = plan.num_blocks,
          .workspace_bytes = plan.workspace.bytes};
}

}  // namespace moesaic
