// Which chip's code is being compiled.
#pragma once

#include "common/build_info.h"
#include "plan/devices.h"

namespace moesaic::ptx {

#ifdef __CUDA_ARCH__
constexpr int kInstructionSet = __CUDA_ARCH__ / 10;
#else
constexpr int kInstructionSet = 90;
#endif

// The chip whose blocks and plans these are. In an emulated build it may be a later one.
constexpr int kArchitecture = build::kEmulatedFamily != 0 ? build::kEmulatedFamily : kInstructionSet;

constexpr bool kIsBeforeHopper = is_before_hopper(kInstructionSet);
constexpr bool kHasFp8Mma = kInstructionSet == 89 || kInstructionSet >= 120;
constexpr bool kIsBlackwell = kInstructionSet >= 100;  // Its ptxas treats the same source differently.

}  // namespace moesaic::ptx
