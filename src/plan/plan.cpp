// The limits of a layer, and the choice of the back end that plans it.
#include "moesaic/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "common/message.h"
#include "common/names.h"
#include "cpu/layer.h"
#include "format/block_scale.h"
#include "plan/devices.h"
#include "plan/gemv_plan.h"
#include "plan/launch_plan.h"
#include "plan/problem.h"

namespace moesaic {
namespace {

using Reason = std::optional<std::string>;

constexpr int64_t kMaxOutFeatures = 262144;  // Of a linear layer, which may hold a vocabulary.

Reason first_of(std::initializer_list<Reason> reasons) {
  const auto* found = std::ranges::find_if(reasons, [](const Reason& reason) { return reason.has_value(); });
  return found == reasons.end() ? std::nullopt : *found;
}

std::vector<InputFormat> input_formats_for(Format format) {
  using enum InputFormat;
  switch (format) {
    case Format::kNvfp4: return {kNone, kNvfp4};
    case Format::kMxfp4: return {kNone, kMxfp4, kMxfp8, kFp8Block, kFp8BlockUe8m0, kFp8Channel};
    case Format::kMxfp8: return {kNone, kMxfp8};
    case Format::kInt4:
    case Format::kFp8Block:
    case Format::kFp8Channel:
    case Format::kFp8Tensor: return {kNone, kFp8Block, kFp8BlockUe8m0, kFp8Channel, kFp8Tensor};
    case Format::kInt8:
    case Format::kBf16:
    case Format::kFp16: return {kNone};
  }
  __builtin_unreachable();
}

Reason why_bad_pairing(Format format, InputFormat input_format) {
  const std::vector<InputFormat> allowed = input_formats_for(format);
  if (std::ranges::find(allowed, input_format) != allowed.end()) return std::nullopt;
  return message("input_format is '", input_format, "', but no kernel pairs that with ", format,
                 " weights. Use ", one_of(allowed), ".");
}

Reason why_bad_groups(Format format, bool has_small_groups) {
  if (!has_small_groups || format == Format::kInt4) return std::nullopt;
  return message("has_small_groups is set, but only int4 needs it, and the format is ", format,
                 ". Leave it unset.");
}

Reason why_bad_dtype(Format format, DType dtype) {
  if (dtype != DType::kBf16 && dtype != DType::kFp16) {
    return message("dtype is ", dtype, ", but tokens must be bfloat16 or float16. Convert them.");
  }
  if (format == (dtype == DType::kBf16 ? Format::kFp16 : Format::kBf16)) {
    return message("dtype is ", dtype, ", but ", format,
                   " weights take tokens of their own type. Convert the tokens or the weights.");
  }
  return std::nullopt;
}

Reason why_out_of_range(const char* name, int64_t size, int64_t max_size) {
  if (size >= 1 && size <= max_size) return std::nullopt;
  return message(name, " is ", size, ", but must be from 1 to ", max_size, ". ",
                 size < 1 ? "Pad the weights with zeros." : "Split the weights over several layers.");
}

// The input formats that pair with `format` ask no more of K than it does.
Reason why_bad_k(const char* name, int64_t size, Format format) {
  if (Reason reason = why_out_of_range(name, size, kMaxFeatures)) return reason;
  const int block = traits_of(format).k_multiple;
  if (size % block == 0) return std::nullopt;
  return message(name, " is ", size, ", but ", format, " needs a multiple of ", block,
                 is_integer(format) ? ", to fill its bytes" : ", its scale block",
                 ". Pad the weights with zeros to ", round_up(size, block), ".");
}

Reason why_bad_activation(const Activation& activation) {
  const auto [kind, limit, alpha, beta] = activation;
  if (!(limit > 0)) return message("limit is ", limit, ", but must be above 0. Leave it unset for no clamp.");
  if (!std::isfinite(alpha)) return message("alpha is ", alpha, ", but must be finite.");
  if (!std::isfinite(beta)) return message("beta is ", beta, ", but must be finite.");
  const bool has_sigmoid = kind == ActivationKind::kSwiglu || kind == ActivationKind::kSwigluOai ||
                           kind == ActivationKind::kSwigluStep;
  if (!has_sigmoid && alpha != 1)
    return message("alpha is ", alpha, ", but ", kind, " has none. Leave it unset.");
  if (!has_gate(activation) && beta != 0)
    return message("beta is ", beta, ", but ", kind, " has none. Leave it unset.");
  return std::nullopt;
}

Reason why_bad_config(const MoeConfig& config) {
  if (config.num_experts < 1 || config.num_experts > kMaxExperts) {
    return message(
        "num_experts is ", config.num_experts, ", but must be from 1 to ", kMaxExperts, ".",
        config.num_experts < 1 ? "" : " Split the experts over several layers and add their outputs.");
  }
  if (config.has_gate_bias && !has_gate(config.activation)) {
    return message("gate_bias is given, but ", config.activation.kind, " has no gate. Leave it out.");
  }
  if (config.has_expert_input_scales && !has_stored_scale(config.input_format)) {
    return message("input_scales is given, but input_format ", config.input_format,
                   " takes no stored scale. Leave it out.");
  }
  return first_of(
      {why_bad_pairing(config.format, config.input_format), why_bad_dtype(config.format, config.dtype),
       why_bad_groups(config.format, config.has_small_groups),
       why_bad_k("hidden", config.hidden, config.format),
       why_bad_k("intermediate", config.intermediate, config.format), why_bad_activation(config.activation)});
}

Reason why_bad_config(const LinearConfig& config) {
  return first_of({why_bad_pairing(config.format, config.input_format),
                   why_bad_dtype(config.format, config.dtype),
                   why_bad_groups(config.format, config.has_small_groups),
                   why_bad_k("in_features", config.in_features, config.format),
                   why_out_of_range("out_features", config.out_features, kMaxOutFeatures),
                   why_out_of_range("num_parts", config.num_parts, config.out_features)});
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
  if (options.engine && !has_engine(gpu.architecture, *options.engine)) {
    return message("engine is '", *options.engine, "', which only ", spec_of(*options.engine).chips, ", but ",
                   gpu.name, " is SM", gpu.architecture, ". Use 'mma', or leave it unset.");
  }
  if (options.max_sms && (*options.max_sms < 1 || *options.max_sms > gpu.num_sms)) {
    return message("max_sms is ", *options.max_sms, ", but must be from 1 to ", gpu.num_sms, " on ", gpu.name,
                   ". Leave it unset to use them all.");
  }
  return std::nullopt;
}

Reason why_not_on(const DeviceSpec& device, const PlanOptions& options) {
  if (options.batch_invariant && !options.deterministic) {
    return "batch_invariant is set, but deterministic is not, which lets sums take any order. Leave "
           "deterministic unset.";
  }
  return device.type == DeviceType::kCpu ? why_not_on_cpu(options) : why_not_on_gpu(device, options);
}

Reason why_not_served(Format format, InputFormat input_format, const PlanOptions& options) {
  if (!options.engine || has_engine(packing_for(format, input_format), *options.engine)) return std::nullopt;
  return message("engine is '", *options.engine, "', which has no instruction for ", format,
                 " weights with input_format ", input_format, ". It takes ",
                 options.engine == Engine::kTcgen05 ? "all weights with 16-bit inputs, " : "",
                 options.engine == Engine::kWgmmaWide
                     ? ""
                     : "nvfp4 with nvfp4, mxfp4 with mxfp4 or mxfp8, mxfp8 with mxfp8, and ",
                 "FP8 with FP8. Use 'mma', or leave it unset.");
}

}  // namespace

void check_batch(Batch batch) {
  if (const Reason reason = why_bad_batch(batch)) refuse(*reason);
}

Reason why_unsupported(const MoeConfig& config, Batch batch, const DeviceSpec& device,
                       const PlanOptions& options) {
  return first_of({why_bad_config(config), why_bad_batch(batch), why_not_on(device, options),
                   why_not_served(config.format, config.input_format, options)});
}

Reason why_unsupported(const LinearConfig& config, int64_t num_tokens, const DeviceSpec& device,
                       const PlanOptions& options) {
  return first_of({why_bad_config(config), why_bad_batch({num_tokens, 1}), why_not_on(device, options),
                   why_not_served(config.format, config.input_format, options)});
}

LayerSpec checked_spec(const MoeConfig& config, const DeviceSpec& device, const PlanOptions& options) {
  if (const Reason reason = why_unsupported(config, {1, 1}, device, options)) refuse(*reason);
  return spec_of(config);
}

LayerSpec checked_spec(const LinearConfig& config, const DeviceSpec& device, const PlanOptions& options) {
  if (const Reason reason = why_unsupported(config, 1, device, options)) refuse(*reason);
  return spec_of(config);
}

Plan plan(const LayerSpec& spec, Batch batch, const DeviceSpec& device, const PlanOptions& options) {
  check_batch(batch);
  // Back ends never see an empty batch.
  const Batch planned{std::max<int64_t>(batch.num_tokens, 1), batch.top_k};
  Plan result = device.type == DeviceType::kCpu
                    ? cpu::plan(spec, planned, device)
                    : summarize(plan_launch(spec, planned, device, options), spec, planned);
  const int64_t workspace_bytes = batch.num_tokens == 0 ? 0 : with_alignment_slack(result.workspace_bytes);
  if (const auto gemv =
          device.type == DeviceType::kCpu ? std::nullopt : plan_gemv(spec, planned, device, options))
    result = summarize(*gemv, spec, planned);
  result.workspace_bytes = workspace_bytes;
  return result;
}

Plan plan(const MoeConfig& config, Batch batch, const DeviceSpec& device, const PlanOptions& options) {
  return plan(checked_spec(config, device, options), batch, device, options);
}

Plan plan(const LinearConfig& config, int64_t num_tokens, const DeviceSpec& device,
          const PlanOptions& options) {
  return plan(checked_spec(config, device, options), {num_tokens, 1}, device, options);
}

}  // namespace moesaic
