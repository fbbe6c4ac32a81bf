#include "plan/gemv_plan.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "common/integers.h"
#include "format/block_scale.h"
#include "plan/block_plan.h"
#include "plan/choices.h"
#include "plan/launch_plan.h"
#include "plan/tile.h"
#include "route/lanes.h"

namespace moesaic {
namespace {

bool serves(const LayerSpec& spec, Batch batch, const DeviceSpec& gpu, const PlanOptions& options,
            bool routes) {
  const ExpertLayout& layout = spec.layout;
  // Its warps share K, and hints are for the other kernel.
  if (!has_gemv(layout.atom.packing) || options.batch_invariant || hints_for(batch, options).max_tokens > 0)
    return false;
  if (options.engine ? *options.engine != Engine::kMma
                     : choose_engine(layout, batch, gpu) == Engine::kBlockScaled)
    return false;
  // The other kernel streams long runs of weights 5% faster, but takes microseconds longer to route.
  constexpr int64_t kMostBytes = int64_t{96} << 20;
  if (!routes && batch.top_k * expert_weight_bytes(layout) > kMostBytes) return false;
  if (layout.is_linear()) return batch.num_tokens <= kOctetTokens;
  // All slots take one rounding of the token, and a warp rounds their activations a segment at a time.
  const bool has_own_scales =
      has_stored_scale(spec.input_format) || spec.input_format == InputFormat::kFp8Channel;
  return batch.num_tokens == 1 && batch.top_k <= kMaxGemvSlots && !has_own_scales;
}

}  // namespace

std::optional<GemvPlan> plan_gemv(const LayerSpec& spec, Batch batch, const DeviceSpec& gpu,
                                  const PlanOptions& options, int num_blocks, int num_logits) {
  if (!serves(spec, batch, gpu, options, num_logits > 0)) return std::nullopt;
  const ExpertLayout& layout = spec.layout;
  const Operand operand = traits_of(layout.atom.packing).operand;
  const auto num_tokens = static_cast<int>(batch.num_tokens), top_k = static_cast<int>(batch.top_k);
  const int atoms = piece_atoms(layout.atom.bytes, gpu.architecture);
  GemvPlan plan{};
  plan.architecture = gpu.architecture;
  plan.num_blocks = num_blocks > 0 ? num_blocks : static_cast<int>(options.max_sms.value_or(gpu.num_sms));

  int64_t bytes = kGemvControlBytes;
  const auto take = [&](int64_t size) {
    return static_cast<int>(std::exchange(bytes, bytes + round_up(size, kLineBytes)));
  };
  int most_parts = 0, most_pieces = 0;  // A warp has a lane for each of its pieces.
  for (int gemm_idx = 0; gemm_idx < (layout.is_linear() ? 1 : 2); ++gemm_idx) {
    const GemmLayout& matrix = gemm_idx == 0 ? layout.fc1 : layout.fc2;
    GemvGemm& gemm = plan.gemms[gemm_idx];
    gemm.num_strips = ceil_div(matrix.num_rows, kStripRows),
    gemm.strip_pieces = ceil_div(matrix.num_atoms, atoms);
    const int strips = gemm_idx == 0 ? ceil_div(top_k * gemm.num_strips, plan.num_blocks)
                                     : top_k * ceil_div(gemm.num_strips, plan.num_blocks);
    const int64_t token_atoms = int64_t{gemm_idx == 0 ? 1 : top_k} * matrix.num_atoms;
    const StageShape tokens{.strips = 0, .token_rows = num_tokens, .atoms = 1, .k_split = 1};
    gemm.tokens_offset = take(token_atoms * tokens.token_atom_bytes(operand));
    gemm.token_scales_offset = take(token_atoms * tokens.scale_atom_bytes(operand));
    gemm.terms_offset = take(strips * int64_t{sizeof(StripTerms)});
    most_pieces += static_cast<int>(ceil_div(int64_t{strips} * gemm.strip_pieces, warps_of_gemm(gemm_idx)));
    most_parts = std::max(most_parts, kGemvWarps + strips);
  }
  plan.slot_activations =
      plan.gemms[0].num_strips * kStripRows / (layout.kind == LayerKind::kGatedExperts ? 2 : 1);
  plan.router_rows = ceil_div(num_logits, plan.num_blocks);
  const bool has_room = most_pieces <= kWarpLanes &&
                        (layout.is_linear() || top_k * plan.slot_activations <= kMaxGemvActivations) &&
                        plan.router_rows * ceil_div(layout.hidden, kGemvRouterColumns) <= kMaxGemvRouterItems;
  if (!has_room) return std::nullopt;

  plan.parts_offset = take(int64_t{most_parts} * num_tokens * kStripRows * int{sizeof(float)});
  plan.atom_scales_offset = take(
      layout.atom.has_scales_apart ? int64_t{kGemvWarps} * most_pieces * atoms * int{sizeof(AtomScales)} : 0);
  plan.scratch_offset =
      take(num_logits > 0 ? routing::Scratch::quads_for(num_logits) * int64_t{sizeof(routing::Quad)} : 0);
  bytes = round_up(bytes, kStageAlignment);
  plan.ring_offset = static_cast<int>(bytes);
  plan.stage_bytes = round_up(atoms * layout.atom.bytes, kLineBytes);
  const int64_t ring_end = bytes + int64_t{kGemvStages} * kGemvWarps * plan.stage_bytes;
  if (ring_end > gpu.shared_bytes) return std::nullopt;
  // With less, two blocks could share an SM while another has none.
  plan.shared_bytes = std::max(static_cast<int>(ring_end), gpu.shared_bytes / 2 + kStageAlignment);
  const bool has_few_segments = num_tokens * ceil_div(layout.hidden, kSegmentColumns) <= kGemvWarps;
  plan.item_columns = spec.input_format == InputFormat::kFp8Channel ? layout.fc1.num_atoms * layout.atom.k
                      : has_few_segments                            ? kSegmentColumns
                                                                    : kBatchColumns;
  return plan;
}

Plan summarize(const GemvPlan& plan, const LayerSpec& spec, Batch batch) {
  const int most_strips = ceil_div(static_cast<int>(batch.top_k) * plan.gemms[0].num_strips, plan.num_blocks);
  return {.engine = Engine::kMma,
          .tile = {.weight_rows = most_strips * kStripRows,
                   .tokens = kOctetTokens,
                   .k = piece_atoms(spec.layout.atom.bytes, plan.architecture) * spec.layout.atom.k},
          .stages = kGemvStages,
          .shared_bytes = plan.shared_bytes,
          .num_blocks = plan.num_blocks};
}

}  // namespace moesaic
