// GPUs that can be planned for by name.

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <string_view>

#include "common/message.h"
#include "common/names.h"
#include "moesaic/plan.h"

namespace moesaic {
namespace {

struct NamedGpu {
  std::string_view name;
  int architecture, num_sms, shared_bytes;
};

constexpr int kDataCentreSharedBytes = 227 * 1024;
constexpr int kA100SharedBytes = 163 * 1024;
constexpr int kDesktopSharedBytes = 99 * 1024;

constexpr std::array kNamedGpus{
    NamedGpu{"a100", 80, 108, kA100SharedBytes},
    NamedGpu{"a10", 86, 72, kDesktopSharedBytes},
    NamedGpu{"rtx-3090", 86, 82, kDesktopSharedBytes},
    NamedGpu{"l4", 89, 58, kDesktopSharedBytes},
    NamedGpu{"l40s", 89, 142, kDesktopSharedBytes},
    NamedGpu{"rtx-4090", 89, 128, kDesktopSharedBytes},
    NamedGpu{"h20", 90, 78, kDataCentreSharedBytes},
    NamedGpu{"h100", 90, 132, kDataCentreSharedBytes},  // The SXM board.
    NamedGpu{"h200", 90, 132, kDataCentreSharedBytes},
    NamedGpu{"b200", 100, 148, kDataCentreSharedBytes},
    NamedGpu{"b300", 103, 148, kDataCentreSharedBytes},
    NamedGpu{"rtx-pro-6000", 120, 188, kDesktopSharedBytes},
    NamedGpu{"rtx-5090", 120, 170, kDesktopSharedBytes},
    NamedGpu{"rtx-5080", 120, 84, kDesktopSharedBytes},
    NamedGpu{"dgx-spark", 121, 48, kDesktopSharedBytes},
};

}  // namespace

DeviceSpec describe(std::string_view gpu_name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const NamedGpu& gpu : kNamedGpus) {
    if (!std::ranges::equal(gpu.name, gpu_name, {}, {}, lower)) continue;
    return {.name = std::string(gpu.name),
            .type = DeviceType::kCuda,
            .architecture = gpu.architecture,
            .num_sms = gpu.num_sms,
            .shared_bytes = gpu.shared_bytes};
  }
  std::array<std::string_view, kNamedGpus.size()> names;
  std::ranges::transform(kNamedGpus, names.begin(), &NamedGpu::name);
  refuse("gpu is '", gpu_name, "', which is not a known name. Use ", one_of(names),
         ", or a device of this machine.");
}

}  // namespace moesaic
