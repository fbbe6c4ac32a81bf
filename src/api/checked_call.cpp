#include "api/checked_call.h"

#include <algorithm>
#include <limits>
#include <span>

#include "api/quantized_argument.h"
#include "common/message.h"
#include "common/names.h"
#include "plan/problem.h"

namespace moesaic {
namespace {

constexpr int kCopyBytes = 16;  // Weights are read in aligned pieces of this size.

}  // namespace

Argument check_packed(const TensorView& packed, const ExpertLayout& layout, Device device) {
  const Argument bytes("packed", packed);
  bytes.expect_device(device, "the layer");
  bytes.expect_dtype({DType::kUint8});
  bytes.expect_shape(std::array<int64_t, 2>{layout.num_experts, layout.expert_bytes},
                     layout.is_linear() ? "" : ": a row for each expert");
  bytes.expect_contiguous();
  bytes.expect_aligned(kCopyBytes);
  return bytes;
}

void CheckedCall::add_tokens(const TensorView& x, const QuantizedView& quantized_x,
                             std::initializer_list<DType> dtypes) {
  const auto expect_rows = [&](std::span<const int64_t> shape) {
    const std::array<int64_t, 2> expected{shape[0], spec_.layout.hidden};
    if (!std::ranges::equal(shape, expected)) {
      refuse("x has shape ", Shape{shape}, ", but must be ", Shape{expected}, ", to match the layer's ",
             spec_.layout.is_linear() ? "in_features." : "hidden size.");
    }
    set_batch({shape[0], 1});
  };
  if (!is_given(quantized_x.data)) {
    const Argument& tokens = add({"x", x});
    tokens.expect_dtype(dtypes);
    tokens.expect_ndim(2, 2, "[tokens, hidden]");
    expect_rows(tokens.shape());
    call_.x = tokens.as_matrix();
    return;
  }
  if (is_given(x))
    refuse("x and quantized_x are both given, but a call has one set of tokens. Leave one empty.");
  const QuantizedArgument tokens("x", quantized_x);
  tokens.pass_as_tokens(spec_.input_format, call_);
  for (const Argument& member : tokens.members()) add(member);
  expect_rows(tokens.shape());
}

void CheckedCall::add_routing(const MoeInputs& inputs) {
  const Argument& ids = add({"topk_ids", inputs.topk_ids});
  ids.expect_dtype({DType::kInt32, DType::kInt64});
  ids.expect_ndim(2, 2, "[tokens, top_k]");
  set_batch({call_.num_tokens, ids.shape()[1]});
  ids.expect_shape(std::array<int64_t, 2>{call_.num_tokens, call_.top_k}, ": a row for each token of x");
  call_.topk_ids = ids.as_matrix();

  const Argument& weights = add({"topk_weights", inputs.topk_weights});
  weights.expect_dtype({DType::kFp32, DType::kBf16, DType::kFp16});
  weights.expect_shape(ids.shape(), ", like topk_ids");
  call_.topk_weights = weights.as_matrix();
  add_expert_map(inputs.expert_map);
}

void CheckedCall::add_expert_map(const TensorView& expert_map) {
  if (!is_given(expert_map)) return;
  const Argument& map = add({"expert_map", expert_map});
  map.expect_dtype({DType::kInt32});
  map.expect_ndim(1, 1, "[ids]");
  map.expect_contiguous();
  const int64_t num_ids = map.shape()[0];
  if (constexpr int kMaxIds = std::numeric_limits<int>::max(); num_ids < 1 || num_ids > kMaxIds) {
    refuse("expert_map has ", num_ids, " entries, but must have from 1 to ", kMaxIds, ": one for each id.");
  }
  call_.expert_map = static_cast<const int32_t*>(expert_map.data);
  call_.num_mapped_ids = static_cast<int>(num_ids);
}

void CheckedCall::add_packed(const TensorView& packed) {
  add(check_packed(packed, spec_.layout, device_));
  call_.packed = static_cast<const std::byte*>(packed.data);
}

void CheckedCall::add_matrix(const TensorView& weight) {
  constexpr int kCopyElements = kCopyBytes / sizeof(uint16_t);
  const ExpertLayout& layout = spec_.layout;
  if (!layout.borrows_matrix()) {
    if (is_given(weight)) refuse("weight is given, but quantised weights are packed. Leave it empty.");
    return;
  }
  if (!is_given(weight))
    refuse("weight is empty, but 16-bit weights are not packed. Pass them with each call.");
  const Argument& matrix = add({"weight", weight});
  matrix.expect_dtype({spec_.dtype});
  matrix.expect_ndim(2, 2, "[out_features, in_features]");
  matrix.expect_shape(
      std::array<int64_t, 2>{layout.intermediate, std::max<int64_t>(layout.hidden, weight.shape[1])},
      ", or have more columns as padding");
  matrix.expect_aligned(kCopyBytes);
  call_.matrix = matrix.as_matrix();
  const auto [data, row_stride, column_stride, dtype] = call_.matrix;
  if (column_stride != 1 || row_stride < layout.hidden || row_stride % kCopyElements != 0) {
    refuse(
        "weight has strides [", row_stride, ", ", column_stride,
        "], but its rows must be contiguous, in order, and aligned to 16 bytes. Copy it, and pad the rows.");
  }
}

void CheckedCall::add_out(const TensorView& out, DType dtype) {
  const ExpertLayout& layout = spec_.layout;
  const Argument& result = add({"out", out});
  result.expect_dtype({dtype});
  result.expect_shape(
      std::array<int64_t, 2>{call_.num_tokens, layout.is_linear() ? layout.intermediate : layout.hidden},
      ": a row for each token of x");
  result.expect_writable();
  // Experts have read all of a token before they write any of it.
  const std::optional<Argument>& x = arguments_.front();
  const bool replaces_x = !layout.is_linear() && x && result.is_same_view(*x);
  expect_apart_from_others(result, replaces_x ? 1 : 0);
  call_.out = result.as_matrix();
}

void CheckedCall::add_workspace(const TensorView& workspace, int64_t aligned_bytes) {
  const Argument& scratch = add({"workspace", workspace});
  scratch.expect_contiguous();
  expect_apart_from_others(scratch, 0);
  if (const int64_t needed_bytes = with_alignment_slack(aligned_bytes); scratch.num_bytes() < needed_bytes) {
    refuse("workspace has ", scratch.num_bytes(), " bytes, but ", call_.num_tokens, " tokens",
           call_.topk_ids.data == nullptr ? "" : message(" at top_k ", call_.top_k), " need ", needed_bytes,
           ". Lend the workspace_bytes of the largest batch, or split the batch.");
  }
  const auto address = reinterpret_cast<uintptr_t>(workspace.data);
  call_.workspace =
      static_cast<std::byte*>(workspace.data) + (round_up(address, kWorkspaceAlignment) - address);
}

const Argument& CheckedCall::add(const Argument& argument) {
  argument.expect_device(device_, "the layer");
  return arguments_.at(num_arguments_++).emplace(argument);
}

void CheckedCall::set_batch(Batch batch) {
  check_batch(batch);
  call_.num_tokens = static_cast<int>(batch.num_tokens);
  call_.top_k = static_cast<int>(batch.top_k);
}

void CheckedCall::expect_apart_from_others(const Argument& written, size_t first_idx) const {
  for (const std::optional<Argument>& other : std::span(arguments_).subspan(first_idx)) {
    if (other && &*other != &written) written.expect_apart_from(*other);
  }
}

}  // namespace moesaic
