#include "moesaic/route.h"

#include <cstdint>
#include <span>

#include "api/argument.h"
#include "api/device.h"
#include "common/build_info.h"
#include "common/message.h"
#include "cuda/kernels/route.h"
#include "route/cpu.h"

namespace moesaic {
namespace {

constexpr std::initializer_list<DType> kLogitTypes{DType::kFp32, DType::kBf16, DType::kFp16};

void check_sizes(int64_t num_experts, int64_t top_k) {
  if (num_experts < 1 || num_experts > kMaxExperts) {
    refuse("logits has ", num_experts, " experts on its last axis, but must have from 1 to ", kMaxExperts,
           ". Pass it as [..., experts].");
  }
  if (top_k < 1 || top_k > kMaxTopK) refuse("top_k is ", top_k, ", but must be from 1 to ", kMaxTopK, ".");
  if (top_k > num_experts)
    refuse("top_k is ", top_k, ", but logits has only ", num_experts, " experts. Choose no more than that.");
}

void check_groups(const Router& router, int64_t num_experts) {
  if (router.num_groups < 1 || num_experts % router.num_groups != 0) {
    refuse("num_groups is ", router.num_groups, ", but must be a positive divisor of the ", num_experts,
           " experts. Use 1 for no groups.");
  }
  if (router.top_groups < 1 || router.top_groups > router.num_groups) {
    refuse("top_groups is ", router.top_groups, ", but must be from 1 to num_groups, which is ",
           router.num_groups, ".");
  }
  const int64_t group_size = num_experts / router.num_groups;
  if (group_size < 2 && router.num_groups > 1) {
    refuse("num_groups is ", router.num_groups, ", which leaves one expert in a group, but a group is ",
           "ranked by its best two. Use at most ", num_experts / 2, " groups.");
  }
  if (router.top_k > router.top_groups * group_size) {
    refuse("top_k is ", router.top_k, ", but with top_groups ", router.top_groups, " only ",
           router.top_groups * group_size, " experts are left to choose from. Keep more groups.");
  }
}

int count_tokens(const Argument& logits) {
  int64_t num_tokens = 1;
  for (const int64_t size : logits.shape().first(logits.shape().size() - 1)) num_tokens *= size;
  if (num_tokens > kMaxTokens)
    refuse("logits has ", num_tokens, " tokens, but may have at most ", kMaxTokens, ". Split the batch.");
  return static_cast<int>(num_tokens);
}

void check_output(const Argument& output, DType dtype, const Router& router, const TensorView& logits) {
  auto shape = logits.shape;
  shape[logits.ndim - 1] = router.top_k;
  output.expect_dtype({dtype});
  output.expect_device(logits.device, "logits");
  output.expect_shape(std::span(shape).first(logits.ndim), ", with top_k for each token of logits");
  output.expect_contiguous();
  output.expect_apart_from(Argument("logits", logits));
  if (router.selection_bias) output.expect_apart_from(Argument("selection_bias", *router.selection_bias));
}

void check_bias(const Argument& bias, const TensorView& logits) {
  bias.expect_dtype(kLogitTypes);
  bias.expect_device(logits.device, "logits");
  bias.expect_shape(std::span(logits.shape).subspan(logits.ndim - 1, 1), ", with a value for each expert");
}

routing::ExpertValues along_last_axis(const TensorView& view) {
  return {view.data, view.strides[view.ndim - 1], view.dtype};
}

routing::Call checked_call(const Router& router, const TensorView& logits, const TensorView& topk_ids,
                           const TensorView& topk_weights) {
  const Argument source("logits", logits), ids("topk_ids", topk_ids), weights("topk_weights", topk_weights);
  source.expect_dtype(kLogitTypes);
  source.expect_ndim(1, TensorView::kMaxDims, "[..., experts]");
  const int64_t num_experts = source.shape().back();
  check_sizes(num_experts, router.top_k);
  check_groups(router, num_experts);
  if (!is_finite(router.scale))
    refuse("scale is ", router.scale, " in float32, but must be finite. Use 1 for no scaling.");
  if (router.selection_bias) check_bias(Argument("selection_bias", *router.selection_bias), logits);
  check_output(ids, DType::kInt32, router, logits);
  check_output(weights, DType::kFp32, router, logits);
  weights.expect_apart_from(ids);

  routing::Call call{.logits = along_last_axis(logits),
                     .num_tokens = count_tokens(source),
                     .num_experts = static_cast<int>(num_experts),
                     .top_k = static_cast<int>(router.top_k),
                     .num_groups = static_cast<int>(router.num_groups),
                     .top_groups = static_cast<int>(router.top_groups),
                     .scoring = router.scoring,
                     .renormalize = router.renormalize,
                     .scale = router.scale,
                     .topk_ids = static_cast<int32_t*>(topk_ids.data),
                     .topk_weights = static_cast<float*>(topk_weights.data)};
  if (router.selection_bias) call.bias = along_last_axis(*router.selection_bias);
  for (int axis = 0; axis < logits.ndim - 1; ++axis)
    call.token_axes[logits.ndim - 2 - axis] = {static_cast<int>(logits.shape[axis]), logits.strides[axis]};
  return call;
}

}  // namespace

void route(const Router& router, const TensorView& logits, const TensorView& topk_ids,
           const TensorView& topk_weights, [[maybe_unused]] Stream stream) {
  const routing::Call call = checked_call(router, logits, topk_ids, topk_weights);
  check_usable(logits.device);
  if (call.num_tokens == 0) return;

  if (logits.device.type == DeviceType::kCpu) {
    routing::run_on_cpu(call);
  } else if constexpr (build::kWithCuda) {
    gpu::route(call, logits.device.index, stream);
  }
}

}  // namespace moesaic
