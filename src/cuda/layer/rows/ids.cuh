// From the caller's ids to the layer's experts.
#pragma once

#include <array>
#include <cstdint>

#include "common/call.h"

namespace moesaic::gpu {

constexpr int kNoExpert = -1;

// An id is read as one 32-bit word or two, so that both types take the same code.
__device__ inline int id_words(const StridedMatrix& ids) { return ids.dtype == DType::kInt64 ? 2 : 1; }
__device__ inline const uint32_t* id_address(const StridedMatrix& ids, int token, int slot) {
  return static_cast<const uint32_t*>(ids.data) +
         id_words(ids) * (token * ids.row_stride + slot * ids.column_stride);
}
__device__ inline uint2 load_id(const StridedMatrix& ids, const uint32_t* address) {
  return {address[0], id_words(ids) == 2 ? address[1] : 0};
}

// The experts that some ids name. With no branch between them, their loads and their visits overlap.
template <size_t kCount>
__device__ std::array<int, kCount> experts_of(const LayerCall& call, const ExpertLayout& layout,
                                              const std::array<uint2, kCount>& ids) {
  const auto below = [](uint32_t id, int end) {
    return id < static_cast<uint32_t>(end) ? static_cast<int>(id) : kNoExpert;
  };
  std::array<int, kCount> experts;
#pragma unroll
  for (int i = 0; i < kCount; ++i) experts[i] = ids[i].y == 0 ? static_cast<int>(ids[i].x) : kNoExpert;
  if (call.expert_map != nullptr) {
#pragma unroll
    for (int& expert : experts)
      expert = below(expert, call.num_mapped_ids) != kNoExpert ? call.expert_map[expert] : kNoExpert;
  }
#pragma unroll
  for (int& expert : experts) expert = below(expert, layout.num_experts);
  return experts;
}

// Of one slot of a call that has ids.
__device__ inline int expert_of(const LayerCall& call, const ExpertLayout& layout, int token, int slot) {
  return experts_of(call, layout,
                    std::array{load_id(call.topk_ids, id_address(call.topk_ids, token, slot))})[0];
}

}  // namespace moesaic::gpu
