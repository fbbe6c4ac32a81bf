// The instruction sets that the main loop and quantising are compiled for.
#pragma once

#include <span>
#include <string_view>

#include "cpu/quantize_steps.h"
#include "cpu/strip.h"

namespace moesaic::cpu {

struct InstructionSet {
  std::string_view name;
  void (*multiply_strip)(const StripProduct& product);
  const QuantizeSteps& quantize_steps;
};

// Those that this processor has, from the baseline to the widest.
std::span<const InstructionSet> supported_instruction_sets();

}  // namespace moesaic::cpu
