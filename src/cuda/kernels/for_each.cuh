// Runs code that the CPU shares, a thread for each index of a stack.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/integers.h"
#include "cuda/convert.h"
#include "cuda/runtime.h"
#include "format/stack.h"

namespace moesaic::gpu {

constexpr int kForEachThreads = 256;
constexpr int64_t kMaxGridBlocks = 1 << 16;  // Beyond that, blocks loop.

template <class Work>
__global__ void __launch_bounds__(kForEachThreads) for_each_kernel(const __grid_constant__ Work work) {
  const StackIndex extent = work.extent();
  const int64_t num_threads = int64_t{gridDim.x} * kForEachThreads;
  for (int64_t count = int64_t{blockIdx.x} * kForEachThreads + threadIdx.x; count < extent.size();
       count += num_threads) {
    work(extent.nth(count));
  }
}

template <class Work>
void for_each(const Work& work, Queue queue) {
  const int64_t size = work.extent().size();
  if (size == 0) return;
  const DeviceGuard guard(queue.device_idx);
  const auto num_blocks = static_cast<int>(std::min(ceil_div(size, kForEachThreads), kMaxGridBlocks));
  for_each_kernel<<<num_blocks, kForEachThreads, 0, static_cast<cudaStream_t>(queue.stream)>>>(work);
  check(cudaGetLastError(), "launch a conversion of weights");
}

}  // namespace moesaic::gpu
