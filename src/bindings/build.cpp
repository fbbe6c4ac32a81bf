// What this build is, and what it finds on this machine.

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/string.h>

#include <string>

#include "bindings/conversions.h"
#include "common/build_info.h"
#include "cuda/device.h"
#include "moesaic/plan.h"

namespace moesaic::bindings {
namespace {

using Fields = ffi::Array<ffi::Any>;

// Those of moesaic._native.DeviceSpec.
Fields to_fields(const DeviceSpec& device) {
  return {ffi::String(device.name), device.architecture, device.num_sms, device.shared_bytes};
}

// Such as "90a;120f". If there are none, why_no_cuda() completes "because ...".
std::string cuda_targets() { return std::string(build::kCudaTargets); }
std::string why_no_cuda() { return std::string(build::kWhyNoCuda); }
std::string unserved_gpu() { return std::string(build::kUnservedGpu); }

// The runtime, the driver and the oldest driver that will do. Empty in a build without CUDA.
Fields cuda_versions() {
  if constexpr (build::kWithCuda) {
    const gpu::Versions versions = gpu::versions();
    return {ffi::String(versions.runtime), ffi::String(versions.driver), ffi::String(versions.oldest_driver)};
  }
  return {};
}

Fields device_spec(ffi::AnyView gpu) { return to_fields(to_device_spec(gpu)); }

// Those that this build has no code for too. A build without CUDA sees none.
Fields installed_gpus() {
  Fields gpus;
  if constexpr (build::kWithCuda) {
    const int num_gpus = gpu::count_gpus();
    for (int device_idx = 0; device_idx < num_gpus; ++device_idx)
      gpus.push_back(to_fields(gpu::describe(device_idx)));
  }
  return gpus;
}

}  // namespace

MOESAIC_EXPORT(cuda_targets)
MOESAIC_EXPORT(why_no_cuda)
MOESAIC_EXPORT(unserved_gpu)
MOESAIC_EXPORT(cuda_versions)
MOESAIC_EXPORT(device_spec)
MOESAIC_EXPORT(installed_gpus)

}  // namespace moesaic::bindings
