// The thresholds here were measured on an H100, on the benchmark's shapes. The rules for block_scaled follow
// from sizes alone: no SM120 has timed them.
#include "plan/launch_plan.h"

#include <algorithm>
#include <optional>

#include "common/integers.h"
#include "plan/devices.h"
#include "plan/schedule.h"
#include "plan/task.h"

namespace moesaic {
namespace {

// Claims even out the blocks' speeds, but in a short launch a block claims several tasks before it has
// finished one. Dealing then saves 2 to 4 microseconds, and in a long launch it costs 5%.
constexpr int64_t kMaxDealtBytes = 100'000'000;

// Small stages let the math start and end sooner, and large ones take less work for each byte.
constexpr int64_t kMaxSmallStageBytes = 40'000'000;
constexpr int kNumLargeStages = 4;

// Up to about ten tokens an expert, wgmma's fixed cost for each instruction outweighs its rate. With few
// tokens in all, mma also has the finer tiles. Its FP8 form is emulated on Hopper.
Engine choose_engine(const ExpertLayout& layout, Batch batch, const DeviceSpec& gpu) {
  if (has_engine(gpu.architecture, Engine::kBlockScaled) &&
      has_engine(layout.atom.packing, Engine::kBlockScaled))
    return Engine::kBlockScaled;
  if (!has_engine(gpu.architecture, Engine::kWgmma)) return Engine::kMma;
  const bool is_fp8 = layout.atom.packing == Packing::kFp8ForFp8;
  if (layout.is_linear())
    return batch.num_tokens <= (is_fp8 ? 1 : 2) * kOctetTokens ? Engine::kMma : Engine::kWgmma;
  if (is_fp8) return Engine::kWgmma;
  const bool is_decode =
      batch.num_tokens <= kOctetTokens || batch.num_tokens * batch.top_k <= int64_t{10} * layout.num_experts;
  return is_decode ? Engine::kMma : Engine::kWgmma;
}

int stage_bytes_for(int num_stages, int ring_bytes) {
  return ring_bytes / num_stages / kStageAlignment * kStageAlignment;
}

int bytes_of(const TileRules& rules, TileSize tile) {
  const StageShape shape{
      .token_rows = token_rows_for(rules, tile.num_tokens), .atoms = tile.num_atoms, .k_split = 1};
  return shape.bytes(rules, tile.num_strips);
}

// A stage must hold `least_bytes`, one atom of the largest tile. If large ones cannot hold two of a typical
// tile, there may as well be more, unless tasks are dealt: then tiles are small.
int choose_num_stages(const TileRules& rules, const GemmLayout& gemm, int least_bytes, int typical_bytes,
                      int64_t weight_bytes, bool deals_tasks, int ring_bytes) {
  const bool holds_two =
      2 * (deals_tasks ? least_bytes : typical_bytes) <= stage_bytes_for(kNumLargeStages, ring_bytes);
  const bool takes_many =
      deals_tasks ? holds_two && rules.splits_k && weight_bytes <= kMaxSmallStageBytes : !holds_two;
  return takes_many || gemm.num_atoms == 1 ? kMaxStages : kNumLargeStages;
}

// Of a whole tile, beside a side buffer of this size.
bool leaves_two_stages(const TileRules& rules, int side_bytes, int group_tokens, const DeviceSpec& gpu) {
  const int ring_bytes = gpu.shared_bytes - kControlBytes - round_up(side_bytes, kStageAlignment);
  return bytes_of(rules, {kNumMathWarps, std::min(group_tokens, rules.warp_tokens), 1}) <=
         stage_bytes_for(2, ring_bytes);
}

// Stage and finish tasks each cost a hand-over between blocks, of about 3 microseconds. A tile that rounds
// its own tokens repeats others' work, but does so while its first weights are on their way. That pays only
// where a block has few tiles: in a linear layer, or with few pairs.
constexpr int kMaxRoundingPairs = 24;
constexpr int kMaxTileSegments = 128;

// The room for all of a tile's tokens, or nothing if tiles had better not round them.
std::optional<int> rounding_tile_bytes(const TileRules& rules, const LayerSpec& spec, int64_t num_tokens,
                                       const DeviceSpec& gpu) {
  if (spec.input_format == InputFormat::kNone || num_tokens > kMaxRoundingTileTokens) return std::nullopt;
  const int num_atoms = std::max(spec.layout.fc1.num_atoms, spec.layout.fc2.num_atoms);
  if (num_tokens * num_atoms * spec.layout.atom.k > kMaxTileSegments * kSegmentColumns) return std::nullopt;
  const int bytes = bytes_of(rules, {0, static_cast<int>(num_tokens), num_atoms});
  const bool fits = 3 * bytes <= gpu.shared_bytes - kControlBytes &&
                    leaves_two_stages(rules, bytes, static_cast<int>(num_tokens), gpu);
  return fits ? std::optional(bytes) : std::nullopt;
}

// Each addition rounds to 16 bits, so the error grows with top-k. What is saved is the sum's pass over
// the partial rows, which shows only beside a short FC2.
constexpr int kMaxAtomicTopK = 10;
constexpr int kMaxAtomicK = 1024;
constexpr int kMinAtomicPairs = 4096;

// The room for the RowTargets of a block's tiles, or nothing if FC2 had better not add to the output.
std::optional<int> row_target_bytes(const TileRules& rules, const ExpertLayout& layout, int64_t top_k,
                                    int group_tokens, const DeviceSpec& gpu) {
  const int bytes = kNumTaskSlots * group_tokens * int{sizeof(RowTarget)};
  const bool pays = top_k <= kMaxAtomicTopK && layout.intermediate <= kMaxAtomicK;
  return pays && leaves_two_stages(rules, bytes, group_tokens, gpu) ? std::optional(bytes) : std::nullopt;
}

constexpr int kFinishTaskSegments = 256;  // Smaller tasks were up to 5% slower at 4,096 tokens.

// A tile this wide runs at three quarters of the rate of the widest.
constexpr int kEfficientTokens = 64;

constexpr int full_group_tokens(const TileRules& rules) {
  return std::min(rules.max_tokens(), kFullTileTokens);
}

int64_t num_linear_tiles(const GemmLayout& gemm, int64_t num_tokens, int group_tokens, int tile_strips) {
  return ceil_div(num_tokens, group_tokens) * ceil_div(gemm.num_strips, tile_strips);
}

// Blocks share a linear layer's K if some would otherwise have no tile. Adding the parts up takes about
// two microseconds, so the strips must be long enough to repay it.
int choose_k_parts(const TileRules& rules, const GemmLayout& gemm, int64_t num_tokens, int num_blocks) {
  const int least_strip_bytes = rules.splits_k ? 256 * 1024 : 32 * 1024;
  if (gemm.num_atoms * rules.atom_bytes < least_strip_bytes) return 1;
  // Uncut, a tall matrix keeps many blocks busy, each with one warpgroup, whose time goes by its atoms.
  if (!rules.splits_k && gemm.num_strips >= num_blocks && gemm.num_atoms < 56) return 1;
  const int64_t num_tiles = num_linear_tiles(gemm, num_tokens, std::min(rules.warp_tokens, kEfficientTokens),
                                             rules.splits_k ? 1 : kNumMathWarps);
  return std::clamp(static_cast<int>(num_blocks / num_tiles), 1, kMaxKParts);
}

// Where tiles are still few, fewer tokens in each read less than fewer strips would.
int choose_group_tokens(const TileRules& rules, const GemmLayout& gemm, int64_t num_tokens, int num_blocks) {
  const auto num_tiles = [&](int tokens) {
    return num_linear_tiles(gemm, num_tokens, tokens, kNumMathWarps);
  };
  if (2 * num_tiles(kEfficientTokens / 2) <= num_blocks) return kEfficientTokens / 2;
  return num_tiles(kEfficientTokens) <= num_blocks ? std::min(rules.warp_tokens, kEfficientTokens)
                                                   : full_group_tokens(rules);
}

// An expert's weights are read once for each group. Tiles that split their tokens can take twice as many,
// for half the strips, which pays if most experts then need one group and not two.
int choose_expert_group_tokens(const TileRules& rules, int num_pairs, int num_experts) {
  const int expert_rows = ceil_div(num_pairs, num_experts), full = full_group_tokens(rules);
  return expert_rows > full && expert_rows <= rules.max_tokens() ? rules.max_tokens() : full;
}

// Half tiles are for more tokens than a warp can take, for rings that would hold under three stages, and for
// batches or matrices too small to give every block two whole tiles.
bool chooses_half_tiles(const TileRules& rules, const GemmLayout& gemm, int most_rows, int num_whole_tiles,
                        int num_blocks, int ring_bytes) {
  if (!rules.splits_tokens) return false;
  return most_rows > rules.warp_tokens || 3 * bytes_of(rules, {kNumMathWarps, most_rows, 1}) > ring_bytes ||
         (2 * most_rows > rules.warp_tokens &&
          (num_whole_tiles < 2 * num_blocks || 2 * gemm.num_strips <= kNumMathWarps));
}

int64_t expert_weight_bytes(const ExpertLayout& layout) {
  const int64_t num_atoms = int64_t{layout.fc1.num_strips} * layout.fc1.num_atoms +
                            int64_t{layout.fc2.num_strips} * layout.fc2.num_atoms;
  return num_atoms * layout.atom.bytes;
}

// What memory delivers while a block routes, or waits for the kernel before.
constexpr int64_t kPrefetchBytes = 4'000'000;

int choose_prefetch_bytes(const TileRules& rules, const LayerSpec& spec, int64_t top_k, int k_parts,
                          int num_blocks) {
  const ExpertLayout& layout = spec.layout;
  // Rounding and the first use of a tensor map each leave memory idle for as long again.
  const bool starts_slowly = spec.input_format != InputFormat::kNone || layout.borrows_matrix();
  const int64_t idle_bytes = kPrefetchBytes * (starts_slowly ? 2 : 1),
                all_bytes = expert_weight_bytes(layout);
  if (layout.borrows_matrix() && all_bytes <= idle_bytes)
    return 0;  // Asking row by row would only delay its copies.
  const int num_fetchers = layout.is_linear()
                               ? std::min(num_blocks, k_parts * layout.fc1.num_strips / rules.strip_multiple)
                               : num_blocks;
  return static_cast<int>(std::min(idle_bytes / top_k, all_bytes) / num_fetchers / kLineBytes * kLineBytes);
}

// The rows of a group, under even routing.
int typical_group_rows(int group_tokens, int num_pairs, int num_experts) {
  const int expert_rows = ceil_div(num_pairs, num_experts);
  return ceil_div(expert_rows, ceil_div(expert_rows, group_tokens));
}

PlanHints hints_for(Batch batch, const PlanOptions& options) {
  const auto found = std::ranges::find_if(options.hints, [&](const PlanHints& hints) {
    return hints.top_k == batch.top_k && hints.min_tokens <= batch.num_tokens &&
           batch.num_tokens <= hints.max_tokens;
  });
  return found == options.hints.end() ? PlanHints{} : *found;
}

// The workspace has room for one full tile's sums from each block.
int most_k_parts(const GemmLayout& gemm, int64_t num_tokens, int num_blocks) {
  const auto fitting =
      static_cast<int>(num_blocks / num_linear_tiles(gemm, num_tokens, kFullTileTokens, kNumMathWarps));
  return std::clamp(fitting, 1, std::min(gemm.num_atoms, kMaxKParts));
}

// The workspace has no counters for smaller groups of an expert's rows.
int nearest_group_tokens(const TileRules& rules, const ExpertLayout& layout, int wanted) {
  const int fewest = layout.is_linear() ? 2 * kOctetTokens : kFewestMaxTokens;
  return std::clamp(wanted, fewest, rules.max_tokens()) / kOctetTokens * kOctetTokens;
}

// Smaller tiles must not be too many for the kernel to number.
int nearest_tile_strips(const TileRules& rules, const GemmLayout& gemm, int num_pairs, int wanted_rows,
                        int most) {
  const int strips = std::clamp(wanted_rows / kStripRows, rules.strip_multiple, most) / rules.strip_multiple *
                     rules.strip_multiple;
  return int64_t{num_pairs} * ceil_div(gemm.num_strips, strips) <= kMaxQuotientValue ? strips : most;
}

}  // namespace

LaunchPlan plan_launch(const LayerSpec& spec, Batch batch, const DeviceSpec& gpu, const PlanOptions& options,
                       std::optional<int64_t> most_arrivals) {
  const ExpertLayout& layout = spec.layout;
  const PlanHints hints = hints_for(batch, options);
  const bool can_follow = hints.engine && has_engine(gpu.architecture, *hints.engine) &&
                          has_engine(layout.atom.packing, *hints.engine);
  const Engine engine =
      options.engine.value_or(can_follow ? *hints.engine : choose_engine(layout, batch, gpu));
  const TileRules rules = tile_rules(engine, layout.atom.packing);
  const auto num_blocks = static_cast<int>(options.max_sms.value_or(gpu.num_sms));

  const int64_t num_tokens = std::max<int64_t>(batch.num_tokens, 1);
  const int64_t most_tokens = most_arrivals.value_or(num_tokens);
  const int64_t capacity = std::min(most_tokens, max_chunk_tokens(spec, batch.top_k));
  const int64_t num_chunks = ceil_div(most_tokens, capacity);
  const auto chunk_tokens = static_cast<int>(ceil_div(most_tokens, num_chunks));
  // Ranks with like batches and even routing each get as many pairs as they send.
  const auto num_pairs = static_cast<int>(std::min<int64_t>(num_tokens, chunk_tokens) * batch.top_k);
  const bool is_small = !most_arrivals && chunk_tokens == num_tokens && num_pairs <= kMaxBlockSortPairs;
  const Sorting sorting = layout.is_linear() ? Sorting::kNone
                          : is_small         ? Sorting::kInEveryBlock
                                             : Sorting::kByTasks;

  const int64_t weight_bytes = std::min(num_pairs, layout.num_experts) * expert_weight_bytes(layout);
  const bool is_one_wave = layout.is_linear() && num_tokens <= 2 * kOctetTokens &&
                           layout.fc1.num_strips <= kNumMathWarps * num_blocks;
  const bool deals_tasks =
      is_small && hints.deals_tasks.value_or(weight_bytes <= kMaxDealtBytes || is_one_wave);
  const int k_parts =
      !layout.is_linear()
          ? 1
          : std::clamp(hints.k_parts.value_or(choose_k_parts(rules, layout.fc1, num_tokens, num_blocks)), 1,
                       most_k_parts(layout.fc1, num_tokens, num_blocks));

  const std::optional<int> tile_token_bytes =
      is_small && k_parts == 1 && hints.rounds_in_tiles.value_or(num_pairs <= kMaxRoundingPairs)
          ? rounding_tile_bytes(rules, spec, num_tokens, gpu)
          : std::nullopt;
  const bool rounds_in_tiles = tile_token_bytes.has_value();
  const int group_tokens = rounds_in_tiles     ? chunk_tokens
                           : hints.tile_tokens ? nearest_group_tokens(rules, layout, *hints.tile_tokens)
                           : layout.is_linear()
                               ? choose_group_tokens(rules, layout.fc1, num_tokens, num_blocks / k_parts)
                               : choose_expert_group_tokens(rules, num_pairs, layout.num_experts);
  const int group_rows = typical_group_rows(group_tokens, num_pairs, layout.num_experts);
  const std::optional<int> target_bytes =
      !options.deterministic && sorting == Sorting::kByTasks && num_pairs >= kMinAtomicPairs
          ? row_target_bytes(rules, layout, batch.top_k, group_tokens, gpu)
          : std::nullopt;
  const int side_bytes = target_bytes.value_or(tile_token_bytes.value_or(0));
  const int ring_offset = kControlBytes + round_up(side_bytes, kStageAlignment);
  const int ring_bytes = gpu.shared_bytes - ring_offset;
  const int most_rows = std::min(group_tokens, chunk_tokens * static_cast<int>(batch.top_k));
  const int num_whole_tiles =
      ceil_div(num_pairs, group_rows) * k_parts * ceil_div(layout.fc1.num_strips, kNumMathWarps);
  const bool halves_tiles =
      chooses_half_tiles(rules, layout.fc1, most_rows, num_whole_tiles, num_blocks, ring_bytes);
  const int tile_strips = kNumMathWarps / (halves_tiles ? 2 : 1);
  const int fc1_tile_strips =
      hints.tile_rows ? nearest_tile_strips(rules, layout.fc1, num_pairs, *hints.tile_rows, tile_strips)
                      : tile_strips;
  const auto atom_bytes = [&](int rows) {
    return bytes_of(rules, {layout.is_linear() ? fc1_tile_strips : tile_strips, rows, 1});
  };
  int num_stages = std::clamp(
      hints.stages.value_or(choose_num_stages(rules, layout.fc1, atom_bytes(most_rows),
                                              atom_bytes(group_rows), weight_bytes, deals_tasks, ring_bytes)),
      2, kMaxStages);
  while (stage_bytes_for(num_stages, ring_bytes) < atom_bytes(most_rows)) --num_stages;

  // Short items are over sooner, and long ones take less work.
  const auto rounded_items = [&](int width) {
    const int segments = ceil_div(width, kSegmentColumns);
    const int num_warps = kNumMathWarps * (rounds_in_tiles ? 1 : num_blocks);
    const int item_segments = std::clamp(
        ceil_div(num_pairs / static_cast<int>(batch.top_k) * segments, num_warps), 1, kBatchSegments);
    return spec.input_format == InputFormat::kFp8Channel ? 1 : ceil_div(segments, item_segments);
  };
  const int sum_columns = !layout.is_linear() || k_parts > 1 ? layout.output_columns() : 0;
  const bool has_finish = !layout.is_linear() && spec.input_format != InputFormat::kNone && !rounds_in_tiles;
  const int group_segments = group_rows * ceil_div(layout.intermediate, kSegmentColumns);

  return {.engine = engine,
          .sorting = sorting,
          .deals_tasks = deals_tasks,
          .stages_rows = stages_rows(spec),
          .rounds_in_tiles = rounds_in_tiles,
          .adds_atomically = target_bytes.has_value(),
          .num_blocks = num_blocks,
          .ring_offset = ring_offset,
          .num_stages = num_stages,
          .stage_bytes = stage_bytes_for(num_stages, ring_bytes),
          .chunk_tokens = chunk_tokens,
          .prefetch_bytes = choose_prefetch_bytes(rules, spec, batch.top_k, k_parts, num_blocks),
          .group_tokens = group_tokens,
          .fc1_tile_strips = fc1_tile_strips,
          .fc2_tile_strips = tile_strips,
          .k_parts = k_parts,
          .group_finish_tasks = has_finish ? ceil_div(group_segments, kFinishTaskSegments) : 0,
          .row_items = {.stage = rounded_items(layout.hidden),
                        .finish = rounded_items(layout.intermediate),
                        .sum = ceil_div(sum_columns, most_arrivals ? kBatchColumns : kSegmentColumns)},
          .workspace = lay_out_workspace(spec, {capacity, batch.top_k}, num_blocks)};
}

Plan summarize(const LaunchPlan& plan, const LayerSpec& spec, Batch batch) {
  const ExpertLayout& layout = spec.layout;
  const TileRules rules = tile_rules(plan.engine, layout.atom.packing);
  const auto num_pairs =
      static_cast<int>(std::min<int64_t>(batch.num_tokens, plan.chunk_tokens) * batch.top_k);
  const int group_rows = typical_group_rows(plan.group_tokens, num_pairs, layout.num_experts);
  const int group_tiles = tiles_per_group(rules, plan.num_blocks, layout.fc1.num_strips, plan.fc1_tile_strips,
                                          ceil_div(num_pairs, group_rows) * plan.k_parts);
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
