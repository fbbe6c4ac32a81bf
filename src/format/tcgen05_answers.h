// A test of each form of tcgen05's MMA, with the loads and stores around it: the part of that engine which
// emulation cannot vouch for. One block of a GPU answers, and the host marks.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "format/tcgen05.h"

namespace moesaic::tcgen05 {

inline constexpr std::array kForms{kBf16Form,  kFp16Form,  kFp8Form,        kScaledFp8Form, kDecodedForm,
                                   kNvfp4Form, kMxfp4Form, kMxfp4ByFp8Form, kMxfp8Form};

constexpr int kTestTokens = 48;  // Their scales reach a second column.

// One atom, in plain rows, of which a form reads its row_bytes(). It is multiplied twice, into the same sums.
struct Question {
  using Row = std::array<uint32_t, kLineBytes / 4>;

  int form_idx;
  std::array<Row, kLanes> weights;
  std::array<Row, kTestTokens> tokens;
  std::array<uint32_t, kLanes> weight_scales, token_scales;
};

struct Answer {
  bool has_timed_out;
  std::array<std::array<float, kTestTokens>, kLanes> sums;
};

Question known_question(int form_idx);
Answer known_answer(const Question& question);

// Asks every question, and describes the first answer that is wrong, if any is.
std::optional<std::string> find_wrong_answer(const std::function<Answer(const Question&)>& answer);

}  // namespace moesaic::tcgen05
