#include "api/device.h"

#include <stdexcept>

#include "common/build_info.h"
#include "common/message.h"
#include "cpu/layer.h"
#include "cuda/device.h"
#include "moesaic/plan.h"

namespace moesaic {

void check_usable(Device device) {
  if (device.type == DeviceType::kCpu) return;
  if constexpr (build::kWithCuda) {
    gpu::check_usable(device.index);
  } else {
    throw std::runtime_error(message("moesaic was built for the CPU alone, because ", build::kWhyNoCuda));
  }
}

DeviceSpec describe(Device device) {
  check_usable(device);
  if constexpr (build::kWithCuda) {
    if (device.type == DeviceType::kCuda) return gpu::describe(device.index);
  }
  return cpu::describe();
}

}  // namespace moesaic
