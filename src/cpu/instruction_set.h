// The instruction sets that the main loop, quantising and packing are compiled for.
#pragma once

#include <span>
#include <string_view>

#include "cpu/convert_steps.h"
#include "cpu/strip.h"

namespace moesaic::cpu {

struct InstructionSet {
  std::string_view name;
  const MainLoop& fp32_loop;
  const Epilogue& epilogue;
  const ConvertSteps& convert_steps;
  const MainLoop* bf16_loop = nullptr;
  bool (*is_for_bf16_loop)(Packing packing) = nullptr;

  [[nodiscard]] const MainLoop& main_loop(Packing packing) const {
    return bf16_loop != nullptr && is_for_bf16_loop(packing) ? *bf16_loop : fp32_loop;
  }
};

// Those that this processor has, from the baseline to its fastest.
std::span<const InstructionSet> supported_instruction_sets();

}  // namespace moesaic::cpu
