#include "format/known_answers.h"

#include <cmath>
#include <cstddef>
#include <random>
#include <string_view>

#include "common/message.h"

namespace moesaic {
namespace {

constexpr std::array<std::string_view, kScaledMmaForms.size()> kFormNames{"NVFP4 x NVFP4", "MXFP4 x MXFP4",
                                                                          "MXFP4 x MXFP8", "MXFP8 x MXFP8"};

// Sums are in the hundreds, and a misplaced number moves them by as much. This is room for an order of
// adding that keeps fewer bits than FP32.
constexpr float kMaxError = 0.25F;

// FP8 codes lie between 0.5 and 2 in size, and scales between 0.5 and 4. Lanes and bytes that the
// instruction should ignore hold such scales too.
MmaRegisters random_registers(Packing form, std::mt19937& random) {
  const auto bits = [&](uint32_t mask, uint32_t fixed) {
    return (static_cast<uint32_t>(random()) & mask) + fixed;
  };
  const auto b = [&] { return register_elements(form) == 8 ? bits(~0U, 0) : bits(0x8F8F8F8F, 0x30303030); };
  const auto a = [&] { return form == Packing::kMxfp4ForFp8 ? bits(0x3C3C3C3C, 0) : b(); };
  const auto scales = [&] {
    return form == Packing::kNvfp4ForFp4 ? bits(0x0F0F0F0F, 0x30303030) : bits(0x03030303, 0x7E7E7E7E);
  };
  return {.a = {a(), a(), a(), a()}, .b = {b(), b()}, .a_scales = scales(), .b_scales = scales()};
}

}  // namespace

WarpTest known_questions() {
  std::mt19937 random(120);
  WarpTest questions{};
  // Sixteenths from -8 to 8 take in every code, every tie, and saturation.
  for (int sixteenths = -128; LaneTest& lane : questions) {
    for (size_t idx = 0; idx < kScaledMmaForms.size(); ++idx) {
      lane.mmas[idx].registers = random_registers(kScaledMmaForms[idx], random);
      for (float& sum : lane.mmas[idx].sums) sum = static_cast<float>(random() % 100);
    }
    for (int idx = 0; float& value : lane.values)
      value = static_cast<float>(sixteenths + kWarpLanes * idx++) / 16;
    ++sixteenths;
  }
  return questions;
}

WarpTest known_answers() {
  WarpTest answers = known_questions();
  for (int lane_idx = 0; LaneTest& lane : answers) {
    for (size_t idx = 0; idx < kScaledMmaForms.size(); ++idx) {
      lane.mmas[idx].sums = scaled_mma_sums(kScaledMmaForms[idx], lane_idx, lane.mmas[idx].sums,
                                            [&](int other) { return answers[other].mmas[idx].registers; });
    }
    for (int idx = 0; const float value : lane.values) lane.fp4_codes |= e2m1_code(value) << 4 * idx++;
    ++lane_idx;
  }
  return answers;
}

std::optional<std::string> find_wrong_sum(const WarpTest& answers) {
  const WarpTest known = known_answers();
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (size_t idx = 0; idx < kScaledMmaForms.size(); ++idx) {
      const MmaSums &given = answers[lane].mmas[idx].sums, &right = known[lane].mmas[idx].sums;
      for (size_t reg = 0; reg < right.size(); ++reg) {
        if (std::abs(given[reg] - right[reg]) <= kMaxError) continue;
        return message("the ", kFormNames[idx], " MMA gave ", given[reg], " for ", right[reg], " in sum ",
                       reg, " of lane ", lane);
      }
    }
  }
  return std::nullopt;
}

std::optional<std::string> find_wrong_conversion(const WarpTest& answers) {
  const WarpTest known = known_answers();
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const uint32_t given = answers[lane].fp4_codes, right = known[lane].fp4_codes;
    if (given != right)
      return message("the conversion to FP4 gave the word ", given, " for ", right, " in lane ", lane);
  }
  return std::nullopt;
}

}  // namespace moesaic
