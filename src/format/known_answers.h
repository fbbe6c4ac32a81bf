// A test of instructions that emulation cannot vouch for: block_scaled's MMAs, and the conversion to FP4,
// which tcgen05 needs too. One warp of a GPU answers, and the host marks.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "format/layout.h"
#include "format/scaled_mma.h"

namespace moesaic {

constexpr std::array kScaledMmaForms{Packing::kNvfp4ForFp4, Packing::kMxfp4ForFp4, Packing::kMxfp4ForFp8,
                                     Packing::kMxfp8ForFp8};

struct LaneTest {
  struct Mma {
    MmaRegisters registers;
    MmaSums sums;  // Before the instruction in a question, and after it in an answer.
  };
  std::array<Mma, kScaledMmaForms.size()> mmas;
  std::array<float, 8> values;
  uint32_t fp4_codes;  // Of the values, in an answer.
};
using WarpTest = std::array<LaneTest, kWarpLanes>;

WarpTest known_questions();
WarpTest known_answers();

// Each describes the first that is wrong, if any is.
std::optional<std::string> find_wrong_sum(const WarpTest& answers);
std::optional<std::string> find_wrong_conversion(const WarpTest& answers);

}  // namespace moesaic
