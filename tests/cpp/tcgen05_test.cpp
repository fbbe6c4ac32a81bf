// What a host can check of tcgen05: what its model refuses, its use of tensor memory, and its known answers.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "api/trusted_engine.h"
#include "format/tcgen05_answers.h"
#include "format/tcgen05_model.h"
#include "plan/engines.h"
#include "plan/tensor_memory.h"

namespace moesaic::tcgen05 {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Optional;
using testing::ThrowsMessage;

TEST(Tcgen05Model, RefusesEveryReservedBit) {
  for (const Form form : kForms) {
    const uint32_t instruction = instruction_descriptor(form, 32, 0);
    ASSERT_TRUE(decode_instruction(form.kind, instruction));
    for (const int bit : {0, 1, 2, 3, 6, 13, 14, 15, 16, 17, 24, 28, 31})
      EXPECT_FALSE(decode_instruction(form.kind, instruction ^ 1U << bit)) << bit;
    const uint64_t rows = rows_descriptor(4096, form.row_bytes());
    ASSERT_TRUE(decode_rows(rows));
    for (const int bit : {3, 14, 15, 30, 31, 46, 47, 48, 49, 50, 51, 52, 53, 60, 61})
      EXPECT_FALSE(decode_rows(rows ^ uint64_t{1} << bit)) << bit;
  }
}

TEST(Tcgen05Model, RefusesAScaleThatAKindCannotHave) {
  EXPECT_FALSE(decode_instruction(Kind::kMxf4, instruction_descriptor(kMxfp4Form, 32, 1)));
  EXPECT_FALSE(decode_instruction(Kind::kMxf4Nvf4, instruction_descriptor(kNvfp4Form, 32, 2)));
  const Instruction nvfp4 =
      decode_instruction(Kind::kMxf4Nvf4, instruction_descriptor(kNvfp4Form, 32, 0)).value_or(Instruction{});
  EXPECT_EQ(nvfp4.scale(0xB840, 0, 15), 2);
  EXPECT_EQ(nvfp4.scale(0xB840, 0, 16), std::nullopt);
}

void expect_apart(const ColumnPlan& plan, Form form) {
  const BufferLayout buffer(form);
  std::vector<int> uses(kColumns);
  const auto use = [&](int first, int count, int alignment) {
    ASSERT_LE(first + count, kColumns);
    EXPECT_EQ(first % alignment, 0);
    for (int column = first; column < first + count; ++column) EXPECT_EQ(++uses[column], 1) << column;
  };
  for (int half = 0; half < plan.num_sets * kHalves; ++half)
    use(plan.sums(half / kHalves, half % kHalves), plan.max_tokens, kColumnAlignment);
  if (!buffer.is_fed()) return;
  ASSERT_GE(plan.num_buffers(), 2);
  ASSERT_LE(plan.num_buffers(), kMaxBuffers);
  for (int idx = 0; idx < plan.num_buffers() * buffer.atoms(); ++idx) {
    const int first = plan.buffer(idx / buffer.atoms()), atom = idx % buffer.atoms();
    for (int half = 0; half < kHalves; ++half) {
      use(first + buffer.weights(atom, half), buffer.weight_columns, kColumnAlignment);
      if (has_scales(form.kind)) use(first + buffer.weight_scales(atom, half), kScaleColumns, kScaleColumns);
    }
    if (has_scales(form.kind)) use(first + buffer.token_scales(atom), kScaleColumns, kScaleColumns);
  }
}

TEST(TensorMemory, EveryPackingsColumnsAreApartAlignedAndTheSameAsItsTiles) {
  for (int idx = 0; idx <= static_cast<int>(Packing::kInt4AsFp8); ++idx) {
    const auto packing = static_cast<Packing>(idx);
    if (!has_engine(packing, Engine::kTcgen05)) continue;
    SCOPED_TRACE(idx);
    const TileRules rules = tile_rules(Engine::kTcgen05, packing, 100);
    const Form form = form_of(packing);
    EXPECT_EQ(std::ranges::count(kForms, form), 1);  // So a card is asked about it.
    EXPECT_EQ(form.row_bytes(), token_bytes(rules.operand));
    EXPECT_LE(rules.max_tokens(), column_plan(packing).max_tokens);
    expect_apart(column_plan(packing), form);
  }
  expect_apart(column_plan(Packing::kFp8ForFp8), kScaledFp8Form);
}

TEST(TensorMemory, TheBlocksRegistersAddUp) {
  constexpr int kStartRegisters = 65'536 / kTensorBlock.num_threads() / 8 * 8;
  EXPECT_EQ(kTensorBlock.math_threads() * (kTensorBlock.math_registers - kStartRegisters),
            (kTensorBlock.num_threads() - kTensorBlock.math_threads()) *
                (kStartRegisters - kTensorBlock.other_registers));
}

// Otherwise a sound card would fail them.
TEST(Tcgen05Answers, AreWhatAModelOfTheChipsArithmeticGives) {
  std::vector<Answer> answers(kForms.size());
  for (int idx = 0; idx < std::ssize(kForms); ++idx) answers[idx] = known_answer(known_question(idx));
  std::ifstream file(MOESAIC_TEST_DATA "/tcgen05_sums.txt");
  size_t num_lines = 0, form_idx = 0, row = 0, token = 0;
  for (float sum = 0; file >> form_idx >> row >> token >> sum; ++num_lines)
    EXPECT_NEAR(answers.at(form_idx).sums.at(row).at(token), sum, 1e-3);
  EXPECT_EQ(num_lines, 12 * kForms.size());
}

// A card that computes one form on other operands than it was given.
template <class Spoil>
std::optional<std::string> verdict_if(Form form, Spoil spoil) {
  return find_wrong_answer([&](Question question) {
    if (kForms.at(question.form_idx) == form) spoil(question);
    return known_answer(question);
  });
}

TEST(Tcgen05Answers, NoticeAMisplacedNumberOrScale) {
  EXPECT_EQ(find_wrong_answer(known_answer), std::nullopt);
  EXPECT_THAT(verdict_if(kDecodedForm,
                         [](Question& asked) { std::swap(asked.weights[127][0], asked.weights[127][4]); }),
              Optional(AllOf(HasSubstr("decoded BF16 x BF16 MMA gave"), HasSubstr("row 127"))));
  EXPECT_THAT(verdict_if(kMxfp4ByFp8Form, [](Question& asked) { asked.weights[3][15] >>= 2; }),
              Optional(HasSubstr("MXFP4 x MXFP8")));
  EXPECT_THAT(verdict_if(kNvfp4Form, [](Question& asked) { asked.token_scales[40] = asked.token_scales[8]; }),
              Optional(AllOf(HasSubstr("NVFP4 x NVFP4"), HasSubstr("token 40"))));
  const auto first_byte_throughout = [](Question& asked) {
    for (uint32_t& word : asked.weight_scales) word = (word & 255) * 0x01010101;
  };
  for (const Form form : {kScaledFp8Form, kMxfp4Form, kMxfp8Form})
    EXPECT_NE(verdict_if(form, first_byte_throughout), std::nullopt);
}

TEST(Tcgen05Answers, NoticeANanAndAnMmaThatNeverEnds) {
  const auto verdict_on = [](auto spoil) {
    return find_wrong_answer([&](const Question& question) {
      Answer answer = known_answer(question);
      spoil(answer);
      return answer;
    });
  };
  EXPECT_THAT(verdict_on([](Answer& given) { given.sums[5][6] = NAN; }), Optional(HasSubstr("gave nan")));
  EXPECT_THAT(verdict_on([](Answer& given) { given.has_timed_out = true; }),
              Optional(HasSubstr("never ended")));
}

TEST(Tcgen05Answers, ACardThatFailsThemFallsBackToMmaWithOneWarning) {
  std::ostringstream warnings;
  const auto answer = [](const Question& question, int device_idx) {
    return device_idx == 0 ? known_answer(question) : Answer{};
  };
  EngineTrust trust([](const WarpTest&, int) { return known_answers(); }, answer, warnings);
  const DeviceSpec gpu = describe("b200");
  EXPECT_EQ(trust.engine_for(Packing::kBf16, {}, gpu, 0), std::nullopt);
  EXPECT_EQ(trust.engine_for(Packing::kInt4AsFp8, {}, gpu, 1), std::nullopt);  // It never takes tcgen05.
  EXPECT_EQ(warnings.str(), "");
  EXPECT_EQ(trust.engine_for(Packing::kBf16, {}, gpu, 1), Engine::kMma);
  EXPECT_EQ(trust.engine_for(Packing::kNvfp4ForFp4, {}, gpu, 1), Engine::kMma);
  EXPECT_THAT(warnings.str(), HasSubstr("tcgen05 fails its known-answer test on cuda:1, b200"));
  EXPECT_EQ(std::ranges::count(warnings.str(), '\n'), 1);
  EXPECT_THAT([&] { trust.engine_for(Packing::kBf16, Engine::kTcgen05, gpu, 1); },
              ThrowsMessage<std::runtime_error>(HasSubstr("use engine 'mma'")));
}

}  // namespace
}  // namespace moesaic::tcgen05
