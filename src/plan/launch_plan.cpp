// Makes a plan that can run of the hints, and otherwise of the planner's own choices.
#include "plan/launch_plan.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "common/integers.h"
#include "plan/choices.h"
#include "plan/devices.h"
#include "plan/schedule.h"
#include "plan/task.h"

namespace moesaic {
namespace {

// On Hopper, mma and wgmma give the same sums of 16-bit operands, but mma only emulates FP8 ones. wgmma_wide
// gives wgmma's, and adds a bias with one more rounding.
Engine invariant_engine(const ExpertLayout& layout, Engine wanted, const DeviceSpec& gpu) {
  if (has_engine(gpu.architecture, Engine::kTcgen05) && has_engine(layout.atom.packing, Engine::kTcgen05))
    return Engine::kTcgen05;
  if (!has_engine(gpu.architecture, Engine::kWgmma)) return choose_engine(layout, {1, 1}, gpu);
  const bool has_biases = layout.fc1.biases_offset != 0 || layout.fc2.biases_offset != 0;
  const bool is_alike =
      wanted == Engine::kWgmmaWide ? !has_biases : traits_of(layout.atom.packing).operand != Operand::kE4m3;
  return is_alike ? wanted : Engine::kWgmma;
}

Engine engine_for(const ExpertLayout& layout, Batch batch, const DeviceSpec& gpu, const PlanOptions& options,
                  std::optional<Engine> hint) {
  if (options.engine) return *options.engine;
  const bool can_follow =
      hint && has_engine(gpu.architecture, *hint) && has_engine(layout.atom.packing, *hint);
  const Engine wanted = can_follow ? *hint : choose_engine(layout, batch, gpu);
  return options.batch_invariant ? invariant_engine(layout, wanted, gpu) : wanted;
}

Work work_of(const LaunchPlan& plan, const LayerSpec& spec, Batch batch) {
  return {
      .spec = spec,
      .rules = plan.rules(spec.layout.atom.packing),
      .num_blocks = plan.num_blocks,
      .num_tokens = batch.num_tokens,
      .top_k = static_cast<int>(batch.top_k),
      .num_pairs = static_cast<int>(std::min<int64_t>(batch.num_tokens, plan.chunk_tokens) * batch.top_k)};
}

// The workspace has room for one full tile's sums from each block.
int nearest_k_parts(const Work& work, int wanted) {
  if (!work.spec.layout.is_linear()) return 1;
  const auto fitting = static_cast<int>(work.num_blocks / work.num_linear_tiles(kFullTileTokens));
  return std::max(std::min({wanted, fitting, work.spec.layout.fc1.num_atoms, kMaxKParts}), 1);
}

// The workspace has no counters for smaller row tiles of an expert's rows, and the kernel cannot number all
// the narrowest tiles of a huge linear layer.
int nearest_row_tile_tokens(const Work& work, int wanted) {
  constexpr int kNarrowest = 2 * kOctetTokens;
  if (work.rules.has_tokens_as_rows) return wanted > kWarpgroupTokens ? kFullTileTokens : kWarpgroupTokens;
  const bool may_be_narrowest =
      work.spec.layout.is_linear() && work.num_linear_tiles(kNarrowest) <= kMaxQuotientValue;
  const int fewest = may_be_narrowest ? kNarrowest : kFewestMaxTokens;
  return std::clamp(wanted, fewest, work.rules.max_tokens()) / kOctetTokens * kOctetTokens;
}

// Smaller tiles must not be too many for the kernel to number.
int nearest_tile_strips(const Work& work, int most_pairs, int wanted, int most) {
  const int multiple = work.rules.strip_multiple;
  int strips = std::clamp(wanted, multiple, most) / multiple * multiple;
  if (work.rules.has_tokens_as_rows) strips = static_cast<int>(std::bit_floor<unsigned>(strips));
  return int64_t{most_pairs} * ceil_div(work.spec.layout.fc1.num_strips, strips) <= kMaxQuotientValue ? strips
                                                                                                      : most;
}

// Of a whole tile, beside a side buffer of this size.
bool leaves_two_stages(const TileRules& rules, int side_bytes, int row_tile_tokens, const DeviceSpec& gpu) {
  const int ring_bytes = gpu.shared_bytes - kControlBytes - round_up(side_bytes, kStageAlignment);
  return bytes_of(rules, {kMaxTileStrips, std::min(row_tile_tokens, rules.warp_tokens), 1}) <=
         stage_bytes_for(2, ring_bytes);
}

// The room for all of a tile's tokens, or nothing if tiles cannot round them.
std::optional<int> rounding_tile_bytes(const Work& work, const DeviceSpec& gpu) {
  constexpr int64_t kMaxTileSegments = 256;
  const ExpertLayout& layout = work.spec.layout;
  if (work.spec.input_format == InputFormat::kNone || work.rules.has_tokens_as_rows ||
      work.num_tokens > kMaxRoundingTileTokens)
    return std::nullopt;
  const auto num_tokens = static_cast<int>(work.num_tokens);
  const int num_atoms = std::max(layout.fc1.num_atoms, layout.fc2.num_atoms);
  if (work.num_tokens * num_atoms * layout.atom.k > kMaxTileSegments * kSegmentColumns) return std::nullopt;
  const int bytes = bytes_of(work.rules, {0, num_tokens, num_atoms});
  const bool fits =
      3 * bytes <= gpu.shared_bytes - kControlBytes && leaves_two_stages(work.rules, bytes, num_tokens, gpu);
  return fits ? std::optional(bytes) : std::nullopt;
}

// The room for the RowTargets of a block's tiles, or nothing if there is none.
std::optional<int> row_target_bytes(const TileRules& rules, int row_tile_tokens, const DeviceSpec& gpu) {
  const int bytes = kNumTaskSlots * row_tile_tokens * int{sizeof(RowTarget)};
  return leaves_two_stages(rules, bytes, row_tile_tokens, gpu) ? std::optional(bytes) : std::nullopt;
}

// The room for an FC1 tile's results, or nothing if it cannot round them. A tile of all the strips holds one
// whole block of any format, unless a scale spans the row.
std::optional<int> result_bytes(const Work& work, const LaunchPlan& plan, const DeviceSpec& gpu) {
  const InputFormat format = work.spec.input_format;
  if (!work.rules.may_round_in_epilogue || work.spec.layout.kind != LayerKind::kGatedExperts ||
      format == InputFormat::kFp8Channel)
    return std::nullopt;
  if (work.rules.has_tokens_as_rows) return 0;  // They stay in registers.
  const int bytes = round_up(plan.row_tile_tokens * kResultRowFloats * int{sizeof(float)}, kStageAlignment);
  const int stage_bytes = stage_bytes_for(3, gpu.shared_bytes - kControlBytes - bytes);
  const bool fits = plan.row_tile_tokens <= work.rules.warp_tokens &&
                    bytes_of(work.rules, {kMaxTileStrips, plan.row_tile_tokens, 1}) <= stage_bytes;
  return fits ? std::optional(bytes) : std::nullopt;
}

void plan_tiles(const Work& work, const PlanHints& hints, int ring_bytes, LaunchPlan& plan) {
  const int most_pairs = plan.chunk_tokens * work.top_k;
  plan.fc2_tile_strips =
      choose_tile_strips(work, plan, std::min(plan.row_tile_tokens, most_pairs), ring_bytes);
  const int fc1_strips = hints.tile_rows ? *hints.tile_rows / kStripRows : choose_fc1_tile_strips(work, plan);
  plan.fc1_tile_strips = nearest_tile_strips(work, most_pairs, fc1_strips, plan.fc2_tile_strips);
}

// A stage holds at least one atom of the largest tile.
void plan_ring(const Work& work, const PlanHints& hints, int ring_bytes, LaunchPlan& plan) {
  const int most_rows = std::min(plan.row_tile_tokens, plan.chunk_tokens * work.top_k);
  const int most_strips = work.spec.layout.is_linear() ? plan.fc1_tile_strips : plan.fc2_tile_strips;
  const int least_bytes = bytes_of(work.rules, {most_strips, most_rows, 1});
  plan.num_stages =
      std::clamp(hints.stages.value_or(choose_num_stages(work, plan, most_rows, ring_bytes)), 2, kMaxStages);
  while (stage_bytes_for(plan.num_stages, ring_bytes) < least_bytes) --plan.num_stages;
  plan.stage_bytes = stage_bytes_for(plan.num_stages, ring_bytes);
}

WeightBox box_for(const TileRules& rules, TileSize tile, const LaunchPlan& plan) {
  if (rules.has_weights_by_descriptor && !is_row_major(rules.packing)) return {tile.num_strips, 1};
  // A box starts on a line, and comes after the tokens.
  if (is_before_hopper(plan.architecture) || is_row_major(rules.packing) ||
      rules.min_token_rows * token_bytes(rules.operand) % kLineBytes != 0 ||
      2 * tile.num_strips <= kMaxTileStrips || tile.num_atoms == 0)
    return {};
  const int atoms = stage_shape(rules, tile, plan.stage_bytes, rules.splits_k && plan.warps_share_k).atoms;
  return atoms < tile.num_atoms && atoms * rules.atom_bytes <= kMaxBoxStripBytes
             ? WeightBox{tile.num_strips, atoms}
             : WeightBox{};
}

// Cuts up the tasks that are not tiles.
void plan_items(const Work& work, bool is_expert_parallel, LaunchPlan& plan) {
  const ExpertLayout& layout = work.spec.layout;
  const bool quantizes_hidden = !layout.is_linear() && work.spec.input_format != InputFormat::kNone &&
                                !plan.rounds_in_tiles && !plan.rounds_in_epilogue;
  const int sum_columns = !layout.is_linear() || plan.k_parts > 1 ? layout.output_columns() : 0;
  plan.row_tile_quantize_tasks = quantizes_hidden ? choose_quantize_tasks(work, plan) : 0;
  plan.row_items = {.input = choose_rounded_items(work, plan, layout.hidden),
                    .hidden = choose_rounded_items(work, plan, layout.intermediate),
                    .sum = ceil_div(sum_columns, is_expert_parallel ? kBatchColumns
                                                                    : sum_segments(work.rules.math_warps) *
                                                                          kSegmentColumns)};
}

}  // namespace

PlanHints hints_for(Batch batch, const PlanOptions& options) {
  const auto found = std::ranges::find_if(options.hints, [&](const PlanHints& hints) {
    return hints.top_k == batch.top_k && hints.min_tokens <= batch.num_tokens &&
           batch.num_tokens <= hints.max_tokens;
  });
  return found == options.hints.end() ? PlanHints{} : *found;
}

CallTraits traits_of(const LayerCall& call, const LayerSpec& spec) {
  return {.has_tokens_in_vectors = is_in_vectors(call.x, spec.layout.hidden),
          .has_separate_rows = call.x.row_stride >= spec.layout.hidden,
          .has_quantized_tokens = call.has_quantized_tokens(),
          // It is cleared before x has been read.
          .can_add_to_out = is_in_vectors(call.out, spec.layout.output_columns()) &&
                            call.out.data != call.x.data && call.topk_weights.data != nullptr &&
                            call.shared_results.data == nullptr,
          .num_blocks = call.num_blocks};
}

LaunchPlan plan_launch(const LayerSpec& spec, Batch batch, const DeviceSpec& gpu, const PlanOptions& options,
                       const CallTraits& call) {
  const std::optional<int64_t> most_arrivals = call.most_arrivals;
  const ExpertLayout& layout = spec.layout;
  // Hints are timed on a rank's own batch, and not on what arrives from others.
  const PlanHints hints = most_arrivals ? PlanHints{} : hints_for(batch, options);
  LaunchPlan plan{};
  plan.architecture = gpu.architecture;
  plan.engine = engine_for(layout, batch, gpu, options, hints.engine);
  plan.is_batch_invariant = options.batch_invariant;
  plan.num_blocks =
      call.num_blocks > 0 ? call.num_blocks : static_cast<int>(options.max_sms.value_or(gpu.num_sms));
  plan.quantizes_each_row =
      quantizes_each_row(spec) && !call.has_quantized_tokens;  // Those have one rounding.

  const int64_t num_tokens = std::max<int64_t>(batch.num_tokens, 1);
  const int64_t most_tokens = most_arrivals.value_or(num_tokens);
  const int64_t capacity = std::min(most_tokens, max_chunk_tokens(spec, batch.top_k));
  plan.chunk_tokens = static_cast<int>(ceil_div(most_tokens, ceil_div(most_tokens, capacity)));
  plan.workspace = lay_out_workspace(spec, {capacity, batch.top_k}, plan.num_blocks);

  // Ranks with like batches and even routing each get as many pairs as they send.
  const Work work = work_of(plan, spec, {num_tokens, batch.top_k});
  const bool is_small =
      !most_arrivals && plan.chunk_tokens == num_tokens && work.num_pairs <= kMaxBlockSortPairs;
  plan.sorting = layout.is_linear() ? Sorting::kNone : is_small ? Sorting::kInEveryBlock : Sorting::kByTasks;
  plan.k_parts =
      options.batch_invariant ? 1 : nearest_k_parts(work, hints.k_parts.value_or(choose_k_parts(work)));

  std::optional<int> side_bytes;
  if (is_small && plan.k_parts == 1 && hints.rounds_in_tiles.value_or(chooses_to_round_in_tiles(work)))
    side_bytes = rounding_tile_bytes(work, gpu);
  plan.rounds_in_tiles = side_bytes.has_value();
  const bool is_operand = spec.input_format == InputFormat::kNone && call.has_tokens_in_vectors &&
                          (spec.dtype == DType::kFp16) == (work.rules.operand == Operand::kFp16);
  plan.quantizes_input = !plan.rounds_in_tiles && !is_operand;
  plan.deals_tasks = is_small && hints.deals_tasks.value_or(chooses_to_deal(work, plan));
  plan.row_tile_tokens =
      plan.rounds_in_tiles
          ? plan.chunk_tokens
          : nearest_row_tile_tokens(work, hints.tile_tokens.value_or(choose_row_tile_tokens(work, plan)));
  if (!options.deterministic && call.can_add_to_out && plan.sorting == Sorting::kByTasks &&
      chooses_to_add_atomically(work, plan)) {
    side_bytes = row_target_bytes(work.rules, plan.row_tile_tokens, gpu);
    plan.adds_atomically = side_bytes.has_value();
  }
  const auto ring_bytes = [&] {
    return gpu.shared_bytes - kControlBytes - round_up(side_bytes.value_or(0), kStageAlignment);
  };
  plan_tiles(work, hints, ring_bytes(), plan);
  if (!side_bytes && plan.fc1_tile_strips == kMaxTileStrips && chooses_to_round_in_epilogue(work, plan)) {
    side_bytes = result_bytes(work, plan, gpu);
    plan.rounds_in_epilogue = side_bytes.has_value();
  }
  plan.ring_offset = gpu.shared_bytes - ring_bytes();
  // Other chunks' tiles, and experts', vary in their rows.
  const bool has_one_shape = layout.is_linear() && plan.chunk_tokens == num_tokens && !plan.rounds_in_tiles;
  plan.copies_tokens_in_bulk =
      work.rules.has_tokens_as_rows || (chooses_to_copy_in_bulk(work, plan) && has_one_shape &&
                                        (plan.quantizes_input || call.has_separate_rows));
  // Experts that are held to wgmma add up K in one order, whatever the batch.
  plan.warps_share_k =
      !options.batch_invariant && (work.rules.splits_k || layout.is_linear() || !options.engine);

  plan_ring(work, hints, ring_bytes(), plan);
  const TileSize fc1_tile = work.typical_fc1_tile(plan),
                 fc2_tile{plan.fc2_tile_strips, fc1_tile.num_tokens, layout.fc2.num_atoms};
  plan.weight_boxes = {box_for(work.rules, fc1_tile, plan), box_for(work.rules, fc2_tile, plan)};
  plan_items(work, most_arrivals.has_value(), plan);
  plan.band_row_tiles = choose_band_row_tiles(work, plan);
  const bool may_round_late = work.rules.has_tokens_as_rows && has_one_shape && plan.k_parts == 1 &&
                              !plan.deals_tasks && plan.band_row_tiles * plan.row_tile_tokens < num_tokens;
  plan.late_input_tasks = may_round_late ? plan.num_blocks : 0;
  plan.prefetch_bytes = choose_prefetch_bytes(work, plan);
  return plan;
}

Plan summarize(const LaunchPlan& plan, const LayerSpec& spec, Batch batch) {
  const ExpertLayout& layout = spec.layout;
  const Work work = work_of(plan, spec, batch);
  const TileSize tile = work.typical_fc1_tile(plan);
  return {.engine = plan.engine,
          .tile = {.weight_rows = tile.num_strips * kStripRows,
                   .tokens = round_up(tile.num_tokens, kOctetTokens),
                   .k = stage_shape(work.rules, tile, plan.stage_bytes, plan.warps_share_k).atoms *
                        layout.atom.k},
          .stages = plan.num_stages,
          .shared_bytes = plan.shared_bytes(),
          .num_blocks = plan.num_blocks,
          .workspace_bytes = plan.workspace.bytes};
}

}  // namespace moesaic
