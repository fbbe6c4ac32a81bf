#include "format/tcgen05_answers.h"

#include <cmath>
#include <limits>
#include <random>
#include <string_view>

#include "common/message.h"
#include "format/tcgen05_model.h"

namespace moesaic::tcgen05 {
namespace {

constexpr std::array<std::string_view, kForms.size()> kFormNames{
    "BF16 x BF16",   "FP16 x FP16",   "FP8 x FP8",     "scaled FP8 x FP8", "decoded BF16 x BF16",
    "NVFP4 x NVFP4", "MXFP4 x MXFP4", "MXFP4 x MXFP8", "MXFP8 x MXFP8"};

// Sums are in the tens or hundreds, and a misplaced number moves many of them by more than one.
constexpr float kMaxError = 0.125F;

// Numbers but FP4 ones lie between 0.5 and 2 in size.
uint32_t random_word(Kind kind, Element element, std::mt19937& random) {
  const auto bits = static_cast<uint32_t>(random());
  switch (element) {
    case Element::kFp16: return (bits & 0x87808780) | 0x38003800;
    case Element::kBf16: return (bits & 0x80F080F0) | 0x3F003F00;
    case Element::kE4m3: return (bits & 0x8F8F8F8F) | 0x30303030;
    case Element::kE2m1: return packs_fp4(kind) ? bits : bits & 0x3C3C3C3C;
  }
  __builtin_unreachable();
}

// Between 0.5 and 2. Bytes that the instruction should ignore hold such scales too.
uint32_t random_scales(Kind kind, std::mt19937& random) {
  const auto bits = static_cast<uint32_t>(random());
  return kind == Kind::kMxf4Nvf4 ? (bits & 0x0F0F0F0F) | 0x30303030
                                 : (bits & 0x01010101) + (bits >> 1 & 0x01010101) + 0x7E7E7E7E;
}

// A row's numbers times their scales. FP32 holds these, their products and their sums almost exactly.
using Numbers = std::array<float, kFp8AtomK>;
Numbers numbers_of(Form form, Element element, const Question::Row& row, uint32_t scales) {
  const Instruction instruction{
      form.kind, form.weights, form.tokens, kTestTokens, form.kind != Kind::kMxf4Nvf4, 0, 0};
  const int word_elements = 32 / instruction.element_bits();
  Numbers numbers{};
  for (int k = 0; k < form.steps * instruction.k(); ++k) {
    const float scale =
        has_scales(form.kind)
            ? instruction.scale(scales, 0, k).value_or(std::numeric_limits<float>::quiet_NaN())
            : 1;
    numbers[k] = instruction.value(element, row[k / word_elements], k % word_elements) * scale;
  }
  return numbers;
}

std::optional<std::string> compare(std::string_view form_name, const Answer& given, const Answer& right) {
  if (given.has_timed_out) return message("the ", form_name, " MMA never ended");
  for (int row = 0; row < kLanes; ++row) {
    for (int token = 0; token < kTestTokens; ++token) {
      if (std::abs(given.sums[row][token] - right.sums[row][token]) <= kMaxError) continue;
      return message("the ", form_name, " MMA gave ", given.sums[row][token], " for ", right.sums[row][token],
                     " in row ", row, " of token ", token);
    }
  }
  return std::nullopt;
}

}  // namespace

Question known_question(int form_idx) {
  const Form form = kForms.at(form_idx);
  std::mt19937 random(100 + form_idx);
  Question question{};
  question.form_idx = form_idx;
  for (Question::Row& row : question.weights) {
    for (uint32_t& word : row) word = random_word(form.kind, form.weights, random);
  }
  for (Question::Row& row : question.tokens) {
    for (uint32_t& word : row) word = random_word(form.kind, form.tokens, random);
  }
  for (uint32_t& word : question.weight_scales) word = random_scales(form.kind, random);
  for (uint32_t& word : question.token_scales) word = random_scales(form.kind, random);
  return question;
}

Answer known_answer(const Question& question) {
  const Form form = kForms.at(question.form_idx);
  std::array<Numbers, kTestTokens> tokens{};
  for (int token = 0; token < kTestTokens; ++token)
    tokens[token] = numbers_of(form, form.tokens, question.tokens[token], question.token_scales[token]);
  Answer answer{};
  for (int row = 0; row < kLanes; ++row) {
    const Numbers weights =
        numbers_of(form, form.weights, question.weights[row], question.weight_scales[row]);
    for (int token = 0; token < kTestTokens; ++token) {
      for (int k = 0; k < kFp8AtomK; ++k) answer.sums[row][token] += 2 * weights[k] * tokens[token][k];
    }
  }
  return answer;
}

std::optional<std::string> find_wrong_answer(const std::function<Answer(const Question&)>& answer) {
  for (int form_idx = 0; form_idx < std::ssize(kForms); ++form_idx) {
    const Question question = known_question(form_idx);
    if (auto wrong = compare(kFormNames[form_idx], answer(question), known_answer(question))) return wrong;
  }
  return std::nullopt;
}

}  // namespace moesaic::tcgen05
