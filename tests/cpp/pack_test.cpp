// Packed weights, read back as a kernel reads them, are the checkpoint's.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/packing.h"
#include "api/quantized_argument.h"
#include "common/names.h"
#include "format/packings.h"
#include "fragment_tables.h"

namespace moesaic {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Row-major matrices with the memory behind them. Every weight and scale starts as 1.
struct Matrices {
  Matrices(Format format, StackIndex shape) : Matrices(format, shape, traits_of(format).block) {}
  Matrices(Format format, StackIndex shape, ScaleBlock block) : format(format), shape(shape) {
    const FormatTraits traits = traits_of(format);
    const bool is_fp4 = traits.code_bits == 4;
    grid = MatrixStack{format, shape, block}.num_blocks();
    codes.assign(shape.size() / (is_fp4 ? 2 : 1), is_fp4 ? 0x22 : 0x38);
    halves.assign(shape.size(), format == Format::kBf16 ? 0x3F80 : 0x3C00);
    scale_bytes.assign(grid.size(), format == Format::kNvfp4 ? 0x38 : 127);
    scales.assign(grid.size(), 1);
    global_scales.assign(shape.matrix, 1);
  }

  QuantizedView view() {
    const auto tensor = [](void* data, DType dtype, StackIndex size) {
      return contiguous(data, dtype, {size.matrix, size.row, size.column});
    };
    const FormatTraits traits = traits_of(format);
    if (!is_quantized(format)) return {format, tensor(halves.data(), traits.data_dtype, shape)};
    const int64_t row_bytes = shape.column / (traits.code_bits == 4 ? 2 : 1);
    const TensorView data = tensor(codes.data(), traits.data_dtype, {shape.matrix, shape.row, row_bytes});
    if (!zeros.empty())
      return {format,
              data,
              tensor(scales.data(), DType::kFp32, grid),
              {},
              tensor(zeros.data(), DType::kUint8, grid)};
    if (is_mx(format)) return {format, data, tensor(scale_bytes.data(), DType::kUint8, grid)};
    if (format != Format::kNvfp4) return {format, data, tensor(scales.data(), DType::kFp32, grid)};
    return {format, data, tensor(scale_bytes.data(), DType::kFloat8E4m3, grid),
            contiguous(global_scales.data(), DType::kFp32, {shape.matrix})};
  }

  Projection projection(const std::string& name) {
    const QuantizedView matrices = view();
    return {name,
            QuantizedArgument(name, matrices).as_stack(),
            {biases.empty() ? nullptr : biases.data(), {shape.row, 1, 0}, DType::kFp32}};
  }

  void randomize(std::mt19937& random) {
    const auto real = [&] { return std::uniform_real_distribution(0.1F, 2.0F)(random); };
    std::ranges::generate(codes, [&] { return random() % 0x7F | random() % 2 << 7; });
    std::ranges::generate(halves, [&] { return random() % 0x7C00 | random() % 2 << 15; });
    std::ranges::generate(scale_bytes, [&] { return is_mx(format) ? 100 + random() % 50 : random() % 0x7F; });
    std::ranges::generate(scales, real);
    std::ranges::generate(global_scales, real);
    if (is_integer(format)) {
      zeros.resize(scales.size());
      std::ranges::generate(zeros, [&] { return random() % (1 << traits_of(format).code_bits); });
      for (float& scale : scales) scale = bf16_value(bf16_code(random() % 2 == 0 ? scale : -scale));
    }
    biases.resize(shape.matrix * shape.row);
    std::ranges::generate(biases, real);
  }

  Format format;
  StackIndex shape, grid{};
  std::vector<uint8_t> codes, scale_bytes, zeros;
  std::vector<uint16_t> halves;
  std::vector<float> scales, global_scales, biases;
};

struct Storage {
  Format format;
  Packing packing;
  ScaleBlock block = traits_of(format).block;
};

constexpr std::array kIntegerStorages{Storage{Format::kInt4, Packing::kInt4, {0, 6}},
                                      Storage{Format::kInt4, Packing::kInt4, {0, 7}},
                                      Storage{Format::kInt4, Packing::kInt4By32},
                                      Storage{Format::kInt4, Packing::kInt4AsFp8},
                                      Storage{Format::kInt4, Packing::kInt4AsFp8, {0, 7}},
                                      Storage{Format::kInt8, Packing::kInt8},
                                      Storage{Format::kInt8, Packing::kInt8, {0, ScaleBlock::kWhole}}};

std::ostream& operator<<(std::ostream& text, Storage storage) {
  text << storage.format;
  if (is_integer(storage.format)) text << "_by_" << storage.block.columns();
  if (decodes_to_fp8(storage.packing)) return text << "_as_fp8";
  if (storage.packing == Packing::kNvfp4ForFp4 || storage.packing == Packing::kMxfp4ForFp4)
    return text << "_for_fp4";
  return text << (is_block_scaled(storage.packing) || storage.packing == Packing::kFp8ForFp8 ? "_for_fp8"
                                                                                             : "");
}

Storage storage_of(Format format) { return {format, packing_for(format, InputFormat::kNone)}; }

template <class Weights>
constexpr Storage kStorageOf{Weights::kFormat, packing_for(Weights::kFormat, Weights::kInputFormat)};

constexpr std::array kBlockScaledMx{kStorageOf<Mxfp4ForFp4>, kStorageOf<Mxfp4ForFp8>,
                                    kStorageOf<Mxfp8ForFp8>};

class PackedLayer {
 public:
  static constexpr std::byte kUnwritten{0xA5};

  // FC1 has a matrix for each of `fc1_rows`.
  PackedLayer(Storage storage, LayerKind kind, int num_experts, int k, const std::vector<int>& fc1_rows)
      : storage_(storage), kind_(kind) {
    for (const int num_rows : fc1_rows)
      fc1.emplace_back(storage.format, StackIndex{num_experts, num_rows, k}, storage.block);
    if (kind != LayerKind::kLinear)
      fc2.emplace_back(storage.format, StackIndex{num_experts, k, fc1_rows[0]}, storage.block);
  }

  void pack() {
    weights = {kind_, gemm_weights(fc1, "first"), gemm_weights(fc2, "second")};
    if (!input_scales.empty()) weights.fc2.input_scales = {input_scales.data(), {1, 0, 0}, DType::kFp32};
    const bool is_linear = kind_ == LayerKind::kLinear;
    int64_t num_rows = 0;
    for (const Matrices& matrices : fc1) num_rows = (is_linear ? num_rows : 0) + matrices.shape.row;
    layout =
        expert_layout({.kind = kind_,
                       .atom = atom_shape(storage_.packing),
                       .hidden = static_cast<int>(fc1[0].shape.column),
                       .intermediate = static_cast<int>(num_rows),
                       .num_experts = static_cast<int>(fc1[0].shape.matrix),
                       .has_row_scales = needs_row_scales(storage_.format, is_linear ? std::ssize(fc1) : 1),
                       .has_fc1_biases = true,
                       .has_fc2_biases = true});
    bytes.assign(layout.num_experts * layout.expert_bytes, kUnwritten);
    pack_layer(weights, layout, bytes.data(), Device{}, nullptr);
  }

  template <class Value>
  [[nodiscard]] Value read(int expert_idx, int64_t offset) const {
    Value value;
    std::memcpy(&value, &bytes.at(expert_idx * layout.expert_bytes + offset), sizeof value);
    return value;
  }

  std::deque<Matrices> fc1, fc2;
  std::vector<float> input_scales;  // FC2's.
  LayerWeights weights;
  ExpertLayout layout{};
  std::vector<std::byte> bytes;

 private:
  static GemmWeights gemm_weights(std::deque<Matrices>& all, const std::string& name) {
    GemmWeights gemm;
    for (Matrices& matrices : all) {
      gemm.projections.push_back(matrices.projection(name + std::to_string(gemm.projections.size())));
    }
    return gemm;
  }

  Storage storage_;
  LayerKind kind_;
};

template <int kRegisterElements, class Visit>
void for_each_place_in_an_atom(Visit visit) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int step = 0; step < kAtomSteps; ++step) {
      for (int idx = 0; idx < 4 * kRegisterElements; ++idx) {
        const int reg = idx / kRegisterElements, element = idx % kRegisterElements;
        visit(lane, step, reg, element, atom_position<kRegisterElements>(lane, step, reg, element));
      }
    }
  }
}

// The k of the token element that is stored in `column`.
int dealt_to(int column, int num_words) {
  for (int k = 0; k < kAtomK; ++k) {
    if (dealt_column(k, num_words) == column) return k;
  }
  throw std::logic_error(message("Nothing is dealt to column ", column));
}

template <class Weights>
typename Weights::StepWords step_words(const typename Weights::Atom& atom, int lane, int step) {
  typename Weights::StepWords words{};
  for (int idx = 0, word = step * Weights::kStepWords; idx < Weights::kStepWords; ++idx, ++word) {
    words[idx] = atom.codes[word / 4][lane][word % 4];
  }
  return words;
}

// Calls visit(position, value) for each weight, with the arithmetic of a kernel.
template <class Weights, class Visit>
void decode_atom(const typename Weights::Atom& atom, AtomScales scales, Visit visit) {
  const auto atom_scale = [&](int row) -> double {
    return Weights::kDecodeFactor * (row % 2 == 0 ? scales.even : scales.odd);
  };
  if constexpr (Weights::kPacking == Packing::kFp8ForFp8) {
    for_each_place_in_an_atom<4>([&](int lane, int step, int reg, int idx, AtomPosition position) {
      // As ldmatrix finds it.
      const int line = lane / 4 + reg % 2 * 8, vector_idx = (2 * step + reg / 2) ^ line % 8;
      visit(position, e4m3_value(atom.codes[128 * line + 16 * vector_idx + lane % 4 * 4 + idx]) *
                          atom_scale(position.row));
    });
  } else if constexpr (is_mxfp4_as_fp8(Weights::kPacking)) {
    for_each_place_in_an_atom<4>([&](int lane, int step, int reg, int idx, AtomPosition position) {
      const int byte = atom.scales[lane / 4][reg % 2][step];
      const int folded = byte >= Weights::kLeastByte && byte <= Weights::kMostByte ? byte : 127;
      const uint32_t codes =
          Weights::as_e4m3(atom.codes[step / 2][lane][step % 2 * 2 + reg % 2], folded)[reg / 2];
      visit(position, std::ldexp(double{e4m3_value(codes >> 8 * idx & 0xFF)}, byte - folded));
    });
  } else if constexpr (Weights::kPacking == Packing::kInt4AsFp8) {
    for_each_place_in_an_atom<4>([&](int lane, int step, int reg, int idx, AtomPosition position) {
      const auto [codes, even, odd] = Weights::bare_step(atom, lane, step);
      visit(position, e4m3_value(codes[reg] >> 8 * idx & 0xFF) * atom_scale(position.row) *
                          (reg % 2 == 0 ? even : odd));
    });
  } else if constexpr (Weights::kTraits.least_group > 0) {
    for_each_place_in_an_atom<2>([&](int lane, int step, int reg, int half, AtomPosition position) {
      const auto of_row = [&](uint32_t pair) { return bf16_value(pair >> reg % 2 * 16); };
      const float code =
          bf16_value(Weights::unpack_codes(step_words<Weights>(atom, lane, step))[reg] >> 16 * half);
      const float difference = code * (reg % 2 == 0 ? 1 : Weights::kOddCodeFactor) -
                               of_row(Weights::unpack_zeros(atom.scales[lane / 4], step));
      // Only the product is rounded, and that is left out here.
      const float product =
          bf16_value(bf16_code(difference)) * of_row(Weights::unpack_scales(atom.scales[lane / 4], step));
      visit(position, product * atom_scale(position.row));
    });
  } else if constexpr (is_block_scaled(Weights::kPacking)) {
    // Pair j of half h is in step 2h + j / 2, and is register 2 (j % 2) + parity of an m16n8k16 MMA. It must
    // be the weight of whichever token element it meets there.
    for_each_place_in_an_atom<2>([&](int lane, int step, int reg, int idx, AtomPosition position) {
      typename Weights::LaneCodes codes{};
      for (int word = 0; word < Weights::kRowWords; ++word) codes[word] = atom.codes[word][lane];
      const uint32_t pair = Weights::pair(codes, step / 2, reg % 2, step % 2 * 2 + reg / 2);
      const int k = dealt_to(position.k, 4), byte = atom.scales[position.row][k / Weights::kWeightsPerScale];
      const float scale = Weights::kFormat == Format::kNvfp4
                              ? e4m3_value(byte) * (two_to_the(Weights::kCodeShift) / Weights::kDecodeFactor)
                              : bf16_value((byte + Weights::kCodeShift) << 7);
      const float product = bf16_value(pair >> 16 * idx) * scale;
      visit(AtomPosition{position.row, k}, bf16_value(bf16_code(product)) * atom_scale(position.row));
    });
  } else {
    for_each_place_in_an_atom<2>([&](int lane, int step, int reg, int half, AtomPosition position) {
      const auto words = step_words<Weights>(atom, lane, step);
      float scale = two_to_the(Weights::kCodeShift);
      if constexpr (!has_atom_scales(Weights::kPacking)) {
        scale =
            bf16_value(Weights::unpack_scales(atom.scales[position.row / 2], step) >> position.row % 2 * 16);
      }
      const float product = bf16_value(Weights::unpack_codes(words)[reg] >> 16 * half) * scale;
      visit(position, bf16_value(bf16_code(product)) * atom_scale(position.row));
    });
  }
}

// With its padding, and with all of its scales.
std::vector<std::vector<double>> unpack(const PackedLayer& layer, int expert_idx, const GemmLayout& gemm) {
  const AtomShape shape = layer.layout.atom;
  std::vector matrix(gemm.num_strips * kStripRows, std::vector<double>(gemm.num_atoms * shape.k));
  const auto header = layer.read<GemmScales>(expert_idx, gemm.scales_offset);
  const auto set = [&](int row, int k, double value) {
    if (gemm.row_scales_offset != 0) value *= layer.read<float>(expert_idx, gemm.row_scales_offset + 4 * row);
    matrix[row][k] = value * (row % 2 == 0 ? header.even : header.odd);
  };
  with_packing(shape.packing, [&]<class Weights> {
    if constexpr (is_row_major(Weights::kPacking)) {
      for (int row = 0; row < std::ssize(matrix); ++row) {
        for (int k = 0; k < std::ssize(matrix[row]); ++k) {
          const auto code =
              layer.read<uint16_t>(expert_idx, gemm.atoms_offset + row * gemm.row_bytes + 2 * k);
          set(row, k, Weights::kPacking == Packing::kBf16 ? bf16_value(code) : fp16_value(code));
        }
      }
    } else {
      for (int idx = 0; idx < gemm.num_strips * gemm.num_atoms; ++idx) {
        const int strip_idx = idx / gemm.num_atoms, atom_idx = idx % gemm.num_atoms;
        decode_atom<Weights>(
            layer.read<typename Weights::Atom>(expert_idx,
                                               gemm.atom_offset(strip_idx, atom_idx, shape.bytes)),
            shape.has_scales_apart
                ? layer.read<AtomScales>(expert_idx, gemm.atom_scale_offset(strip_idx, atom_idx))
                : AtomScales{1, 1},
            [&](AtomPosition position, double value) {
              set(strip_idx * kStripRows + position.row, atom_idx * shape.k + position.k, value);
            });
      }
    }
  });
  return matrix;
}

// The projection and the row of it that a packed row holds. Padding has no projection.
std::pair<const Projection*, int64_t> source_of(const GemmWeights& gemm, bool is_interleaved, int64_t row) {
  if (is_interleaved) {
    const Projection& projection = gemm.projections[row % 2];
    return {row / 2 < projection.matrices.shape.row ? &projection : nullptr, row / 2};
  }
  for (const Projection& projection : gemm.projections) {
    if (row < projection.matrices.shape.row) return {&projection, row};
    row -= projection.matrices.shape.row;
  }
  return {nullptr, 0};
}

void expect_gemm(const PackedLayer& layer, int expert_idx, const GemmWeights& weights, const GemmLayout& gemm,
                 bool is_interleaved) {
  const bool has_matrix = !layer.layout.borrows_matrix();
  const auto matrix = has_matrix ? unpack(layer, expert_idx, gemm) : std::vector<std::vector<double>>{};
  ASSERT_EQ(layer.read<GemmScales>(expert_idx, gemm.scales_offset).input,
            weights.input_scales.value_or({expert_idx, 0, 0}, 1));
  for (int row = 0; row < gemm.num_strips * kStripRows; ++row) {
    const auto [source, source_row] = source_of(weights, is_interleaved, row);
    ASSERT_EQ(layer.read<float>(expert_idx, gemm.biases_offset + 4 * row),
              source == nullptr ? 0 : source->biases.value_or({expert_idx, source_row, 0}, 0));
    for (int k = 0; has_matrix && k < std::ssize(matrix[row]); ++k) {
      double expected = 0;
      if (source != nullptr && k < gemm.k) {
        const MatrixStack& matrices = source->matrices;
        const StackIndex weight{expert_idx, source_row, k};
        expected =
            double{matrices.element(weight)} * matrices.scale(weight) * matrices.global_scale(expert_idx);
      }
      const double tolerance = expected != 0 && std::abs(expected) < 0x1p-126 ? 0x1p-126 : 0;
      if (std::abs(matrix[row][k] - expected) <= tolerance) continue;
      FAIL() << matrix[row][k] << " for " << expected << " at " << expert_idx << ", " << row << ", " << k;
    }
  }
}

void expect_round_trip(PackedLayer& layer) {
  layer.pack();
  const ExpertLayout& layout = layer.layout;
  for (int expert_idx = 0; expert_idx < layout.num_experts && !testing::Test::HasFailure(); ++expert_idx) {
    expect_gemm(layer, expert_idx, layer.weights.fc1, layout.fc1, layout.kind == LayerKind::kGatedExperts);
    if (!layout.is_linear()) expect_gemm(layer, expert_idx, layer.weights.fc2, layout.fc2, false);
  }
}

void expect_refusal(PackedLayer& layer, const std::string& words) {
  EXPECT_THAT([&] { layer.pack(); }, ThrowsMessage<std::invalid_argument>(HasSubstr(words)));
  EXPECT_THAT(layer.bytes, Each(PackedLayer::kUnwritten));
}

void randomize(PackedLayer& layer) {
  std::mt19937 random(0);
  for (Matrices& matrices : layer.fc1) matrices.randomize(random);
  for (Matrices& matrices : layer.fc2) matrices.randomize(random);
}

// Weight (row, k) of a matrix gets code_at(row, k).
template <class CodeAt>
void set_codes(Matrices& matrices, CodeAt code_at) {
  const bool is_fp4 = traits_of(matrices.format).code_bits == 4;
  for (int64_t idx = 0; idx < std::ssize(matrices.codes); ++idx) {
    const StackIndex first = matrices.shape.nth(is_fp4 ? 2 * idx : idx);
    const uint32_t code = code_at(first.row, first.column);
    matrices.codes[idx] = is_fp4 ? code | code_at(first.row, first.column + 1) << 4 : code;
  }
}

template <int kRegisterElements>
void expect_each_place_once() {
  constexpr int kK = kAtomK * kRegisterElements / 2;
  std::multiset<std::pair<int, int>> places, expected;
  for_each_place_in_an_atom<kRegisterElements>(
      [&](int, int, int, int, AtomPosition position) { places.emplace(position.row, position.k); });
  for (int idx = 0; idx < kStripRows * kK; ++idx) expected.emplace(idx / kK, idx % kK);
  EXPECT_TRUE(places == expected);
}

TEST(Layout, AnAtomHoldsEachOfItsWeightsOnce) {
  expect_each_place_once<2>();
  expect_each_place_once<4>();
}

TEST(Layout, DealingKeepsEachNumberInItsHalfAndFp4InOrder) {
  for (int k = 0; k < kAtomK; ++k) {
    EXPECT_EQ(dealt_column(k, 1), k);
    for (const int num_words : {2, 4}) {
      EXPECT_EQ(dealt_column(k, num_words) / kHalfK, k / kHalfK);
      EXPECT_EQ(dealt_to(dealt_column(k, num_words), num_words), k);
    }
  }
}

class EveryStorage : public testing::TestWithParam<Storage> {
 protected:
  // Ragged against atoms, strips and FP8 blocks.
  [[nodiscard]] static int size_near(int size) {
    return round_up(size, traits_of(GetParam().format).k_multiple);
  }
};

INSTANTIATE_TEST_SUITE_P(Pack, EveryStorage,
                         testing::Values(storage_of(Format::kNvfp4), storage_of(Format::kMxfp4),
                                         storage_of(Format::kMxfp8), storage_of(Format::kFp8Block),
                                         storage_of(Format::kFp8Channel), storage_of(Format::kFp8Tensor),
                                         Storage{Format::kFp8Block, Packing::kFp8ForFp8},
                                         Storage{Format::kFp8Channel, Packing::kFp8ForFp8},
                                         Storage{Format::kFp8Tensor, Packing::kFp8ForFp8},
                                         Storage{Format::kMxfp4, Packing::kMxfp4AsFp8},
                                         kStorageOf<Nvfp4ForFp4>, kStorageOf<Mxfp4ForFp4>,
                                         kStorageOf<Mxfp4ForFp8>, kStorageOf<Mxfp8ForFp8>,
                                         storage_of(Format::kBf16), storage_of(Format::kFp16)),
                         testing::PrintToStringParamName());

INSTANTIATE_TEST_SUITE_P(PackIntegers, EveryStorage, testing::ValuesIn(kIntegerStorages),
                         testing::PrintToStringParamName());

TEST_P(EveryStorage, GateAndUpKeepTheirOwnScalesAndBiases) {
  for (const auto& [hidden, intermediate] : {std::pair{1, 1}, {201, 131}}) {
    const int num_rows = size_near(intermediate);
    PackedLayer layer(GetParam(), LayerKind::kGatedExperts, 3, size_near(hidden), {num_rows, num_rows});
    randomize(layer);
    layer.fc1[0].biases.clear();
    layer.input_scales = {0.1F, 1, 10};
    expect_round_trip(layer);
  }
}

TEST_P(EveryStorage, UngatedExpertsHaveUpAlone) {
  PackedLayer layer(GetParam(), LayerKind::kUngatedExperts, 2, size_near(65), {size_near(147)});
  randomize(layer);
  expect_round_trip(layer);
}

TEST_P(EveryStorage, ALinearLayersPartsFollowOneAnother) {
  const bool needs_strips = GetParam().format == Format::kFp8Block;
  for (const std::vector<int>& rows :
       {{1}, {133}, needs_strips ? std::vector{144, 16, 131} : std::vector{1, 7, 2, 131}}) {
    PackedLayer layer(GetParam(), LayerKind::kLinear, 1, size_near(150), rows);
    randomize(layer);
    expect_round_trip(layer);
  }
}

// Each row starts one code further on, and every code comes in every place of a word, in rows of each parity.
TEST_P(EveryStorage, EveryCodeDecodesInEveryPlace) {
  const Format format = GetParam().format;
  PackedLayer layer(GetParam(), LayerKind::kUngatedExperts, 1, 128, {512});
  Matrices& matrices = layer.fc1[0];
  set_codes(matrices, [&](int64_t row, int64_t k) {
    const uint32_t code = (row / 2 + k) % (traits_of(format).code_bits == 4 ? 16 : 256);
    return is_e4m3_nan(code) && !is_integer(format) ? 0 : code;
  });
  for (uint32_t code = 0; code < 0x10000; ++code) {
    matrices.halves[code] =
        is_finite(format == Format::kBf16 ? bf16_value(code) : fp16_value(code)) ? code : 0;
  }
  expect_round_trip(layer);
}

// Each pair of rows has a zero point, and holds every code under scales of both signs.
TEST(Pack, EveryIntegerCodeMeetsEveryZeroPoint) {
  for (const Storage storage : kIntegerStorages) {
    const int num_codes = 1 << traits_of(storage.format).code_bits;
    PackedLayer layer(storage, LayerKind::kLinear, 1, 256, {4 * num_codes});
    Matrices& matrices = layer.fc1[0];
    set_codes(matrices, [&](int64_t row, int64_t k) { return (row / 4 + k) % num_codes; });
    for (int64_t idx = 0; idx < matrices.grid.size(); ++idx) {
      const int64_t row = matrices.grid.nth(idx).row;
      matrices.zeros.push_back(row / 4);
      matrices.scales[idx] = row % 4 < 2 ? 1 : -1;
    }
    expect_round_trip(layer);
  }
}

// Every BF16 scale down to 2^-30 of the largest's power of two, whatever that is.
TEST(Pack, EveryIntegerScaleInRangeIsKept) {
  for (const Storage storage : kIntegerStorages) {
    for (const int exponent : {-96, -7, 99}) {
      PackedLayer layer(storage, LayerKind::kLinear, 1, 64, {31 * 128});
      Matrices& matrices = layer.fc1[0];
      for (int64_t idx = 0; idx < matrices.grid.size(); ++idx)
        matrices.scales[idx] = bf16_value(((exponent - 30 + 127) << 7) + matrices.grid.nth(idx).row);
      expect_round_trip(layer);
    }
  }
}

TEST(Pack, AnIntegerScaleThatIsZeroOrOutOfRangeGivesZeros) {
  for (const Storage storage : kIntegerStorages) {
    PackedLayer layer(storage, LayerKind::kLinear, 1, 32, {4});
    layer.fc1[0].scales = {1, 0, 0x1p-31F, -0.0F};
    layer.pack();
    const auto matrix = unpack(layer, 0, layer.layout.fc1);
    EXPECT_NE(matrix[0][0], 0);
    for (int row = 1; row < 4; ++row) EXPECT_THAT(matrix[row], Each(0));
  }
}

TEST(Pack, Int4ForFp8TokensIsIrregularOnlyWithSeveralGroupsInAnAtom) {
  for (const ScaleBlock block : kGroupBlocks) {
    PackedLayer layer({Format::kInt4, Packing::kInt4AsFp8, block}, LayerKind::kLinear, 1, 290, {19});
    randomize(layer);
    layer.pack();
    EXPECT_EQ(layer.read<GemmScales>(0, 0).is_irregular, block.columns() < kFp8AtomK);
  }
}

// Every scale comes in every place of a word too, with -0 in place of NaN.
TEST(Pack, EveryNvfp4CodeMeetsEveryScale) {
  for (const Storage storage : {storage_of(Format::kNvfp4), kStorageOf<Nvfp4ForFp4>}) {
    PackedLayer layer(storage, LayerKind::kLinear, 1, 64, {256});
    Matrices& matrices = layer.fc1[0];
    set_codes(matrices, [](int64_t /*row*/, int64_t k) { return k % 16; });
    for (size_t idx = 0; idx < matrices.scale_bytes.size(); ++idx) {
      const size_t scale = (idx / 8 + idx % 8 * 5) % 128;
      matrices.scale_bytes[idx] = scale == 0x7F ? 0x80 : scale;
    }
    expect_round_trip(layer);
  }
}

// Part s has scale byte s, and every code that BF16 can hold under it, in an even row and in an odd one.
TEST(Pack, EveryMxCodeMeetsEveryScale) {
  for (const Storage storage :
       {storage_of(Format::kMxfp4), storage_of(Format::kMxfp8), kStorageOf<Mxfp4ForFp4>,
        kStorageOf<Mxfp4ForFp8>, kStorageOf<Mxfp8ForFp8>, Storage{Format::kMxfp4, Packing::kMxfp4AsFp8}}) {
    const Format format = storage.format;
    PackedLayer layer(storage, LayerKind::kLinear, 1, 256, std::vector(255, 2));
    for (uint32_t scale = 0; scale < 255; ++scale) {
      std::ranges::fill(layer.fc1[scale].scale_bytes, scale);
      set_codes(layer.fc1[scale], [&](int64_t /*row*/, int64_t k) {
        const uint32_t code = format == Format::kMxfp4 ? k % 16 : k;
        const float value = format == Format::kMxfp4 ? e2m1_value(code) : e4m3_value(code);
        return is_finite(value * ue8m0_value(scale)) ? code : 0;
      });
    }
    expect_round_trip(layer);
  }
}

TEST(Pack, Mxfp4IsIrregularForFp8OnlyIfARowsScalesSpanMoreThanE4m3Holds) {
  for (const int span : {0, 11, 12, 140, 250}) {
    PackedLayer layer({Format::kMxfp4, Packing::kMxfp4AsFp8}, LayerKind::kUngatedExperts, 2, 96, {32});
    Matrices& up = layer.fc1[0];
    std::ranges::copy(std::array{1, 1 + span, 254}, &up.scale_bytes[3 * 37]);
    std::fill_n(&up.codes[48 * 37 + 32], 16, 0x80);  // A block of zeros does not count.
    expect_round_trip(layer);
    EXPECT_FALSE(layer.read<GemmScales>(0, 0).is_irregular);
    EXPECT_EQ(layer.read<GemmScales>(1, 0).is_irregular, span > 11) << span;
    EXPECT_FALSE(layer.read<GemmScales>(1, sizeof(GemmScales)).is_irregular);
  }
}

TEST(Pack, Mxfp4ThatIsSummedOverAllOfKIsIrregularIfARowLeansToOneSign) {
  PackedLayer layer({Format::kMxfp4, Packing::kMxfp4AsFp8ByRow}, LayerKind::kLinear, 1, kMaxSummedK, {64});
  std::mt19937 random(0);
  std::ranges::generate(layer.fc1[0].codes, random);
  layer.pack();
  EXPECT_FALSE(layer.read<GemmScales>(0, 0).is_irregular);
  std::fill_n(layer.fc1[0].codes.begin(), kMaxSummedK / 8, 0xCC);
  layer.pack();
  EXPECT_TRUE(layer.read<GemmScales>(0, 0).is_irregular);
}

TEST(Pack, Fp8IsIrregularOnlyIfAPartStartsInsideABlock) {
  for (const int first_rows : {128, 144}) {
    PackedLayer layer({Format::kFp8Block, Packing::kFp8ForFp8}, LayerKind::kLinear, 1, 200,
                      {first_rows, 145});
    randomize(layer);
    layer.pack();
    EXPECT_EQ(layer.read<GemmScales>(0, 0).is_irregular, first_rows != 128);
  }
}

TEST(Pack, Fp8NeedsSecondSumsForBlockScalesForOneSignAndForLongRows) {
  const auto needs = [](Format format, int k, bool has_one_sign) {
    PackedLayer layer({format, Packing::kFp8ForFp8}, LayerKind::kLinear, 1, k, {20});
    randomize(layer);
    if (has_one_sign) std::fill_n(&layer.fc1[0].codes[19 * k], k, 0xC1);
    layer.pack();
    return layer.read<GemmScales>(0, 0).needs_second_sums;
  };
  EXPECT_FALSE(needs(Format::kFp8Channel, kMaxSummedK, false));
  EXPECT_FALSE(needs(Format::kFp8Tensor, 1000, false));
  EXPECT_TRUE(needs(Format::kFp8Tensor, 1000, true));
  EXPECT_TRUE(needs(Format::kFp8Channel, kMaxSummedK + 1, false));
  EXPECT_TRUE(needs(Format::kFp8Block, 1000, false));
}

TEST(Pack, EachMxMatrixHasItsOwnOffsetAndBlocksOfZerosDoNotCount) {
  PackedLayer layer(storage_of(Format::kMxfp4), LayerKind::kGatedExperts, 3, 32, {32, 32});
  layer.fc1[0].scale_bytes[32] = 200;
  layer.fc1[1].scale_bytes[0] = 1;
  layer.fc1[1].scale_bytes[1] = 254;
  std::fill_n(layer.fc1[1].codes.begin() + 16, 16, 0x80);
  expect_round_trip(layer);
  EXPECT_THAT(layer.read<GemmScales>(0, 0), testing::FieldsAre(1, 1, 1, false, false));
  EXPECT_THAT(layer.read<GemmScales>(1, 0), testing::FieldsAre(0x1p72F, 1, 1, false, false));
}

TEST(Pack, AnMxMatrixIsRefusedOnlyIfAWeightWouldBeLost) {
  PackedLayer layer(storage_of(Format::kMxfp4), LayerKind::kUngatedExperts, 2, 32, {32});
  std::vector<uint8_t>& scales = layer.fc2[0].scale_bytes;
  scales[32] = 228;  // Takes out 2^100.
  scales[35] = 100;
  expect_refusal(layer, "second0 has a weight below 2^-26 at expert 1, row 3, block 0");
  scales[35] = 101;
  expect_round_trip(layer);
}

// Packing takes 2^100 out of the scales of expert 1's down. Row 3 of that is a block of the test's choosing.
class WideMx : public testing::TestWithParam<Storage> {
 protected:
  [[nodiscard]] static PackedLayer layer_with(Storage storage, int scale_byte, float element) {
    const bool is_fp4 = storage.format == Format::kMxfp4;
    PackedLayer layer(storage, LayerKind::kUngatedExperts, 2, 32, {32});
    Matrices& down = layer.fc2[0];
    down.scale_bytes[32] = 100 + (is_fp4 ? Mxfp4::kMaxScaleByte : Mxfp8::kMaxScaleByte);
    down.scale_bytes[35] = scale_byte;
    const int row_bytes = is_fp4 ? 16 : 32;
    std::fill_n(&down.codes[35 * row_bytes], row_bytes,
                is_fp4 ? e2m1_code(element) * 0x11 : e4m3_code(element));
    return layer;
  }
};

INSTANTIATE_TEST_SUITE_P(Pack, WideMx, testing::ValuesIn(kBlockScaledMx), testing::PrintToStringParamName());

TEST_P(WideMx, AScaleBelowTheOffsetIsRefusedOnlyWhereItsByteCannotBeNegative) {
  PackedLayer below = layer_with(GetParam(), 99, 4), least = layer_with(GetParam(), 100, 2);
  expect_refusal(below, "second0 has a weight whose scale is below 2^-27 at expert 1, row 3, block 0");
  expect_round_trip(least);
  PackedLayer unrounded = layer_with(storage_of(GetParam().format), 99, 4);
  expect_round_trip(unrounded);
}

TEST_P(WideMx, TheLeastNormalWeightIsNotLostSilently) {
  PackedLayer layer = layer_with(GetParam(), 0, 2);
  expect_refusal(layer, "second0 has a weight below 2^-26 at expert 1, row 3, block 0");
}

TEST_P(WideMx, BlocksThatDoNotMatterDoNotGrow) {
  for (const auto& [scale_byte, element] : {std::pair{0, 1.5F}, {1, -0.5F}, {99, -0.0F}, {254, 0.0F}}) {
    PackedLayer layer = layer_with(GetParam(), scale_byte, element);
    expect_round_trip(layer);
  }
}

// Four strips of two atoms, the last strip and atom half padding, against the places in the MMAs' tables.
template <class Weights>
class BlockScaledMma : public testing::Test {
 protected:
  static constexpr int kRows = 56, kK = 96;
  static constexpr bool kIsK64 = Weights::kInputFormat != InputFormat::kMxfp8;
  static constexpr int kMmaK = kIsK64 ? kAtomK : kHalfK;
  static constexpr std::string_view kForm = Weights::kFormat == Format::kNvfp4 ? kNvfp4Mma
                                            : kIsK64                           ? kMxfp4Mma
                                                                               : kMxfp8Mma;

  BlockScaledMma() {
    std::mt19937 random(0);
    Matrices& matrices = layer_.fc1[0];
    matrices.randomize(random);
    const bool is_nvfp4 = Weights::kFormat == Format::kNvfp4;
    std::ranges::generate(matrices.scale_bytes, [&] { return random() % 0x7F; });  // MX then has no offset.
    if (is_nvfp4) matrices.scale_bytes[5] = 0x80;
    layer_.pack();
  }

  // Calls visit(atom, the MMA's index in it, the matrix's row and column at which the MMA starts).
  void for_each_mma(const auto& visit) const {
    const GemmLayout& gemm = layer_.layout.fc1;
    for (int row = 0; row < gemm.num_strips * kStripRows; row += kStripRows) {
      for (int k = 0; k < gemm.num_atoms * kAtomK; k += kMmaK) {
        const int64_t offset = gemm.atom_offset(row / kStripRows, k / kAtomK, layer_.layout.atom.bytes);
        visit(layer_.read<typename Weights::Atom>(0, offset), k % kAtomK / kMmaK, AtomPosition{row, k});
      }
    }
  }

  static int strip_row(int mma_row) { return mma_row % 8 * 2 + mma_row / 8; }

  // The checkpoint's, and zero beyond it.
  [[nodiscard]] uint32_t code(int row, int k) const {
    return row < kRows && k < kK ? stack().code({0, row, k}) : 0;
  }
  [[nodiscard]] uint32_t scale_byte(int row, int k) const {
    return row < kRows && k < kK ? stack().scales.template at<uint8_t>(stack().block_of({0, row, k})) & 0x7F
                                 : 0;
  }

 private:
  [[nodiscard]] const MatrixStack& stack() const { return layer_.weights.fc1.projections[0].matrices; }

  PackedLayer layer_{kStorageOf<Weights>, LayerKind::kLinear, 1, kK, {kRows}};
};

using BlockScaledPackings = testing::Types<Nvfp4ForFp4, Mxfp4ForFp4, Mxfp4ForFp8, Mxfp8ForFp8>;
TYPED_TEST_SUITE(BlockScaledMma, BlockScaledPackings);

TYPED_TEST(BlockScaledMma, TheCodesAreItsAOperand) {
  const std::vector<ElementPlace> places = element_places(this->kForm, "A");
  ASSERT_EQ(std::ssize(places), kStripRows * this->kMmaK);
  const int shift = !this->kIsK64 && TypeParam::kFormat == Format::kMxfp4 ? 2 : 0;
  this->for_each_mma([&](const auto& atom, int mma_idx, AtomPosition first) {
    for (const ElementPlace& place : places) {
      const int row = first.row + this->strip_row(place.row);
      const int k = first.k + (this->kIsK64 ? place.column : dealt_to(place.column, 2));
      ASSERT_EQ(place.bits_of(TypeParam::mma_operands(atom, place.lane).codes.at(mma_idx).at(place.reg)),
                this->code(row, k) << shift)
          << "row " << row << ", k " << k;
    }
  });
}

// The engine's selectors are zero, and it shifts a byte away for an atom's second MMA.
TYPED_TEST(BlockScaledMma, ARowsScalesAreItsScaleRegister) {
  this->for_each_mma([&](const auto& atom, int mma_idx, AtomPosition first) {
    const std::vector<ScalePlace> places = scale_places(this->kForm, "SFA");
    ASSERT_EQ(std::ssize(places), kStripRows * this->kMmaK / TypeParam::kWeightsPerScale);
    for (const ScalePlace& place : places) {
      const int row = first.row + this->strip_row(place.row);
      for (const int k : {first.k + place.first_k, first.k + place.last_k}) {
        ASSERT_EQ(TypeParam::mma_operands(atom, place.lane).scales >> 8 * (mma_idx + place.byte) & 0xFF,
                  this->scale_byte(row, k))
            << "row " << row << ", k " << k;
      }
    }
  });
}

TEST(Pack, OnlyAWeightThatIsReallyBeyondBf16IsRefused) {
  PackedLayer layer(storage_of(Format::kNvfp4), LayerKind::kGatedExperts, 2, 32, {16, 16});
  Matrices& down = layer.fc2[0];
  down.global_scales[1] = 1e36F;
  down.scale_bytes.back() = 0x70;  // 128, so that a code of 2 fits and a code of 3 does not.
  down.codes.back() = 0x52;
  expect_refusal(layer, "beyond bfloat16's 3.39e+38 at expert 1, row 31, block 0 (column 15)");
  down.codes.back() = 0x42;
  expect_round_trip(layer);
}

TEST(Pack, BadValuesAreNamedAndNothingIsWritten) {
  const auto expect = [](Format format, auto spoil, const std::string& words) {
    PackedLayer layer(storage_of(format), LayerKind::kGatedExperts, 2, 32, {32, 32});
    spoil(layer.fc2[0]);
    expect_refusal(layer, "second0 " + words);
  };
  expect(Format::kNvfp4, [](Matrices& m) { m.scale_bytes.back() = 0xB8; }, "has block scale -1 at expert 1");
  expect(Format::kNvfp4, [](Matrices& m) { m.global_scales[1] = NAN; }, "has global scale nan for expert 1");
  expect(
      Format::kMxfp4, [](Matrices& m) { m.scale_bytes[33] = 0xFF; },
      "has block scale nan at expert 1, row 1");
  expect(Format::kMxfp8, [](Matrices& m) { m.codes[37] = 0xFF; }, "holds nan at expert 0, row 1, block 0");
  expect(Format::kFp8Block, [](Matrices& m) { m.scales[1] = INFINITY; }, "has block scale inf at expert 1");
  expect(Format::kFp8Channel, [](Matrices& m) { m.scales[5] = -2; }, "has scale -2 at expert 0, row 5");
  expect(Format::kFp8Tensor, [](Matrices& m) { m.scales[1] = 3.4e38F; }, "has a weight beyond bfloat16's");
  expect(
      Format::kFp16, [](Matrices& m) { m.halves[33] = 0xFC00; }, "holds -inf at expert 0, row 1, column 1");
  expect(
      Format::kBf16, [](Matrices& m) { m.biases.assign(64, INFINITY); }, "has bias inf at expert 0, row 0");
}

TEST(Pack, AnInputScaleMustBePositiveAndFinite) {
  for (const float scale : {0.0F, -1.0F, NAN, INFINITY}) {
    PackedLayer layer(storage_of(Format::kNvfp4), LayerKind::kUngatedExperts, 3, 16, {16});
    layer.input_scales = {1, 1, scale};
    expect_refusal(layer, message("input_scales[1] is ", scale, " for expert 2"));
  }
}

TEST(Pack, ABlockFp8PartMustStartOnAStrip) {
  PackedLayer layer(storage_of(Format::kFp8Block), LayerKind::kLinear, 1, 128, {24, 16});
  expect_refusal(layer, "first1 starts at row 24");
}

TEST(QuantizedArgument, RefusesMembersThatDisagree) {
  const auto expect = [](Format format, auto spoil, const std::string& words) {
    Matrices matrices(format, {2, 130, 64});
    QuantizedView view = matrices.view();
    spoil(view);
    EXPECT_THAT([&] { QuantizedArgument("up", view); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(words)));
  };
  expect(Format::kMxfp4, [](QuantizedView& v) { v.data.shape[2] = 24; }, "48 weights in a row");
  expect(Format::kMxfp4, [](QuantizedView& v) { v.global_scale = v.scales; }, "up.global_scale is given");
  expect(Format::kMxfp8, [](QuantizedView& v) { v.scales.dtype = DType::kFloat8E4m3; }, "must be uint8");
  expect(Format::kFp8Block, [](QuantizedView& v) { v.scales.shape[1] = 1; }, "must be [2, 2, 1]");
  expect(Format::kFp8Channel, [](QuantizedView& v) { v.scales.shape[1] = 64; }, "must be [2, 130, 1]");
  expect(Format::kFp8Tensor, [](QuantizedView& v) { v.scales.shape[0] = 3; }, "one for each matrix");
  expect(Format::kBf16, [](QuantizedView& v) { v.data.dtype = DType::kFp16; }, "up has dtype float16");
}

}  // namespace
}  // namespace moesaic
