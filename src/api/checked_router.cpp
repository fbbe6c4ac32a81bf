#include "api/checked_router.h"

#include <array>

#include "common/build_info.h"
#include "common/message.h"
#include "cpu/logits.h"
#include "cuda/kernels/route.h"
#include "plan/problem.h"
#include "route/cpu.h"

namespace moesaic {
namespace {

void check_sizes(std::string_view source, int64_t num_experts, int64_t top_k) {
  const bool is_logits = source == "logits";
  if (num_experts < 1 || num_experts > kMaxExperts) {
    refuse(source, " has ", num_experts, " experts", is_logits ? " on its last axis" : "",
           ", but must have from 1 to ", kMaxExperts, ". Pass it as ",
           is_logits ? "[..., experts]." : "[experts, hidden].");
  }
  if (top_k < 1 || top_k > kMaxTopK) refuse("top_k is ", top_k, ", but must be from 1 to ", kMaxTopK, ".");
  if (top_k > num_experts)
    refuse("top_k is ", top_k, ", but ", source, " has only ", num_experts,
           " experts. Choose no more than that.");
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

routing::ExpertValues checked_values(std::string_view name, const TensorView& view, std::string_view source,
                                     int64_t num_experts, Device device) {
  const Argument values(name, view);
  values.expect_dtype(kLogitTypes);
  values.expect_device(device, source);
  values.expect_shape(std::array{num_experts}, ", with a value for each expert");
  return along_last_axis(view);
}

}  // namespace

routing::Call checked_settings(const Router& router, std::string_view source, int64_t num_experts,
                               Device device) {
  check_sizes(source, num_experts, router.top_k);
  check_groups(router, num_experts);
  if (!is_finite(router.scale))
    refuse("scale is ", router.scale, " in float32, but must be finite. Use 1 for no scaling.");
  routing::Call call{.num_experts = static_cast<int>(num_experts),
                     .top_k = static_cast<int>(router.top_k),
                     .num_groups = static_cast<int>(router.num_groups),
                     .top_groups = static_cast<int>(router.top_groups),
                     .scoring = router.scoring,
                     .renormalize = router.renormalize,
                     .scale = router.scale};
  if (router.selection_bias)
    call.bias = checked_values("selection_bias", *router.selection_bias, source, num_experts, device);
  return call;
}

routing::Product checked_product(const Router& router) {
  const Argument weight("weight", router.weight);
  weight.expect_dtype(kLogitTypes);
  weight.expect_ndim(2, 2, "[experts, hidden]");
  const int64_t num_experts = weight.shape()[0], hidden = weight.shape()[1];
  check_sizes("weight", num_experts, 1);
  if (hidden < 1 || hidden > kMaxFeatures)
    refuse("weight has rows of ", hidden, ", but they must have from 1 to ", kMaxFeatures,
           ". Pass it as [experts, hidden].");
  routing::Product product{.weight = weight.as_matrix(),
                           .num_experts = static_cast<int>(num_experts),
                           .hidden = static_cast<int>(hidden)};
  if (is_given(router.bias))
    product.bias = checked_values("bias", router.bias, "weight", num_experts, router.weight.device);
  return product;
}

void add_tokens(routing::Product& product, const StridedMatrix& x, int num_tokens) {
  product.x = x, product.num_tokens = num_tokens;
  product.is_in_vectors = is_in_vectors(x, product.hidden) && is_in_vectors(product.weight, product.hidden) &&
                          (!product.has_gate() || is_in_vectors(product.gate, product.hidden));
}

routing::ExpertValues along_last_axis(const TensorView& view) {
  return {view.data, view.strides[view.ndim - 1], view.dtype};
}

void run_product(const routing::Product& product, Device device, [[maybe_unused]] Stream stream) {
  if (device.type == DeviceType::kCpu) {
    cpu::compute_logits(product);
  } else if constexpr (build::kWithCuda) {
    gpu::compute_logits(product, device.index, stream);
  }
}

void run_router(const routing::Call& call, Device device, [[maybe_unused]] Stream stream) {
  if (device.type == DeviceType::kCpu) {
    routing::run_on_cpu(call);
  } else if constexpr (build::kWithCuda) {
    gpu::route(call, device.index, stream);
  }
}

}  // namespace moesaic
