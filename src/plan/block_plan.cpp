#include "plan/block_plan.h"

#include <algorithm>
#include <tuple>

#include "common/integers.h"
#include "format/block_scale.h"
#include "plan/problem.h"
#include "route/lanes.h"

namespace moesaic {
namespace {

// Of all that a layer's kernel reads of a spec, bar the number of experts.
auto arithmetic_of(const LayerSpec& spec) {
  const auto [kind, limit, alpha, beta] = spec.activation;
  const auto terms = [](const GemmLayout& gemm) {
    return std::tuple(gemm.row_scales_offset != 0, gemm.biases_offset != 0);
  };
  return std::tuple(kind, limit, alpha, beta, terms(spec.layout.fc1), terms(spec.layout.fc2));
}

// The shared experts' stored scale is not the routed ones', so each pair is rounded apart.
bool must_round_more(const LayerSpec& experts) {
  return has_stored_scale(experts.input_format) && !experts.has_expert_input_scales;
}

std::string_view why_shared_are_apart(const BlockSpec& block, int64_t num_tokens,
                                      const PlanOptions& options) {
  const LayerSpec &experts = block.experts, &shared = *block.shared;
  if (shared.layout.atom.packing != experts.layout.atom.packing ||
      shared.input_format != experts.input_format)
    return "their formats differ from the routed experts'";
  if (arithmetic_of(shared) != arithmetic_of(experts))
    return "their activation, scales or biases differ from the routed experts'";
  if (shared.layout.intermediate != experts.layout.intermediate)
    return "they cannot be cut to the routed experts' intermediate size";
  if (block.top_k + shared.layout.num_experts > kMaxTopK ||
      experts.layout.num_experts + shared.layout.num_experts > kMaxExperts)
    return "a launch holds at most 32 slots and 1,024 experts";
  if (must_round_more(experts) && (num_tokens > kMaxRoutedTokens || options.batch_invariant))
    return "they have an input scale of their own";
  return {};
}

std::string_view why_router_is_apart(const BlockSpec& block, const BlockLaunches& launches,
                                     const DeviceSpec& gpu, const PlanOptions& options) {
  const int64_t num_tokens = launches.batch.num_tokens;
  if (num_tokens > kMaxRoutedTokens) return "the batch has more than 16 tokens";
  if (block.has_logits) return "its logits are given";
  if (!block.is_in_vectors) return "rows of x or of its weights are not aligned runs of 8 values";
  const LaunchPlan plan = plan_launch(launches.spec, launches.batch, gpu, options);
  if (plan.engine == Engine::kWgmmaWide) return "the engine is wgmma_wide";
  const int64_t scratch_bytes =
      num_tokens * routing::Scratch::quads_for(block.num_ids) * int64_t{sizeof(routing::Quad)};
  const bool fits =
      num_tokens * launches.slots_width <= kMaxRoutedSlots &&
      num_tokens * routing::num_quads(block.num_ids) * routing::kQuadWords <= kMaxRoutedLogits &&
      kControlBytes + scratch_bytes <= gpu.shared_bytes - kMaxStages * kStageAlignment;
  return fits ? "" : "the batch has more logits or slots than shared memory holds";
}

// A block reads a row for each of its experts and tokens, and the time goes with that.
LogitTile choose_logit_tile(const BlockSpec& block, int num_tokens, int num_blocks) {
  LogitTile best{kOctetTokens, std::min(kOctetTokens, num_tokens)};
  for (int tokens = 1; tokens <= std::min(kOctetTokens, num_tokens); ++tokens) {
    const int expert_tiles = num_blocks / ceil_div(num_tokens, tokens) - (block.has_gate ? 1 : 0);
    if (expert_tiles < 1) continue;
    const int experts = ceil_div(block.num_ids, expert_tiles);
    if (experts <= kOctetTokens && experts + tokens < best.experts + best.tokens) best = {experts, tokens};
  }
  best.across = ceil_div(block.num_ids, best.experts) + (block.has_gate ? 1 : 0);
  best.count = best.across * ceil_div(num_tokens, best.tokens);
  return best;
}

// A small batch's launches are mostly latency, so two at once take little longer than one. Each gets SMs by
// its bytes. It is dependent launch that lets them overlap.
void share_out_blocks(const BlockSpec& block, int num_blocks, const DeviceSpec& gpu,
                      const PlanOptions& options, BlockLaunches& launches) {
  constexpr int kLeastBlocks = 16;
  if (num_blocks < 2 * kLeastBlocks || is_before_hopper(gpu.architecture)) return;
  const ExpertLayout &shared = block.shared->layout, &routed = block.experts.layout;
  const int64_t shared_bytes = shared.num_experts * shared.expert_bytes;
  const int64_t routed_bytes = std::min<int64_t>(launches.batch.num_tokens * block.top_k, block.num_ids) *
                               routed.expert_bytes * routed.num_experts / block.num_ids;
  launches.shared_blocks =
      std::clamp(static_cast<int>(num_blocks * shared_bytes / (shared_bytes + 2 * routed_bytes)),
                 kLeastBlocks, num_blocks / 2);
  // Where tasks are claimed, further blocks can join in once the shared experts are done.
  const bool deals_tasks =
      launches.batch.num_tokens == 1 || plan_launch(launches.spec, launches.batch, gpu, options).deals_tasks;
  launches.routed_blocks = num_blocks - (deals_tasks ? launches.shared_blocks : 0);
}

LayerSpec with_shared_experts(LayerSpec spec, int num_shared) {
  spec.layout.num_experts += num_shared;
  spec.has_expert_input_scales = has_stored_scale(spec.input_format);
  return spec;
}

// Whichever way a smaller batch runs, it fits.
BlockWorkspace lay_out(const BlockSpec& block, int64_t num_tokens, int shared_row_bytes,
                       const DeviceSpec& device, const PlanOptions& options,
                       const PlanOptions& shared_options) {
  const auto bytes_of_layer = [&](const LayerSpec& spec, Batch batch, const PlanOptions& own_options) {
    return plan(spec, batch, device, own_options).workspace_bytes;
  };
  const int num_shared = block.shared != nullptr ? block.shared->layout.num_experts : 0;
  int64_t layer_bytes = 0;
  bool may_be_apart = false;
  for (const int64_t size : {std::min<int64_t>(num_tokens, kMaxRoutedTokens), num_tokens}) {
    if (num_shared > 0 && device.type != DeviceType::kCpu &&
        why_shared_are_apart(block, size, options).empty()) {
      const LayerSpec spec = with_shared_experts(block.experts, num_shared);
      layer_bytes = std::max(layer_bytes, bytes_of_layer(spec, {size, block.top_k + num_shared}, options));
      continue;
    }
    layer_bytes = std::max(layer_bytes, bytes_of_layer(block.experts, {size, block.top_k}, options));
    may_be_apart = num_shared > 0;
    if (may_be_apart)
      layer_bytes = std::max(layer_bytes, bytes_of_layer(*block.shared, {size, num_shared}, shared_options));
  }

  BlockWorkspace workspace;
  const auto take = [&](int64_t token_bytes) {
    const int64_t offset = workspace.bytes;
    workspace.bytes += round_up(num_tokens * token_bytes, kWorkspaceAlignment);
    return offset;
  };
  constexpr int64_t kWordBytes = 4;
  workspace.logits = take(block.num_ids * kWordBytes);
  workspace.gate_logits = take(kWordBytes);
  workspace.slot_experts = take((block.top_k + num_shared) * kWordBytes);
  workspace.slot_weights = take((block.top_k + num_shared) * kWordBytes);
  workspace.shared_results = take(may_be_apart ? shared_row_bytes : 0);
  workspace.shared_beside = workspace.bytes;
  if (may_be_apart && device.type != DeviceType::kCpu) {
    const Batch small{std::min<int64_t>(num_tokens, kMaxRoutedTokens), num_shared};
    workspace.bytes += round_up(bytes_of_layer(*block.shared, small, shared_options), kWorkspaceAlignment);
  }
  workspace.layers = workspace.bytes;
  workspace.bytes += layer_bytes;
  return workspace;
}

}  // namespace

BlockLaunches plan_block(const BlockSpec& block, int64_t num_tokens, const DeviceSpec& device,
                         const PlanOptions& options, const PlanOptions& shared_options) {
  constexpr std::string_view kOnCpu = "the device is the CPU";
  const bool is_cpu = device.type == DeviceType::kCpu;
  BlockLaunches launches{.why_router_is_apart = kOnCpu,
                         .why_shared_are_apart = {},
                         .spec = block.experts,
                         .batch = {num_tokens, block.top_k},
                         .slots_width = block.top_k,
                         .shared_row_bytes = round_up(2 * block.experts.layout.hidden, kVectorBytes)};
  if (block.shared != nullptr) {
    launches.why_shared_are_apart = is_cpu ? kOnCpu : why_shared_are_apart(block, num_tokens, options);
    if (launches.why_shared_are_apart.empty()) {
      launches.num_shared_inside = block.shared->layout.num_experts;
      launches.spec = with_shared_experts(block.experts, launches.num_shared_inside);
      launches.batch.top_k += launches.num_shared_inside;
    }
    launches.slots_width += std::max(launches.num_shared_inside, 1);
  }
  if (!is_cpu) launches.why_router_is_apart = why_router_is_apart(block, launches, device, options);
  if (launches.routes_inside()) {
    const auto num_blocks = static_cast<int>(options.max_sms.value_or(device.num_sms));
    if (!launches.why_shared_are_apart.empty())
      share_out_blocks(block, num_blocks, device, options, launches);
    launches.logit_tile =
        choose_logit_tile(block, static_cast<int>(num_tokens), num_blocks - launches.shared_blocks);
  }
  launches.workspace = lay_out(block, num_tokens, launches.shared_row_bytes, device, options, shared_options);
  return launches;
}

}  // namespace moesaic
