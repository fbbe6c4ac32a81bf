// The GPU architectures that there are kernels for.
#pragma once

#include <string_view>

#include "moesaic/plan.h"

namespace moesaic {

constexpr std::string_view kSupportedArchitectures = "SM80 to SM90, SM100/103 or SM120/121";

// The nvcc target that serves an architecture, or nothing.
constexpr std::string_view cuda_target_for(int architecture) {
  switch (architecture) {
    case 80:
    case 86:
    case 87: return "80";
    case 89: return "89";
    case 90: return "90a";
    case 100:
    case 103: return "100f";
    case 120:
    case 121: return "120f";
    default: return {};
  }
}

// Ampere and Ada have no bulk copies, tensor maps, dependent launch or setmaxnreg.
constexpr bool is_before_hopper(int architecture) { return architecture < 90; }

}  // namespace moesaic
