// The thresholds here were measured on an H100 or an H200, on the benchmark's shapes. The rules for
// block_scaled and tcgen05 follow from sizes alone: no Blackwell has timed them.
#include "plan/choices.h"

#include <algorithm>

#include "common/integers.h"
#include "plan/devices.h"
#include "plan/schedule.h"
#include "plan/task.h"

namespace moesaic {
namespace {

// A tile this wide runs at three quarters of the rate of the widest.
constexpr int kEfficientTokens = 64;

constexpr int kNarrowTokens = 2 * kOctetTokens;

// Whether narrow tiles of at most two strips cover a linear layer in one wave.
bool has_few_strips(const ExpertLayout& layout, int64_t num_tokens, int num_blocks) {
  return ceil_div(num_tokens, kNarrowTokens) * layout.fc1.num_strips <= 2 * num_blocks;
}

// A small batch with 16-bit inputs is bound by memory or by decoding under either engine, and mma has the
// finer tiles. Rounded inputs would have mma decode weights that tcgen05 takes as they are.
bool gains_from_tcgen05(const ExpertLayout& layout, Batch batch) {
  if (takes_rounded_inputs(layout.atom.packing)) return true;
  if (layout.is_linear()) return batch.num_tokens > 3 * kNarrowTokens;
  return batch.num_tokens > kNarrowTokens &&
         batch.num_tokens * batch.top_k > int64_t{kNarrowTokens} * layout.num_experts;
}

// The most that a launch reads.
int64_t weight_bytes(const Work& work) {
  return std::min(work.num_pairs, work.spec.layout.num_experts) * expert_weight_bytes(work.spec.layout);
}

// With two warps to a scheduler, little hides what each stage costs. So it should hold two atoms, even of a
// tile that has rather more tokens than most.
int choose_paired_stages(const Work& work, const LaunchPlan& plan, int ring_bytes) {
  const int num_rows = std::min(work.typical_rows(plan.row_tile_tokens) * 5 / 4, plan.row_tile_tokens);
  const int bytes = bytes_of(work.rules, {plan.fc2_tile_strips, num_rows, 2});
  for (const int num_stages : {4, 3, 2}) {
    if (bytes <= stage_bytes_for(num_stages, ring_bytes)) return num_stages;
  }
  return 4;
}

}  // namespace

int64_t expert_weight_bytes(const ExpertLayout& layout) {
  const int64_t num_atoms = int64_t{layout.fc1.num_strips} * layout.fc1.num_atoms +
                            int64_t{layout.fc2.num_strips} * layout.fc2.num_atoms;
  return num_atoms * layout.atom.bytes;
}

TileSize Work::typical_fc1_tile(const LaunchPlan& plan) const {
  const GemmLayout& gemm = spec.layout.fc1;
  const int num_rows = typical_rows(plan.row_tile_tokens), num_atoms = ceil_div(gemm.num_atoms, plan.k_parts);
  if (rules.has_tokens_as_rows) return {plan.fc1_tile_strips, token_rows_for(rules, num_rows), num_atoms};
  if (plan.rounds_in_epilogue) return {std::min(plan.fc1_tile_strips, gemm.num_strips), num_rows, num_atoms};
  const int num_tiles = tiles_per_row_tile(rules, num_blocks, gemm.num_strips, plan.fc1_tile_strips,
                                           ceil_div(num_pairs, num_rows) * plan.k_parts);
  return {.num_strips = round_up(ceil_div(gemm.num_strips, num_tiles), rules.strip_multiple),
          .num_tokens = num_rows,
          .num_atoms = num_atoms};
}

// Up to about ten tokens an expert, wgmma's fixed cost for each instruction outweighs its rate. With few
// tokens in all, mma also has the finer tiles. Its FP8 form is emulated on Hopper.
Engine choose_engine(const ExpertLayout& layout, Batch batch, const DeviceSpec& gpu) {
  const Packing packing = layout.atom.packing;
  if (has_engine(gpu.architecture, Engine::kBlockScaled) && has_engine(packing, Engine::kBlockScaled))
    return Engine::kBlockScaled;
  if (has_engine(gpu.architecture, Engine::kTcgen05) && has_engine(packing, Engine::kTcgen05) &&
      gains_from_tcgen05(layout, batch))
    return Engine::kTcgen05;
  if (!has_engine(gpu.architecture, Engine::kWgmma)) return Engine::kMma;
  const bool is_fp8 = traits_of(packing).operand == Operand::kE4m3,
             may_be_wide = has_engine(packing, Engine::kWgmmaWide);
  const int64_t num_tokens = batch.num_tokens, num_pairs = num_tokens * batch.top_k;
  if (!layout.is_linear()) {
    if (may_be_wide && num_pairs >= int64_t{kWarpgroupTokens} * layout.num_experts) return Engine::kWgmmaWide;
    const bool is_decode = num_tokens <= kOctetTokens || num_pairs <= int64_t{10} * layout.num_experts;
    return is_decode && !is_fp8 ? Engine::kMma : Engine::kWgmma;
  }
  // A matrix this tall needs no fine tiles. These packings then gain 4%, where MXFP8's loses.
  const bool is_tall = layout.fc1.num_strips > 8 * gpu.num_sms;
  const bool gains = is_fp8 || packing == Packing::kNvfp4 || packing == Packing::kMxfp4 ||
                     packing == Packing::kInt4 || packing == Packing::kInt4By32;
  if (may_be_wide && num_tokens > (is_tall ? kWarpgroupTokens : kNarrowTokens)) return Engine::kWgmmaWide;
  const bool is_decode = num_tokens <= (is_fp8 ? kOctetTokens : kNarrowTokens);
  const bool is_short = is_fp8 ? num_tokens <= kNarrowTokens && 2 * layout.fc1.num_strips <= gpu.num_sms
                               : has_few_strips(layout, num_tokens, gpu.num_sms);
  return (is_decode && !(is_tall && gains)) || is_short ? Engine::kMma : Engine::kWgmma;
}

// Blocks share a linear layer's K if some would otherwise have no tile. Adding the parts up takes over
// two microseconds, so the strips must be long enough to repay it.
int choose_k_parts(const Work& work) {
  const TileRules& rules = work.rules;
  const GemmLayout& gemm = work.spec.layout.fc1;
  const int least_strip_bytes = rules.splits_k ? 256 * 1024 : 32 * 1024;
  if (gemm.num_atoms * rules.atom_bytes < least_strip_bytes) return 1;
  // Up to this K, short tiles whose warpgroups share it do better, unless even those are few.
  const int short_tokens = rules.has_tokens_as_rows ? 2 * kNarrowTokens : kNarrowTokens;
  if (!rules.splits_k && gemm.k <= 4096 &&
      kMaxKParts * work.num_linear_tiles(short_tokens, kWarpgroupStrips) > work.num_blocks)
    return 1;
  const int64_t num_tiles = work.num_linear_tiles(std::min(rules.warp_tokens, kEfficientTokens),
                                                  rules.splits_k ? 1 : kMaxTileStrips);
  return std::clamp(static_cast<int>(work.num_blocks / num_tiles), 1, kMaxKParts);
}

// Claims even out the blocks' speeds, but in a short launch a block claims several tasks before it has
// finished one. Dealing then saves 2 to 4 microseconds, and in a long launch it costs 5%.
bool chooses_to_deal(const Work& work, const LaunchPlan& plan) {
  constexpr int64_t kMaxExpertBytes = 64'000'000, kMaxLinearBytes = 100'000'000;
  if (!work.spec.layout.is_linear()) return weight_bytes(work) <= kMaxExpertBytes;
  if (weight_bytes(work) > kMaxLinearBytes) return work.num_linear_tiles(kEfficientTokens) <= work.num_blocks;
  const bool has_waits = plan.k_parts > 1 || plan.quantizes_input;
  return !has_waits || work.num_tokens < kEfficientTokens;
}

// Quantize tasks each cost a hand-over between blocks, of about 3 microseconds. A tile that rounds
// its own tokens repeats others' work, but does so while its first weights are on their way. That pays only
// where a block has few tiles: in a linear layer, or with few pairs.
bool chooses_to_round_in_tiles(const Work& work) { return work.num_pairs <= 24; }

// In a strip engine the results take room from the ring, which a tile of many tokens needs for its stages.
// Such tiles cannot be cut to suit the grid either, so there must be plenty.
bool chooses_to_round_in_epilogue(const Work& work, const LaunchPlan& plan) {
  if (work.rules.has_tokens_as_rows) return true;
  const int num_rows = work.typical_rows(plan.row_tile_tokens);
  const int num_tiles =
      ceil_div(work.num_pairs, num_rows) * ceil_div(work.spec.layout.fc1.num_strips, kMaxTileStrips);
  const int fewest_rows = decodes_to_fp8(work.rules.packing) ? kNarrowTokens + 1 : 1;
  return fewest_rows <= num_rows && num_rows <= kEfficientTokens && num_tiles >= 2 * work.num_blocks;
}

// A bulk copy has a fixed cost, which a stage of few tokens does not repay.
bool chooses_to_copy_in_bulk(const Work& work, const LaunchPlan& plan) {
  return work.rules.may_copy_tokens_in_bulk && work.typical_rows(plan.row_tile_tokens) >= 48;
}

// Each addition rounds to 16 bits, so the error grows with top-k. What is saved is the sum's pass over
// the partial rows, which shows only beside a short FC2. Before Hopper there is no such addition of BF16.
bool chooses_to_add_atomically(const Work& work, const LaunchPlan& plan) {
  return !is_before_hopper(plan.architecture) && !work.rules.has_tokens_as_rows && work.num_pairs >= 4096 &&
         work.top_k <= 10 && work.spec.layout.intermediate <= 1024;
}

int choose_row_tile_tokens(const Work& work, const LaunchPlan& plan) {
  const TileRules& rules = work.rules;
  const int full = std::min(rules.max_tokens(), kFullTileTokens);
  if (work.spec.layout.is_linear()) {
    const int num_parts = plan.k_parts;
    if (rules.has_tokens_as_rows) {  // A square tile reads least.
      return 2 * work.num_linear_tiles(full, kMaxTileStrips / 2) * num_parts > work.num_blocks
                 ? full
                 : kWarpgroupTokens;
    }
    if (plan.engine == Engine::kMma &&
        has_few_strips(work.spec.layout, work.num_tokens, work.num_blocks / num_parts))
      return kNarrowTokens;
    // Where tiles are still few, fewer tokens in each read less than fewer strips would.
    const int num_blocks = work.num_blocks / plan.k_parts;
    if (2 * work.num_linear_tiles(kEfficientTokens / 2) <= num_blocks) return kEfficientTokens / 2;
    return work.num_linear_tiles(kEfficientTokens) <= num_blocks
               ? std::min(rules.warp_tokens, kEfficientTokens)
               : full;
  }
  // An expert's weights are read once for each row tile. Tiles that split their tokens can take twice as
  // many, for half the strips, which pays if most experts then need one row tile and not two.
  const int expert_rows = ceil_div(work.num_pairs, work.spec.layout.num_experts);
  return expert_rows > full && expert_rows <= rules.max_tokens() ? rules.max_tokens() : full;
}

// Half tiles are for more tokens than a warp can take, for rings that would hold under three stages, and for
// batches or matrices too small to give every block two whole tiles.
int choose_tile_strips(const Work& work, const LaunchPlan& plan, int most_rows, int ring_bytes) {
  const TileRules& rules = work.rules;
  if (!rules.splits_tokens) return kMaxTileStrips;
  const int num_strips = work.spec.layout.fc1.num_strips;
  const int num_tiles = ceil_div(work.num_pairs, work.typical_rows(plan.row_tile_tokens)) * plan.k_parts *
                        ceil_div(num_strips, kMaxTileStrips);
  const bool has_few_tiles = num_tiles < 2 * work.num_blocks || 2 * num_strips <= kMaxTileStrips;
  const bool halves = most_rows > rules.warp_tokens ||
                      3 * bytes_of(rules, {kMaxTileStrips, most_rows, 1}) > ring_bytes ||
                      (2 * most_rows > rules.warp_tokens && has_few_tiles);
  return kMaxTileStrips / (halves ? 2 : 1);
}

// Where experts have few tokens, memory sets the pace, and smaller tiles keep FC2 from waiting for a late
// one.
int choose_fc1_tile_strips(const Work& work, const LaunchPlan& plan) {
  const ExpertLayout& layout = work.spec.layout;
  if (layout.is_linear() && work.rules.has_tokens_as_rows) {
    int strips = kMaxTileStrips;
    while (strips > 2 &&
           work.num_linear_tiles(plan.row_tile_tokens, strips / 2) * plan.k_parts <= work.num_blocks)
      strips /= 2;
    return strips;
  }
  if (layout.is_linear() || work.rules.has_tokens_as_rows || decodes_to_fp8(layout.atom.packing) ||
      work.num_pairs > 6 * layout.num_experts)
    return plan.fc2_tile_strips;
  constexpr int kHalf = kMaxTileStrips / 2;
  const int num_tiles = std::min(work.num_pairs, layout.num_experts) * ceil_div(layout.fc1.num_strips, kHalf);
  if (work.rules.warp_strips > 1 && num_tiles > 7 * work.num_blocks) return plan.fc2_tile_strips;
  return work.rules.splits_k && !plan.deals_tasks && 2 * num_tiles < 5 * work.num_blocks ? kHalf / 2 : kHalf;
}

// Small stages let the math start and end sooner, and large ones take less work for each byte.
int choose_num_stages(const Work& work, const LaunchPlan& plan, int most_rows, int ring_bytes) {
  constexpr int kNumHuge = 3, kNumLarge = 4;
  constexpr int kHugeStageBytes = 64 * 1024;
  constexpr int64_t kMaxShortBytes = 40'000'000;
  const TileRules& rules = work.rules;
  const int num_small = plan.engine == Engine::kBlockScaled ? kMaxStages : 6;
  // If large stages cannot hold two atoms of a typical tile, there may as well be more, unless tasks are
  // dealt: then tiles are small.
  const int num_rows = plan.deals_tasks ? most_rows : work.typical_rows(plan.row_tile_tokens);
  const bool holds_two =
      2 * bytes_of(rules, {plan.fc2_tile_strips, num_rows, 1}) <= stage_bytes_for(kNumLarge, ring_bytes);
  // A stage costs tcgen05 only one warp's wait.
  if (work.spec.layout.fc1.num_atoms == 1 || plan.engine == Engine::kTcgen05) return kMaxStages;
  if (rules.has_tokens_as_rows) return kNumLarge;
  if (rules.warp_strips > 1) return choose_paired_stages(work, plan, ring_bytes);
  if (!rules.splits_k && decodes_to_fp8(rules.packing) && plan.rounds_in_tiles) return kNumHuge;
  if (!rules.splits_k && (work.spec.layout.is_linear() || decodes_to_fp8(rules.packing))) {
    if (work.spec.layout.is_linear() && plan.k_parts == 1 &&
        2 * work.typical_fc1_tile(plan).num_strips <= kMaxTileStrips)
      return kNumHuge;
    const auto stage_atoms = [&](int num_stages) {
      return stage_shape(rules, work.typical_fc1_tile(plan), stage_bytes_for(num_stages, ring_bytes)).atoms;
    };
    if (stage_atoms(kNumLarge) == 1 && stage_atoms(kNumHuge) > 1) return kNumHuge;
  }
  if (!holds_two) return plan.deals_tasks ? kNumLarge : kMaxStages;
  if (plan.k_parts > 1 && plan.row_tile_tokens <= kEfficientTokens) return num_small;
  if (!rules.splits_k) return kNumLarge;
  const bool has_two_octets = work.spec.layout.is_linear() && plan.engine == Engine::kMma &&
                              work.num_tokens > kOctetTokens &&
                              work.spec.layout.fc1.num_strips > work.num_blocks;
  if (plan.deals_tasks)
    return weight_bytes(work) <= kMaxShortBytes && !has_two_octets ? num_small : kNumLarge;
  return ring_bytes >= kNumHuge * kHugeStageBytes ? kNumHuge : kNumLarge;
}

// Where later bands are rounded late, the first should be about one wave of tiles.
int choose_band_row_tiles(const Work& work, const LaunchPlan& plan) {
  if (!work.rules.has_tokens_as_rows) return 16;
  return std::max(8, work.num_blocks / ceil_div(work.spec.layout.fc1.num_strips, plan.fc1_tile_strips));
}

// What memory delivers while a block waits for the kernel before. Routing, rounding and the first use of a
// tensor map leave it idle for as long again.
int choose_prefetch_bytes(const Work& work, const LaunchPlan& plan) {
  constexpr int64_t kPrefetchBytes = 4'000'000;
  const ExpertLayout& layout = work.spec.layout;
  const bool starts_slowly =
      !layout.is_linear() || work.spec.input_format != InputFormat::kNone || layout.borrows_matrix();
  const int64_t idle_bytes = kPrefetchBytes * (starts_slowly ? 2 : 1),
                all_bytes = expert_weight_bytes(layout);
  const int num_fetchers =
      layout.is_linear()
          ? std::min(work.num_blocks, plan.k_parts * layout.fc1.num_strips / work.rules.strip_multiple)
          : layout.fc1.num_strips;
  const int64_t most_bytes =
      layout.is_linear() ? all_bytes : int64_t{num_fetchers} * layout.fc1.num_atoms * layout.atom.bytes;
  return static_cast<int>(std::min(idle_bytes / work.top_k, most_bytes) / num_fetchers / kLineBytes *
                          kLineBytes);
}

int choose_quantize_tasks(const Work& work, const LaunchPlan& plan) {
  constexpr int kTaskSegments = 256;  // Smaller tasks were up to 5% slower at 4,096 tokens.
  const int row_segments = ceil_div(work.spec.layout.intermediate, kSegmentColumns);
  return ceil_div(work.typical_rows(plan.row_tile_tokens) * row_segments, kTaskSegments);
}

// Of a row of this width. Short items are over sooner, and long ones take less work.
int choose_rounded_items(const Work& work, const LaunchPlan& plan, int width) {
  if (work.spec.input_format == InputFormat::kFp8Channel) return 1;  // Its scale spans the row.
  const int segments = ceil_div(width, kSegmentColumns);
  if (work.rules.operand == Operand::kE4m3) {  // Its items are one segment, or as long as can be.
    const bool are_few = work.typical_rows(plan.row_tile_tokens) * segments <= 2 * work.rules.math_warps;
    return plan.rounds_in_tiles && are_few ? segments : ceil_div(segments, kBatchSegments);
  }
  const int num_warps = work.rules.math_warps * (plan.rounds_in_tiles ? 1 : work.num_blocks);
  return ceil_div(segments,
                  std::clamp(ceil_div(work.num_pairs / work.top_k * segments, num_warps), 1, kBatchSegments));
}

}  // namespace moesaic
