#include "format/convert.h"

#include <algorithm>
#include <cstdint>

#include "format/quantize.h"

namespace moesaic::cpu {
namespace {

// Less work than this takes under a millisecond, which a busy machine may need just to gather its threads.
constexpr int64_t kMinParallelSize = 1 << 14;

// Each thread has its own copy of `work`, which its stores of bytes cannot be taken to change.
template <class Work>
void for_each(StackIndex extent, Work work) {
#pragma omp parallel for collapse(2) firstprivate(work) if (extent.size() >= kMinParallelSize)
  for (int64_t matrix = 0; matrix < extent.matrix; ++matrix) {
    for (int64_t row = 0; row < extent.row; ++row) {
      for (int64_t column = 0; column < extent.column; ++column) work({matrix, row, column});
    }
  }
}

uint32_t matrix_amax_bits(const StridedStack& weights, StackIndex num_blocks, int64_t matrix) {
  uint32_t bits = 0;
#pragma omp parallel for reduction(max : bits) if (num_blocks.row * num_blocks.column >= kMinParallelSize)
  for (int64_t row = 0; row < num_blocks.row; ++row) {
    for (int64_t column = 0; column < num_blocks.column; ++column) {
      bits = std::max(bits, amax_bits(read_block(weights, {matrix, row, column})));
    }
  }
  return bits;
}

}  // namespace

void quantize(const StridedStack& weights, const Nvfp4Stack& out) {
  for (int64_t matrix = 0; matrix < out.num_blocks.matrix; ++matrix) {
    out.global_scale(matrix) = global_scale_for(matrix_amax_bits(weights, out.num_blocks, matrix));
  }
  for_each(out.num_blocks, QuantizeBlock{weights, out});
}

void dequantize(const Nvfp4Stack& weights, const StridedStack& out) {
  for_each(weights.num_blocks, DequantizeBlock{weights, out});
}

std::optional<BadBlock> find_bad_block(const Nvfp4Stack& weights) {
  const StackIndex extent = weights.num_blocks;
  const IsBadBlock is_bad{weights};
  int64_t first = extent.size();
#pragma omp parallel for collapse(2) reduction(min : first) if (extent.size() >= kMinParallelSize)
  for (int64_t matrix = 0; matrix < extent.matrix; ++matrix) {
    for (int64_t row = 0; row < extent.row; ++row) {
      for (int64_t column = 0; column < extent.column; ++column) {
        const StackIndex block{matrix, row, column};
        if (is_bad(block)) first = std::min(first, extent.count_before(block));
      }
    }
  }
  if (first == extent.size()) return std::nullopt;
  const StackIndex block = extent.nth(first);
  return BadBlock{block, weights.scale(block), weights.global_scale(block.matrix)};
}

void pack(const ExpertStacks& weights, const ExpertLayout& layout, std::byte* packed) {
  pack_experts(weights, layout, packed, [](StackIndex extent, const auto& work) { for_each(extent, work); });
}

}  // namespace moesaic::cpu
