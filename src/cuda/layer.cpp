#include "cuda/layer.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>
#include <set>

#include "cuda/counters.h"
#include "cuda/kernels/layer.h"
#include "cuda/runtime.h"

namespace moesaic::gpu {
namespace {

// Whether rows of 16-bit numbers can be read and written 16 bytes at a time.
bool is_in_vectors(const StridedMatrix& matrix) {
  constexpr int64_t kVectorElements = 8, kMaxRowStride = INT32_MAX;  // The loader's row_bytes has 32 bits.
  return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && matrix.column_stride == 1 &&
         matrix.row_stride % kVectorElements == 0 && matrix.row_stride >= 0 &&
         matrix.row_stride <= kMaxRowStride;
}

}  // namespace

void prepare_layer(int device_idx) {
  static std::mutex mutex;
  static std::set<int> prepared;
  const std::scoped_lock lock(mutex);
  if (prepared.contains(device_idx)) return;

  const DeviceGuard guard(device_idx);
  int shared_bytes = 0;
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device_idx),
        "ask for the size of shared memory");
  for (const LayerKernel& kernel : layer_kernels()) {
    // This also loads the kernel, which CUDA would otherwise leave to the first launch.
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "load the layer kernel (was moesaic built for this GPU?)");
  }
  reserve_counters(device_idx);
  prepared.insert(device_idx);
}

void run_moe(const ExpertLayout& layout, const LaunchPlan& plan, const MoeCall& call, int device_idx,
             Stream stream) {
  const DeviceGuard guard(device_idx);
  auto* const cuda_stream = static_cast<cudaStream_t>(stream);
  LayerParams params{.call = call,
                     .layout = layout,
                     .plan = plan,
                     .counters = counters_for(device_idx, cuda_stream),
                     .group_counters = nullptr,
                     .stages_tokens = !is_in_vectors(call.x),
                     .is_out_in_vectors = is_in_vectors(call.out)};
  params.group_counters = plan.sorts_in_every_block ? params.counters->groups.data()
                                                    : params.workspace<int>(plan.workspace.group_counters);

  // Dealt tasks may wait for any block, so all must be resident at once.
  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = plan.deals_tasks ? 1 : 0;
  const cudaLaunchConfig_t config{.gridDim = dim3(plan.num_blocks),
                                  .blockDim = dim3(kNumLayerThreads),
                                  .dynamicSmemBytes = static_cast<size_t>(plan.shared_bytes()),
                                  .stream = cuda_stream,
                                  .attrs = &cooperative,
                                  .numAttrs = 1};
  std::array<void*, 1> arguments{&params};
  const void* function = std::ranges::find(layer_kernels(), plan.engine, &LayerKernel::engine)->function;
  check(cudaLaunchKernelExC(&config, function, arguments.data()), "launch the layer");
}

}  // namespace moesaic::gpu
