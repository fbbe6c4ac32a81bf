#include "cuda/prefetch.h"

#include <algorithm>

#include "format/operand.h"

namespace moesaic::gpu {
namespace {

// Of memory that is spread evenly over the blocks.
EarlyPrefetch spread(const void* data, int64_t num_bytes, int64_t most_block_bytes, int num_blocks) {
  constexpr int64_t kLeastStride = 2048;
  const int64_t stride =
      std::max(num_bytes / num_blocks, std::min(num_bytes, kLeastStride)) / kLineBytes * kLineBytes;
  if (stride == 0 || stride > INT32_MAX || most_block_bytes == 0) return {};
  return {static_cast<const std::byte*>(data), static_cast<int>(stride),
          static_cast<int>(std::min(stride, most_block_bytes)),
          static_cast<int>(std::min<int64_t>(num_bytes / stride, num_blocks))};
}

// Of a matrix in vectors, unless there are gaps between its rows.
EarlyPrefetch spread(const StridedMatrix& matrix, int num_rows, int width, int64_t most_block_bytes,
                     int num_blocks) {
  if (matrix.data == nullptr || (num_rows > 1 && matrix.row_stride != width)) return {};
  return spread(matrix.data, element_bytes(matrix.dtype) * num_rows * width, most_block_bytes, num_blocks);
}

}  // namespace

EarlyPrefetches prefetches_of_linear(const LayerCall& call, const ExpertLayout& layout, int block_bytes,
                                     int num_blocks) {
  if (layout.borrows_matrix())
    return {spread(call.matrix, layout.intermediate, layout.hidden, block_bytes, num_blocks)};
  return {spread(call.packed, layout.expert_bytes, block_bytes, num_blocks)};
}

EarlyPrefetches prefetches_of_block(const LayerCall& call, const ExpertLayout& layout,
                                    const routing::Product& router, int num_blocks) {
  constexpr int64_t kMostBlockBytes = int64_t{64} << 10;
  return {spread(router.weight, router.num_experts, router.hidden, kMostBlockBytes, num_blocks),
          spread(router.gate, 1, router.hidden, kMostBlockBytes, num_blocks),
          spread(call.shared_packed, call.num_shared * layout.expert_bytes, kMostBlockBytes, num_blocks)};
}

}  // namespace moesaic::gpu
