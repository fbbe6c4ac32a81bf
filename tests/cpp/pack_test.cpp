// Packed weights, read back as a kernel reads them, are the checkpoint's.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <set>
#include <stdexcept>
#include <utility>
#include <vector>

#include "format/layout.h"
#include "format/nvfp4.h"
#include "plan/problem.h"
#include "test_layer.h"

namespace moesaic {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

template <class Visit>
void for_each_place_in_an_atom(Visit visit) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int step = 0; step < kAtomSteps; ++step) {
      for (int half_idx = 0; half_idx < 8; ++half_idx) visit(lane, step, half_idx / 2, half_idx % 2);
    }
  }
}

template <class Value>
Value read_at(const uint8_t* bytes) {
  Value value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// With its padding, and less its global scales.
std::vector<std::vector<float>> unpack(const uint8_t* expert, const GemmLayout& gemm) {
  std::vector matrix(gemm.num_strips * kStripRows, std::vector<float>(gemm.num_atoms * kAtomK));
  for (int strip_idx = 0; strip_idx < gemm.num_strips; ++strip_idx) {
    for (int atom_idx = 0; atom_idx < gemm.num_atoms; ++atom_idx) {
      const auto atom =
          read_at<Nvfp4::Atom>(expert + gemm.atom_offset(strip_idx, atom_idx, sizeof(Nvfp4::Atom)));
      for_each_place_in_an_atom([&](int lane, int step, int reg, int half) {
        const auto [row, k] = atom_position(lane, step, reg, half);
        const uint32_t codes = Nvfp4::unpack_codes(atom.codes[lane][step])[reg];
        const uint32_t scales = Nvfp4::unpack_scales(atom.scales[row / 2][step / 2], step);
        const float product = bf16_value(codes >> 16 * half) * bf16_value(scales >> 16 * (row % 2));
        matrix[strip_idx * kStripRows + row][atom_idx * kAtomK + k] =
            bf16_value(bf16_code(product)) * Nvfp4::kDecodeFactor;
      });
    }
  }
  return matrix;
}

// Zero outside the matrix.
float weight_at(const TestMatrices& matrices, int64_t expert_idx, int64_t row, int64_t k) {
  if (row >= matrices.num_rows || k >= matrices.k) return 0;
  const int64_t idx = (expert_idx * matrices.num_rows + row) * matrices.k + k;
  return Nvfp4::value(matrices.data[idx / 2] >> idx % 2 * 4 & 15, matrices.scales[idx / 16]);
}

void expect_round_trip(TestLayer& layer) {
  layer.pack();
  const ExpertLayout layout = layout_of(layer.config);
  for (int expert_idx = 0; expert_idx < layout.num_experts; ++expert_idx) {
    const uint8_t* expert = layer.packed_bytes.data() + expert_idx * layout.expert_bytes;
    const auto fc1 = unpack(expert, layout.fc1), fc2 = unpack(expert, layout.fc2);
    for (int row = 0; row < std::ssize(fc1); ++row) {
      for (int k = 0; k < std::ssize(fc1[row]); ++k) {
        ASSERT_EQ(fc1[row][k], weight_at(row % 2 == 0 ? layer.gate : layer.up, expert_idx, row / 2, k))
            << "FC1 " << row << ", " << k;
      }
    }
    for (int row = 0; row < std::ssize(fc2); ++row) {
      for (int k = 0; k < std::ssize(fc2[row]); ++k) {
        ASSERT_EQ(fc2[row][k], weight_at(layer.down, expert_idx, row, k)) << "FC2 " << row << ", " << k;
      }
    }
  }
}

TEST(Layout, AnAtomHoldsEachOfItsWeightsOnce) {
  std::set<std::pair<int, int>> places;
  int num_places = 0;
  for_each_place_in_an_atom([&](int lane, int step, int reg, int half) {
    const auto [row, k] = atom_position(lane, step, reg, half);
    EXPECT_TRUE(0 <= row && row < kStripRows && 0 <= k && k < kAtomK) << row << ", " << k;
    places.emplace(row, k);
    ++num_places;
  });
  EXPECT_EQ(num_places, kStripRows * kAtomK);
  EXPECT_EQ(places.size(), kStripRows * kAtomK);
}

TEST(Layout, AtomsFillAnExpertWithNoGapOrOverlap) {
  const ExpertLayout layout = layout_of({.hidden = 208, .intermediate = 80, .num_experts = 1});
  int64_t next_offset = layout.fc1.atoms_offset;
  for (const GemmLayout& gemm : {layout.fc1, layout.fc2}) {
    for (int idx = 0; idx < gemm.num_strips * gemm.num_atoms; ++idx, next_offset += layout.atom_bytes) {
      ASSERT_EQ(gemm.atom_offset(idx / gemm.num_atoms, idx % gemm.num_atoms, layout.atom_bytes), next_offset);
    }
  }
  EXPECT_EQ(next_offset, layout.expert_bytes);
}

// Row r has scale r throughout, with -0 in place of NaN, and expert e rotates the codes by e.
TEST(Pack, EveryCodeMeetsEveryScaleInEveryPlaceOfAWord) {
  TestLayer layer(16, 128, 128);
  for (TestMatrices* matrices : {&layer.gate, &layer.up, &layer.down}) {
    for (size_t idx = 0; idx < matrices->data.size(); ++idx) {
      const size_t row = idx / 64 % 128, code = 2 * idx + idx / (64 * 128);
      matrices->data[idx] = code % 16 | (code + 1) % 16 << 4;
      matrices->scales[idx / 8] = row == 0x7F ? 0x80 : row;
    }
  }
  expect_round_trip(layer);
}

TEST(Pack, RaggedShapesArePaddedWithZeros) {
  std::mt19937 random(0);
  for (const auto& [hidden, intermediate] : {std::pair{16, 16}, {208, 80}, {64, 176}, {272, 32}}) {
    TestLayer layer(3, hidden, intermediate);
    for (TestMatrices* matrices : {&layer.gate, &layer.up, &layer.down}) {
      std::ranges::generate(matrices->data, [&] { return random() % 256; });
      std::ranges::generate(matrices->scales, [&] { return random() % 0x7F; });
    }
    expect_round_trip(layer);
  }
}

TEST(Pack, TheHeaderHoldsTheGlobalScalesAsTheyAreAndOtherwiseZeros) {
  TestLayer layer(2, 16, 16);
  layer.gate.global_scales[1] = 1e-4F;
  layer.up.global_scales[1] = 1e-3F;
  layer.down.global_scales[1] = -3.0F;
  layer.pack();
  const ExpertLayout layout = layout_of(layer.config);
  const uint8_t* expert = layer.packed_bytes.data() + layout.expert_bytes;
  EXPECT_THAT(read_at<RowScales>(expert + layout.fc1.scales_offset), testing::FieldsAre(1e-4F, 1e-3F));
  EXPECT_THAT(read_at<RowScales>(expert + layout.fc2.scales_offset), testing::FieldsAre(-3.0F, -3.0F));
  EXPECT_THAT(std::vector(expert + 2 * sizeof(RowScales), expert + layout.fc1.atoms_offset), Each(0));
}

TEST(Pack, OnlyAWeightThatIsReallyBeyondBf16IsRefusedAndThenNothingIsWritten) {
  TestLayer layer(2, 32, 16);
  layer.down.global_scales[1] = 1e36F;
  layer.down.scales.back() = 0x70;  // 128, so that a code of 2 fits and a code of 3 does not.
  layer.down.data.back() = 0x52;
  EXPECT_THAT([&] { layer.pack(); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("expert 1, row 31, block 0")));
  EXPECT_THAT(layer.packed_bytes, Each(TestLayer::kUnwritten));

  layer.down.data.back() = 0x42;
  expect_round_trip(layer);
}

}  // namespace
}  // namespace moesaic
