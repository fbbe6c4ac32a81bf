#include "moesaic/moe.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "api/operands.h"
#include "common/build_info.h"
#include "common/call.h"
#include "common/message.h"
#include "common/names.h"
#include "cpu/moe.h"
#include "cuda/convert.h"
#include "cuda/layer.h"
#include "format/convert.h"
#include "plan/launch_plan.h"
#include "plan/problem.h"

namespace moesaic {
namespace {

Argument check_packed(const TensorView& view, const ExpertLayout& layout, Device device) {
  const Argument packed("packed", view);
  packed.expect_device(device, "the layer");
  packed.expect_dtype({DType::kUint8});
  packed.expect_shape(std::array<int64_t, 2>{layout.num_experts, layout.expert_bytes},
                      ": a row for each expert");
  packed.expect_contiguous();
  packed.expect_aligned(alignof(Nvfp4::Atom));
  return packed;
}

[[noreturn]] void refuse_block(const char* name, const BadBlock& bad) {
  const auto [expert_idx, row, block_idx] = bad.block;
  if (!is_global_scale(bad.global_scale)) {
    refuse(
        name, " has global scale ", bad.global_scale, " for expert ", expert_idx,
        ", but it must be finite and below 2^121. Repair the checkpoint, or quantise finite weights again.");
  }
  if (!is_block_scale(bad.scale)) {
    refuse(name, " has block scale ", e4m3_value(bad.scale), " at expert ", expert_idx, ", row ", row,
           ", block ", block_idx,
           ", but it must be from 0 to 448. Repair the checkpoint, or quantise finite weights again.");
  }
  refuse(name, " has a weight beyond bfloat16's 3.39e+38 at expert ", expert_idx, ", row ", row, ", block ",
         block_idx, ", whose scale is ", e4m3_value(bad.scale), " under a global scale of ", bad.global_scale,
         ". Check that the global scale is the one that multiplies on decoding, not its reciprocal.");
}

void check_scales(const char* name, const Nvfp4Stack& weights, Device device,
                  [[maybe_unused]] Stream stream) {
  std::optional<BadBlock> bad;
  if (device.type == DeviceType::kCpu) {
    bad = cpu::find_bad_block(weights);
  } else if constexpr (build::kWithCuda) {
    bad = gpu::find_bad_block(weights, device.index, stream);
  }
  if (bad) refuse_block(name, *bad);
}

void check_workspace_holds(const Argument& workspace, int64_t aligned_bytes, Batch batch) {
  const int64_t needed_bytes = with_alignment_slack(aligned_bytes);
  if (workspace.num_bytes() >= needed_bytes) return;
  refuse("workspace has ", workspace.num_bytes(), " bytes, but ", batch.num_tokens, " tokens at top_k ",
         batch.top_k, " need ", needed_bytes,
         ". Lend the workspace_bytes of the largest batch, or split the batch.");
}

std::byte* aligned_start(const TensorView& workspace) {
  const auto address = reinterpret_cast<uintptr_t>(workspace.data);
  return static_cast<std::byte*>(workspace.data) + (round_up(address, kWorkspaceAlignment) - address);
}

}  // namespace

Moe::Moe(const MoeConfig& config, Device device, const PlanOptions& options)
    : config_(config), device_(device), spec_(describe(device)), options_(options) {
  if (const auto reason = why_unsupported(config, {.num_tokens = 1, .top_k = 1}, spec_, options))
    refuse(*reason);
  if constexpr (build::kWithCuda) {
    if (device.type == DeviceType::kCuda) gpu::prepare_layer(device.index);
  }
}

int64_t Moe::packed_expert_bytes() const { return layout_of(config_).expert_bytes; }

void Moe::pack(const MoeWeights& weights, const TensorView& packed, Stream stream) const {
  const ExpertLayout layout = layout_of(config_);
  const ExpertStacks stacks = check_weights(weights, config_, device_);
  const Argument destination = check_packed(packed, layout, device_);
  for (const QuantizedArgument& source :
       {QuantizedArgument("gate", weights.gate), QuantizedArgument("up", weights.up),
        QuantizedArgument("down", weights.down)}) {
    for (const Argument& member : source.members()) destination.expect_apart_from(member);
  }
  check_scales("gate", stacks.gate, device_, stream);
  check_scales("up", stacks.up, device_, stream);
  check_scales("down", stacks.down, device_, stream);

  if (device_.type == DeviceType::kCpu) {
    cpu::pack(stacks, layout, static_cast<std::byte*>(packed.data));
  } else if constexpr (build::kWithCuda) {
    gpu::pack(stacks, layout, static_cast<std::byte*>(packed.data), device_.index, stream);
  }
}

Plan Moe::plan(Batch batch) const {
  // A CPU's threads can be set at any time.
  return moesaic::plan(config_, batch, device_.type == DeviceType::kCpu ? cpu::describe() : spec_, options_);
}

void Moe::run(const TensorView& packed, const MoeInputs& inputs, const TensorView& out,
              const TensorView& workspace, [[maybe_unused]] Stream stream) const {
  const ExpertLayout layout = layout_of(config_);
  const Argument weights = check_packed(packed, layout, device_);
  const auto [x, topk_ids, topk_weights, batch] = InputArguments(inputs, config_.hidden, device_);
  x.expect_dtype({config_.dtype});
  check_batch(batch);

  const Argument result("out", out);
  result.expect_device(device_, "the layer");
  result.expect_dtype({config_.dtype});
  result.expect_shape(x.shape(), ", like x");
  result.expect_writable();
  if (batch.num_tokens == 0) return;

  const Argument scratch("workspace", workspace);
  scratch.expect_device(device_, "the layer");
  scratch.expect_contiguous();
  if (!result.is_same_view(x)) result.expect_apart_from(x);
  for (const Argument* input : {&weights, &topk_ids, &topk_weights}) result.expect_apart_from(*input);
  for (const Argument* other : {&weights, &x, &topk_ids, &topk_weights, &result})
    scratch.expect_apart_from(*other);

  const MoeCall call{.packed = static_cast<const std::byte*>(packed.data),
                     .num_tokens = static_cast<int>(batch.num_tokens),
                     .top_k = static_cast<int>(batch.top_k),
                     .x = x.as_matrix(),
                     .topk_ids = topk_ids.as_matrix(),
                     .topk_weights = topk_weights.as_matrix(),
                     .out = result.as_matrix(),
                     .workspace = aligned_start(workspace)};
  if (device_.type == DeviceType::kCpu) {
    check_workspace_holds(scratch, cpu::plan(layout, batch, spec_).workspace_bytes, batch);
    cpu::run_moe(layout, call);
  } else if constexpr (build::kWithCuda) {
    const LaunchPlan launch = plan_launch(layout, batch, spec_, options_);
    check_workspace_holds(scratch, summarize(launch, layout, batch).workspace_bytes, batch);
    gpu::run_moe(layout, launch, call, device_.index, stream);
  }
}

}  // namespace moesaic
