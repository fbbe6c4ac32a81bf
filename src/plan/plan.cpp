// The limits of a layer, and the choice of the back end that plans it.
#include "moesaic/plan.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "common/message.h"
#include "common/names.h"
#include "cpu/moe.h"
#include "plan/devices.h"
#include "plan/launch_plan.h"
#include "plan/problem.h"

namespace moesaic {
namespace {

using Reason = std::optional<std::string>;

constexpr int64_t kMaxFeatures = 65536;
constexpr int64_t kMaxTokens = (int64_t{1} << 31) - 1;

Reason why_bad_features(const char* name, int64_t size) {
  constexpr int kBlock = Nvfp4::kWeightsPerScale;
  if (size < kBlock || size > kMaxFeatures) {
    return message(name, " is ", size, ", but must be from ", kBlock, " to ", kMaxFeatures, ". ",
                   size < kBlock ? "Pad the weights with zeros." : "Split the weights over several layers.");
  }
  if (size % kBlock != 0) {
    return message(name, " is ", size, ", but nvfp4 needs a multiple of ", kBlock,
                   ", its scale block. Pad the weights with zeros to ", round_up(size, kBlock), ".");
  }
  return std::nullopt;
}

Reason why_bad_config(const MoeConfig& config) {
  if (config.dtype != DType::kBf16) {
    return message("dtype is ", config.dtype, ", but tokens must be bfloat16. Convert them.");
  }
  if (config.num_experts < 1 || config.num_experts > kMaxExperts) {
    return message(
        "num_experts is ", config.num_experts, ", but must be from 1 to ", kMaxExperts, ".",
        config.num_experts < 1 ? "" : " Split the experts over several layers and add their outputs.");
  }
  if (Reason reason = why_bad_features("hidden", config.hidden)) return reason;
  return why_bad_features("intermediate", config.intermediate);
}

Reason why_bad_batch(Batch batch) {
  if (batch.top_k < 1 || batch.top_k > kMaxTopK) {
    return message("top_k is ", batch.top_k, ", but must be from 1 to ", kMaxTopK, ". ",
                   batch.top_k < 1 ? "An id of -1 marks an empty slot."
                                   : "Split the slots over several calls and add their outputs.");
  }
  if (batch.num_tokens < 0 || batch.num_tokens > kMaxTokens) {
    return message("num_tokens is ", batch.num_tokens, ", but must be from 0 to ", kMaxTokens, ".",
                   batch.num_tokens < 0 ? "" : " Split the batch.");
  }
  return std::nullopt;
}

Reason why_not_on_cpu(const PlanOptions& options) {
  if (options.engine && *options.engine != Engine::kCpu) {
    return message("engine is '", *options.engine,
                   "', which needs a GPU, but the device is the CPU. Leave it unset.");
  }
  if (options.max_sms) {
    return message(
        "max_sms is ", *options.max_sms,
        ", but the device is the CPU, which has no SMs. Leave it unset, and limit OpenMP's threads.");
  }
  return std::nullopt;
}

Reason why_not_on_gpu(const DeviceSpec& gpu, const PlanOptions& options) {
  if (cuda_target_for(gpu.architecture).empty()) {
    return message(gpu.name, " is SM", gpu.architecture, ", but the kernels need ", kSupportedArchitectures,
                   ". Use such a GPU, or the CPU.");
  }
  if (options.engine == Engine::kCpu) {
    return message("engine is 'cpu', but the device is ", gpu.name,
                   ". Leave it unset, or choose the CPU as the device.");
  }
  if (options.engine == Engine::kWgmma && gpu.architecture != 90) {
    return message("engine is 'wgmma', which only SM90 has, but ", gpu.name, " is SM", gpu.architecture,
                   ". Use 'mma', or leave it unset.");
  }
  if (options.max_sms && (*options.max_sms < 1 || *options.max_sms > gpu.num_sms)) {
    return message("max_sms is ", *options.max_sms, ", but must be from 1 to ", gpu.num_sms, " on ", gpu.name,
                   ". Leave it unset to use them all.");
  }
  return std::nullopt;
}

}  // namespace

void check_batch(Batch batch) {
  if (const Reason reason = why_bad_batch(batch)) refuse(*reason);
}

Reason why_unsupported(const MoeConfig& config, Batch batch, const DeviceSpec& device,
                       const PlanOptions& options) {
  if (Reason reason = why_bad_config(config)) return reason;
  if (Reason reason = why_bad_batch(batch)) return reason;
  return device.type == DeviceType::kCpu ? why_not_on_cpu(options) : why_not_on_gpu(device, options);
}

Plan plan(const MoeConfig& config, Batch batch, const DeviceSpec& device, const PlanOptions& options) {
  if (const Reason reason = why_unsupported(config, batch, device, options)) refuse(*reason);

  const ExpertLayout layout = layout_of(config);
  const Batch planned{std::max<int64_t>(batch.num_tokens, 1),
                      batch.top_k};  // Back ends never see an empty batch.
  Plan result = device.type == DeviceType::kCpu
                    ? cpu::plan(layout, planned, device)
                    : summarize(plan_launch(layout, planned, device, options), layout, planned);
  result.workspace_bytes = batch.num_tokens == 0 ? 0 : with_alignment_slack(result.workspace_bytes);
  return result;
}

}  // namespace moesaic
