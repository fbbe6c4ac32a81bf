// Where SM120's block-scaled MMAs take their operands from, as tests/data/sm120_fragments has it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/message.h"

namespace moesaic {

constexpr std::string_view kNvfp4Mma = "mxf4nvf4_m16n8k64_4x_ue4m3";
constexpr std::string_view kMxfp4Mma = "mxf4nvf4_m16n8k64_2x_ue8m0";
constexpr std::string_view kMxfp8Mma = "mxf8f6f4_m16n8k32_1x_ue8m0";  // Also for E2M1, in a byte's bits 5..2.

// (row, column) is (m, k) in A, (k, n) in B, and (m, n) in C and D.
struct ElementPlace {
  int lane, reg, idx, bit_offset, bit_width, row, column;

  [[nodiscard]] uint32_t bits_of(uint32_t word) const { return word >> bit_offset & ~0U >> (32 - bit_width); }
};

// (row, column) is (m, block) in SFA, and (block, n) in SFB. The block includes `last_k`.
struct ScalePlace {
  int lane, byte, row, column, first_k, last_k;
};

template <size_t kNumFields>
std::vector<std::array<int, kNumFields>> read_fragment_table(std::string_view form,
                                                             std::string_view operand) {
  const std::string path = message(MOESAIC_TEST_DATA "/sm120_fragments/", form, "_", operand, ".csv");
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line)) throw std::runtime_error(message("Cannot read the header of ", path));
  std::vector<std::array<int, kNumFields>> lines;
  while (std::getline(file, line)) {
    std::ranges::replace(line, ',', ' ');
    std::istringstream fields(line);
    for (int& field : lines.emplace_back()) fields >> field;
    if (!fields)
      throw std::runtime_error(message(path, " has a line without ", kNumFields, " numbers: ", line));
  }
  return lines;
}

// Each element of "A", "B" or "C", once.
inline std::vector<ElementPlace> element_places(std::string_view form, std::string_view operand) {
  std::vector<ElementPlace> places;
  for (const auto& [lane, reg, idx, bit_offset, bit_width, row, column] :
       read_fragment_table<7>(form, operand)) {
    places.push_back({lane, reg, idx, bit_offset, bit_width, row, column});
  }
  return places;
}

// Each scale of "SFA" or "SFB", once, with the instruction's selectors at zero, as the engine has them.
inline std::vector<ScalePlace> scale_places(std::string_view form, std::string_view operand) {
  std::vector<ScalePlace> places;
  for (const auto& [thread_id, byte_id, lane, byte, row, column, first_k, last_k] :
       read_fragment_table<8>(form, operand)) {
    if (thread_id == 0 && byte_id == 0) {
      places.push_back({lane, byte, row, column, first_k, last_k});
    }
  }
  return places;
}

}  // namespace moesaic
