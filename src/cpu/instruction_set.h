// The instruction sets that the main loop is compiled for.
#pragma once

#include <span>
#include <string_view>

#include "cpu/strip.h"

namespace moesaic::cpu {

struct InstructionSet {
  std::string_view name;
  void (*multiply_strip)(const StripProduct& product);
};

// Those that this processor has, from the baseline to the widest.
std::span<const InstructionSet> supported_instruction_sets();

}  // namespace moesaic::cpu
