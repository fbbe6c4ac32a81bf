#include <cuda_runtime.h>

#include <array>
#include <cstdint>

#include "bench/read.h"
#include "common/integers.h"
#include "cuda/launch.h"
#include "cuda/ptx/launch.cuh"

namespace moesaic::bench {
namespace {

// Many short blocks, each with all its loads in flight at once.
constexpr int kNumThreads = 512;
constexpr int kThreadVectors = 4;
constexpr int kBlockVectors = kNumThreads * kThreadVectors;

__global__ void read_kernel(const uint4* vectors, int64_t num_vectors, int32_t* found) {
  // Launched as a layer is. Otherwise a small layer could beat its floor by the gap between two launches.
  ptx::wait_for_earlier_kernels();
  ptx::allow_next_kernel();
  const int64_t first_idx = int64_t{blockIdx.x} * kBlockVectors + threadIdx.x;
  uint4 loaded[kThreadVectors] = {};
#pragma unroll
  for (int load = 0; load < kThreadVectors; ++load)
    if (const int64_t idx = first_idx + load * kNumThreads; idx < num_vectors)
      loaded[load] = __ldcs(vectors + idx);  // Evict first, as for weights.

  uint32_t bits = 0;
  for (const uint4& vector : loaded) bits ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  if (bits == kMarker) *found = 1;
}

}  // namespace

void read_on_gpu(Read read, int device_idx, Stream stream) {
  const gpu::DeviceGuard guard(device_idx);
  int64_t num_vectors = read.num_lines * (kLineBytes / int{sizeof(uint4)});
  const auto num_blocks = static_cast<int>(ceil_div(num_vectors, kBlockVectors));
  std::array<void*, 3> arguments{static_cast<void*>(&read.data), &num_vectors,
                                 static_cast<void*>(&read.found)};
  gpu::launch(reinterpret_cast<const void*>(read_kernel), {num_blocks, kNumThreads}, stream, arguments.data(),
              "launch the read kernel");
}

}  // namespace moesaic::bench
