// Launches a kernel that calls ptx::wait_for_earlier_kernels().
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>

#include "common/overlap.h"
#include "cuda/device.h"
#include "cuda/runtime.h"
#include "moesaic/tensor.h"

namespace moesaic::gpu {

struct LaunchShape {
  int num_blocks;
  int num_threads;
  int shared_bytes = 0;
  bool is_cooperative = false;  // All blocks are resident at once, or the launch is refused.
};

// moesaic/graphs.h says why not always.
inline bool may_overlap(Stream stream) {
  if (!has_dependent_launch()) return false;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status),
        "ask whether a stream is capturing");
  return status == cudaStreamCaptureStatusNone || may_overlap_in_graph(stream);
}

// `arguments` points to each of the kernel's arguments, and `action` completes "CUDA failed to ...".
inline void launch(const void* function, LaunchShape shape, Stream stream, void** arguments,
                   const char* action) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeCooperative;
  attributes[0].val.cooperative = shape.is_cooperative ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(shape.num_blocks),
                                  .blockDim = dim3(shape.num_threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = may_overlap(stream) ? 2U : 1U};
  check(cudaLaunchKernelExC(&config, function, arguments), action);
}

}  // namespace moesaic::gpu
