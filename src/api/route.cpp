#include "moesaic/route.h"

#include <array>
#include <cstdint>
#include <span>

#include "api/argument.h"
#include "api/checked_router.h"
#include "api/device.h"
#include "common/message.h"

namespace moesaic {
namespace {

int count_tokens(const char* name, const Argument& rows) {
  int64_t num_tokens = 1;
  for (const int64_t size : rows.shape().first(rows.shape().size() - 1)) num_tokens *= size;
  if (num_tokens > kMaxTokens)
    refuse(name, " has ", num_tokens, " tokens, but may have at most ", kMaxTokens, ". Split the batch.");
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

routing::Call checked_call(const Router& router, const TensorView& logits, const TensorView& topk_ids,
                           const TensorView& topk_weights) {
  const Argument source("logits", logits), ids("topk_ids", topk_ids), weights("topk_weights", topk_weights);
  source.expect_dtype(kLogitTypes);
  source.expect_ndim(1, TensorView::kMaxDims, "[..., experts]");
  routing::Call call = checked_settings(router, "logits", source.shape().back(), logits.device);
  check_output(ids, DType::kInt32, router, logits);
  check_output(weights, DType::kFp32, router, logits);
  weights.expect_apart_from(ids);

  call.logits = along_last_axis(logits), call.num_tokens = count_tokens("logits", source);
  call.topk_ids = static_cast<int32_t*>(topk_ids.data),
  call.topk_weights = static_cast<float*>(topk_weights.data);
  for (int axis = 0; axis < logits.ndim - 1; ++axis)
    call.token_axes[logits.ndim - 2 - axis] = {static_cast<int>(logits.shape[axis]), logits.strides[axis]};
  return call;
}

}  // namespace

void route(const Router& router, const TensorView& logits, const TensorView& topk_ids,
           const TensorView& topk_weights, Stream stream) {
  const routing::Call call = checked_call(router, logits, topk_ids, topk_weights);
  check_usable(logits.device);
  if (call.num_tokens > 0) run_router(call, logits.device, stream);
}

void compute_logits(const Router& router, const TensorView& x, const TensorView& logits, Stream stream) {
  routing::Product product = checked_product(router);
  const Device device = router.weight.device;
  const Argument tokens("x", x), results("logits", logits);
  tokens.expect_dtype({DType::kBf16, DType::kFp16});
  tokens.expect_device(device, "the router");
  tokens.expect_ndim(2, 2, "[tokens, hidden]");
  tokens.expect_shape(std::array<int64_t, 2>{x.shape[0], product.hidden}, ", to match the router's weight");
  results.expect_dtype({DType::kFp32});
  results.expect_device(device, "the router");
  results.expect_shape(std::array<int64_t, 2>{x.shape[0], product.num_experts},
                       ": a row for each token of x");
  results.expect_contiguous();
  for (const Argument& read : {tokens, Argument("weight", router.weight)}) results.expect_apart_from(read);
  if (is_given(router.bias)) results.expect_apart_from(Argument("bias", router.bias));
  add_tokens(product, tokens.as_matrix(), count_tokens("x", tokens));
  product.logits = static_cast<float*>(logits.data);
  check_usable(device);
  if (product.num_tokens > 0) run_product(product, device, stream);
}

}  // namespace moesaic
