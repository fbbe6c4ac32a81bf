// Checking scales and packing, with a thread for each block checked and for each lane of each atom written.

#include <mutex>

#include "cuda/convert.h"
#include "cuda/kernels/for_each.cuh"

namespace moesaic::gpu {
namespace {

// Engines load weights into a GPU that is nearly full, so the answer of a search has a fixed home.
__device__ long long first_bad_count;
std::mutex search_mutex;

struct RecordBadBlock {
  IsBadBlock is_bad;

  __device__ void operator()(StackIndex block) const {
    if (is_bad(block)) atomicMin(&first_bad_count, is_bad.weights.num_blocks.count_before(block));
  }
};

void wait_for(Stream stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "pack the weights");
}

// Of device memory, once the stream's work is done.
template <class Value>
Value value_at(const Value* address, Stream stream) {
  Value value{};
  check(cudaMemcpyAsync(&value, address, sizeof(Value), cudaMemcpyDeviceToHost,
                        static_cast<cudaStream_t>(stream)),
        "check the scales");
  wait_for(stream);
  return value;
}

}  // namespace

std::optional<BadBlock> find_bad_block(const Nvfp4Stack& weights, int device_idx, Stream stream) {
  const DeviceGuard guard(device_idx);
  const std::scoped_lock lock(search_mutex);
  void* answer = nullptr;
  check(cudaGetSymbolAddress(&answer, first_bad_count), "check the scales");
  check(cudaMemsetAsync(answer, 0x7F, sizeof(long long), static_cast<cudaStream_t>(stream)),
        "check the scales");
  for_each(weights.num_blocks, RecordBadBlock{{weights}}, stream);

  const int64_t first = value_at(static_cast<long long*>(answer), stream);
  if (first >= weights.num_blocks.size()) return std::nullopt;
  const StackIndex block = weights.num_blocks.nth(first);
  return BadBlock{block, value_at(&weights.scale(block), stream),
                  value_at(&weights.global_scale(block.matrix), stream)};
}

void pack(const ExpertStacks& weights, const ExpertLayout& layout, std::byte* packed, int device_idx,
          Stream stream) {
  const DeviceGuard guard(device_idx);
  pack_experts(weights, layout, packed,
               [&](StackIndex extent, const auto& work) { for_each(extent, work, stream); });
  wait_for(stream);
}

}  // namespace moesaic::gpu
