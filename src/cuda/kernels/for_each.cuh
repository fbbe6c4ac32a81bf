// Runs code that the CPU shares, a thread for each index of a stack.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/integers.h"
#include "cuda/runtime.h"
#include "format/stack.h"

namespace moesaic::gpu {

constexpr int kForEachThreads = 256;

template <class Work>
__global__ void __launch_bounds__(kForEachThreads)
    for_each_kernel(StackIndex extent, const __grid_constant__ Work work) {
  const int64_t num_threads = int64_t{gridDim.x} * kForEachThreads;
  for (int64_t count = int64_t{blockIdx.x} * kForEachThreads + threadIdx.x; count < extent.size();
       count += num_threads) {
    work(extent.nth(count));
  }
}

// Calls work(index) for every index, in any order, on the current device.
template <class Work>
void for_each(StackIndex extent, const Work& work, Stream stream) {
  if (extent.size() == 0) return;
  constexpr int64_t kMaxBlocks = 1 << 16;
  const auto num_blocks = static_cast<int>(std::min(ceil_div(extent.size(), kForEachThreads), kMaxBlocks));
  for_each_kernel<<<num_blocks, kForEachThreads, 0, static_cast<cudaStream_t>(stream)>>>(extent, work);
  check(cudaGetLastError(), "launch a conversion of weights");
}

}  // namespace moesaic::gpu
