// What users call the values of our enumerations, in arguments and in messages.
#pragma once

#include <array>
#include <cstddef>
#include <ostream>
#include <string>
#include <string_view>

#include "common/message.h"
#include "moesaic/formats.h"
#include "moesaic/plan.h"

namespace moesaic {

// In the order of the enumerators.
constexpr auto names_of(DType /*type*/) {
  return std::to_array<std::string_view>(
      {"uint8", "float8_e4m3fn", "bfloat16", "float16", "float32", "float64", "int32", "int64"});
}
constexpr auto names_of(Format /*type*/) {
  return std::to_array<std::string_view>(
      {"nvfp4", "mxfp4", "mxfp8", "fp8_block", "fp8_channel", "fp8_tensor", "bf16", "fp16", "int4", "int8"});
}
constexpr auto names_of(InputFormat /*type*/) {
  return std::to_array<std::string_view>(
      {"None", "nvfp4", "mxfp4", "mxfp8", "fp8_block", "fp8_block_ue8m0", "fp8_channel", "fp8_tensor"});
}
constexpr auto names_of(ActivationKind /*type*/) {
  return std::to_array<std::string_view>(
      {"swiglu", "swiglu_oai", "swiglu_step", "geglu", "geglu_tanh", "relu2"});
}
constexpr auto names_of(Engine /*type*/) {
  return std::to_array<std::string_view>({"cpu", "mma", "wgmma", "block_scaled", "wgmma_wide", "tcgen05"});
}

template <class Enum>
concept Named = requires(Enum value) { names_of(value); };

template <Named Enum>
std::ostream& operator<<(std::ostream& text, Enum value) {
  return text << names_of(value).at(static_cast<size_t>(value));
}

inline std::ostream& operator<<(std::ostream& text, Device device) {
  return device.type == DeviceType::kCpu ? text << "cpu" : text << "cuda:" << device.index;
}

// "a, b or c".
template <class Range>
std::string one_of(const Range& choices) {
  std::string text;
  size_t num_left = std::size(choices);
  for (const auto& choice : choices) {
    text += message(choice);
    if (--num_left > 0) text += num_left == 1 ? " or " : ", ";
  }
  return text;
}

template <Named Enum>
Enum parse(std::string_view argument, std::string_view name) {
  const auto names = names_of(Enum{});
  for (size_t idx = 0; idx < names.size(); ++idx) {
    if (names[idx] == name) return static_cast<Enum>(idx);
  }
  refuse(argument, " is '", name, "', which is not supported. Use ", one_of(names), ".");
}

}  // namespace moesaic
