#include "cuda/device.h"

#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "common/build_info.h"
#include "common/message.h"
#include "cuda/runtime.h"
#include "plan/devices.h"

namespace moesaic::gpu {
namespace {

constexpr std::string_view kEmulatedGpu = MOESAIC_EMULATED_GPU;

int attribute(cudaDeviceAttr which, int device_idx) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device_idx), "describe the device");
  return value;
}

int architecture_of(int device_idx) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, device_idx) +
         attribute(cudaDevAttrComputeCapabilityMinor, device_idx);
}

// CUDA writes 12.9 as 12090.
std::string cuda_name(int version) { return message(version / 1000, ".", version % 1000 / 10); }

// The newest CUDA that the driver supports, or 0 if there is no driver. Even one that is too old answers.
int driver_cuda_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

std::string driver_name(std::string_view release, int cuda_version) {
  return message(release.empty() ? "an unknown release" : release, " (CUDA ", cuda_name(cuda_version), ")");
}

std::string installed_driver() {
  const int cuda_version = driver_cuda_version();
  if (cuda_version == 0) return "none";
  // CUDA does not tell the release by which people know a driver. Its kernel module does, except under WSL
  // and in some sandboxes.
  std::string release;
  std::ifstream("/sys/module/nvidia/version") >> release;
  return driver_name(release, cuda_version);
}

// A runtime accepts every driver of its major version, by NVIDIA's minor-version compatibility. We ship no
// PTX, and ask the driver for nothing newer than CUDA 12.0.
std::string oldest_driver() {
  constexpr int kMajor = CUDART_VERSION / 1000;
  if (kMajor > 13) return message("one for CUDA ", kMajor, ".0");
  return driver_name(kMajor == 12 ? "525" : "580", 1000 * kMajor);
}

void check_present(int device_idx) {
  const int num_devices = count_gpus();
  if (device_idx < 0 || device_idx >= num_devices) {
    throw std::runtime_error(message("There is no device cuda:", device_idx,
                                     ". Use one from cuda:0 to cuda:", num_devices - 1, "."));
  }
}

}  // namespace

Versions versions() {
  return {
      .runtime = cuda_name(CUDART_VERSION), .driver = installed_driver(), .oldest_driver = oldest_driver()};
}

int count_gpus() {
  int num_devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&num_devices);
  if (status == cudaSuccess) return num_devices;
  cudaGetLastError();
  const int cuda_version = driver_cuda_version();
  if (cuda_version == 0) {
    throw std::runtime_error(message("CUDA finds no GPU: there is no NVIDIA driver. This build needs driver ",
                                     oldest_driver(), " or later."));
  }
  if (cuda_version / 1000 < CUDART_VERSION / 1000) {
    throw std::runtime_error(
        message("The NVIDIA driver is ", installed_driver(), ", but this build needs ", oldest_driver(),
                " or later. Update the driver, or build moesaic with an older CUDA toolkit."));
  }
  throw std::runtime_error(message("CUDA finds no GPU (", cudaGetErrorString(status),
                                   "). The NVIDIA driver is ", installed_driver(), "."));
}

void check_usable(int device_idx) {
  check_present(device_idx);
  const int architecture = architecture_of(device_idx);
  const std::string_view target = cuda_target_for(architecture);
  if (target.empty()) {
    throw std::runtime_error(message("cuda:", device_idx, " is SM", architecture, ", but the kernels need ",
                                     kSupportedArchitectures, ". Use such a GPU, or the CPU."));
  }
  if (build::kCudaTargets.find(target) == std::string_view::npos) {
    throw std::runtime_error(message("cuda:", device_idx, " is SM", architecture,
                                     ", but this build has code only for ", build::kCudaTargets,
                                     ". Build again with MOESAIC_CUDA_ARCHITECTURES=", target, "."));
  }
}

bool has_dependent_launch() {
  if (!kEmulatedGpu.empty()) {
    static const int architecture = moesaic::describe(kEmulatedGpu).architecture;
    return !is_before_hopper(architecture);
  }
  int device_idx = 0;
  check(cudaGetDevice(&device_idx), "find the current device");
  return !is_before_hopper(10 * attribute(cudaDevAttrComputeCapabilityMajor, device_idx));
}

DeviceSpec describe(int device_idx) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device_idx), "describe the device");
  DeviceSpec gpu{.name = static_cast<const char*>(properties.name),
                 .type = DeviceType::kCuda,
                 .architecture = architecture_of(device_idx),
                 .num_sms = properties.multiProcessorCount,
                 .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin)};
  if (!kEmulatedGpu.empty()) {
    const DeviceSpec model = moesaic::describe(kEmulatedGpu);
    gpu.name += message(" (emulating SM", model.architecture, ")");
    gpu.architecture = model.architecture, gpu.shared_bytes = model.shared_bytes;
  }
  return gpu;
}

}  // namespace moesaic::gpu
