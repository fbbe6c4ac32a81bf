#include <cuda_runtime.h>

#include <cstdint>

#include "bench/read.h"
#include "common/integers.h"
#include "cuda/runtime.h"

namespace moesaic::bench {
namespace {

// Many short blocks, each with all its loads in flight at once.
constexpr int kNumThreads = 512;
constexpr int kThreadVectors = 4;
constexpr int kBlockVectors = kNumThreads * kThreadVectors;

__global__ void read_kernel(const uint4* vectors, int64_t num_vectors, int32_t* found) {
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
  const int64_t num_vectors = read.num_lines * (kLineBytes / int{sizeof(uint4)});
  const auto num_blocks = static_cast<unsigned>(ceil_div(num_vectors, kBlockVectors));
  read_kernel<<<num_blocks, kNumThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<const uint4*>(read.data), num_vectors, read.found);
  gpu::check(cudaGetLastError(), "launch the read kernel");
}

}  // namespace moesaic::bench
