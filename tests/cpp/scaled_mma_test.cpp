// The model of SM120's block-scaled MMAs is held to the tables of their layouts, and a card to the model.
#include "format/scaled_mma.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <random>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "api/trusted_engine.h"
#include "format/known_answers.h"
#include "fragment_tables.h"

namespace moesaic {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Optional;
using testing::ThrowsMessage;

using WarpRegisters = std::array<MmaRegisters, kWarpLanes>;

// Random matrices and their product, put into registers by the tables alone. All else in them is junk.
class TabledProduct {
 public:
  TabledProduct(Packing form, unsigned seed) : form_(form), random_(seed) {
    for (MmaRegisters& lane : registers) lane.a_scales = random_(), lane.b_scales = random_();
    for (const ElementPlace& place : element_places(table(), "A"))
      a_[place.row][place.column] =
          put_element(registers[place.lane].a[place.reg], place, form != Packing::kMxfp8ForFp8);
    for (const ElementPlace& place : element_places(table(), "B"))
      b_[place.column][place.row] =
          put_element(registers[place.lane].b[place.reg], place, place.bit_width == 4);
    for (const ScalePlace& place : scale_places(table(), "SFA"))
      put_scale(registers[place.lane].a_scales, place, a_[place.row]);
    for (const ScalePlace& place : scale_places(table(), "SFB"))
      put_scale(registers[place.lane].b_scales, place, b_[place.column]);
  }

  // How many of the 128 sums the model gets wrong from these registers.
  [[nodiscard]] int count_wrong_sums() const {
    int num_wrong = 0;
    for (const ElementPlace& place : element_places(table(), "C")) {
      double expected = 1 + place.reg, size = expected;
      for (int k = 0; k < kAtomK; ++k) {
        expected += a_[place.row][k] * b_[place.column][k];
        size += std::abs(a_[place.row][k] * b_[place.column][k]);
      }
      const MmaSums sums =
          scaled_mma_sums(form_, place.lane, {1, 2, 3, 4}, [&](int lane) { return registers.at(lane); });
      num_wrong +=
          std::abs(sums[place.reg] - expected) <= 0x1p-22 * size ? 0 : 1;  // A few roundings to FP32.
    }
    return num_wrong;
  }

  WarpRegisters registers{};

 private:
  using Row = std::array<double, kAtomK>;

  [[nodiscard]] std::string_view table() const {
    return form_ == Packing::kNvfp4ForFp4   ? kNvfp4Mma
           : form_ == Packing::kMxfp4ForFp4 ? kMxfp4Mma
                                            : kMxfp8Mma;
  }

  double put_element(uint32_t& word, const ElementPlace& place, bool is_fp4) {
    const uint32_t code = is_fp4 ? random_() % 16 : random_() % 0x7F | (random_() & 0x80);
    word |= code << (place.bit_offset + (is_fp4 && place.bit_width == 8 ? 2 : 0));
    return is_fp4 ? e2m1_value(code) : e4m3_value(code);
  }

  void put_scale(uint32_t& word, const ScalePlace& place, Row& row) {
    const bool is_e4m3 = form_ == Packing::kNvfp4ForFp4;
    const uint32_t byte = is_e4m3 ? random_() % 0x7F : 112 + random_() % 32;
    word = (word & ~(0xFFU << 8 * place.byte)) | byte << 8 * place.byte;
    for (int k = place.first_k; k <= place.last_k; ++k)
      row[k] *= is_e4m3 ? e4m3_value(byte) : ue8m0_value(byte);
  }

  Packing form_;
  std::mt19937 random_;
  std::array<Row, kStripRows> a_{};
  std::array<Row, 8> b_{};
};

TEST(ScaledMma, TheModelTakesEveryNumberFromWhereTheTablesPutIt) {
  for (const Packing form : kScaledMmaForms) {
    for (unsigned seed = 0; seed < 10; ++seed)
      EXPECT_EQ(TabledProduct(form, seed).count_wrong_sums(), 0) << "seed " << seed;
  }
}

void from_next_lane(WarpRegisters& warp, uint32_t MmaRegisters::* scales) {
  for (int lane = 0; lane < kWarpLanes; lane += 2) std::swap(warp[lane].*scales, warp[lane + 1].*scales);
}

void from_next_byte(WarpRegisters& warp, uint32_t MmaRegisters::* scales) {
  for (MmaRegisters& lane : warp) lane.*scales = std::rotr(lane.*scales, 8);
}

template <class Check>
void for_each_misplacement(Check check) {
  for (const auto misplace : {from_next_lane, from_next_byte}) {
    for (const auto scales : {&MmaRegisters::a_scales, &MmaRegisters::b_scales})
      check([=](WarpRegisters& warp) { misplace(warp, scales); });
  }
}

TEST(ScaledMma, AScaleInTheWrongLaneOrByteSpoilsMostSums) {
  for (const Packing form : kScaledMmaForms) {
    for_each_misplacement([&](const auto& misplace) {
      TabledProduct product(form, 0);
      misplace(product.registers);
      EXPECT_GT(product.count_wrong_sums(), 96);
    });
  }
}

TEST(KnownAnswers, CatchACardThatReadsAnyFormsScalesFromElsewhere) {
  EXPECT_EQ(find_wrong_sum(known_answers()), std::nullopt);
  for (size_t idx = 0; idx < kScaledMmaForms.size(); ++idx) {
    for_each_misplacement([&](const auto& misplace) {
      const WarpTest questions = known_questions();
      WarpRegisters warp{};
      for (int lane = 0; lane < kWarpLanes; ++lane) warp[lane] = questions[lane].mmas[idx].registers;
      misplace(warp);
      WarpTest answers = known_answers();
      for (int lane = 0; lane < kWarpLanes; ++lane) {
        answers[lane].mmas[idx].sums =
            scaled_mma_sums(kScaledMmaForms[idx], lane, questions[lane].mmas[idx].sums,
                            [&](int other) { return warp[other]; });
      }
      EXPECT_THAT(find_wrong_sum(answers), Optional(HasSubstr("MMA gave")));
    });
  }
}

TEST(KnownAnswers, CatchNoAnswerANanAndAWrongCode) {
  EXPECT_NE(find_wrong_sum(known_questions()), std::nullopt);
  WarpTest with_nan = known_answers(), with_wrong_code = known_answers();
  with_nan[31].mmas[3].sums[3] = NAN;
  with_wrong_code[7].fp4_codes ^= 0x100;
  EXPECT_THAT(find_wrong_sum(with_nan), Optional(HasSubstr("MXFP8 x MXFP8 MMA gave nan")));
  EXPECT_THAT(find_wrong_conversion(with_wrong_code), Optional(HasSubstr("conversion to FP4")));
}

// Device 0 answers well, and device 1 badly.
class Trust : public testing::Test {
 protected:
  std::optional<Engine> engine_for(int device_idx, std::optional<Engine> asked = {},
                                   Packing packing = Packing::kNvfp4ForFp4, const char* gpu = "rtx-5090") {
    return trust_.engine_for(packing, asked, describe(gpu), device_idx);
  }
  [[nodiscard]] int num_tests() const { return num_tests_; }
  [[nodiscard]] std::string take_warnings() { return std::exchange(warnings_, {}).str(); }

 private:
  int num_tests_ = 0;
  std::ostringstream warnings_;
  EngineTrust trust_{[this](const WarpTest& questions, int device_idx) {
                       ++num_tests_;
                       return device_idx == 0 ? known_answers() : questions;
                     },
                     nullptr, warnings_};
};

TEST_F(Trust, AGoodCardIsTestedOnceAndKeepsItsEngine) {
  EXPECT_EQ(engine_for(0), std::nullopt);
  EXPECT_EQ(engine_for(0, Engine::kBlockScaled), Engine::kBlockScaled);
  EXPECT_EQ(num_tests(), 1);
  EXPECT_EQ(take_warnings(), "");
}

TEST_F(Trust, ABadCardFallsBackWithOneWarningAndSpoilsNoOther) {
  EXPECT_EQ(engine_for(1), Engine::kMma);
  EXPECT_THAT(take_warnings(), AllOf(HasSubstr("cuda:1, rtx-5090"), HasSubstr("moesaic doctor")));
  EXPECT_EQ(engine_for(1), Engine::kMma);
  EXPECT_EQ(engine_for(0), std::nullopt);
  EXPECT_EQ(take_warnings(), "");
}

TEST_F(Trust, AnEngineThatIsAskedForByNameIsNeverReplaced) {
  EXPECT_THAT([&] { engine_for(1, Engine::kBlockScaled); },
              ThrowsMessage<std::runtime_error>(HasSubstr("fails its known-answer test")));
}

TEST_F(Trust, AWrongConversionAlsoKeepsACardOffTcgen05) {
  EXPECT_EQ(engine_for(1, {}, Packing::kNvfp4ForFp4, "b200"), Engine::kMma);
  EXPECT_THAT(take_warnings(), AllOf(HasSubstr("tcgen05 fails"), HasSubstr("conversion to FP4")));
}

TEST_F(Trust, NothingIsTestedForALayerThatWouldNotUseTheInstructions) {
  EXPECT_EQ(engine_for(1, Engine::kMma), Engine::kMma);
  EXPECT_EQ(engine_for(1, {}, Packing::kNvfp4), std::nullopt);
  EXPECT_EQ(engine_for(1, {}, Packing::kNvfp4ForFp4, "h100"), std::nullopt);
  EXPECT_EQ(num_tests(), 0);
}

}  // namespace
}  // namespace moesaic
