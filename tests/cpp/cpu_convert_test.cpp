// The CPU's loops for quantising, checking and packing give what the definitions in src/format do.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <random>
#include <vector>

#include "cpu/elements.h"
#include "cpu/instruction_set.h"
#include "cpu/pack.h"
#include "cpu/quantize.h"
#include "format/convert.h"

namespace moesaic::cpu {
namespace {

using Random = std::mt19937;

template <class Value>
Value any_of(Random& random, std::initializer_list<Value> values) {
  return values.begin()[random() % values.size()];
}

// Owns a stack. Its rows may have gaps and be strided, and a stray write there shows in `bytes`.
struct Buffer {
  std::vector<uint8_t> bytes;
  StackIndex strides{};
  DType dtype = DType::kUint8;

  Buffer() = default;
  Buffer(StackIndex shape, DType type, Random& random) : dtype(type) {
    const int size = type == DType::kFp64                           ? 8
                     : type == DType::kFp32                         ? 4
                     : type == DType::kBf16 || type == DType::kFp16 ? 2
                                                                    : 1;
    strides.column = any_of(random, {1, 1, 1, 2});
    strides.row = shape.column * strides.column + any_of(random, {0, 3});
    strides.matrix = shape.row * strides.row;
    bytes.assign(shape.matrix * strides.matrix * size, 0x11);
  }

  StridedStack stack() { return {bytes.empty() ? nullptr : bytes.data(), strides, dtype}; }
};

struct Matrices {
  Format format;
  StackIndex shape;
  ScaleBlock block = traits_of(format).block;
  Buffer data{}, scales{}, global_scales{}, zeros{};

  MatrixStack stack() {
    return {format, shape, block, data.stack(), scales.stack(), global_scales.stack(), zeros.stack()};
  }
};

Matrices blank_matrices(Format format, StackIndex shape, Random& random, bool may_be_tokens = false) {
  Matrices matrices{format, shape};
  const FormatTraits traits = traits_of(format);
  if (format == Format::kFp8Block && may_be_tokens && random() % 2 == 0) matrices.block.log2_rows = 0;
  if (is_integer(format)) matrices.block = kGroupBlocks[random() % kGroupBlocks.size()];
  matrices.data = {
      {shape.matrix, shape.row, shape.column / (traits.code_bits == 4 ? 2 : 1)}, traits.data_dtype, random};
  if (has_stored_scale(traits.rule)) matrices.global_scales = {{shape.matrix, 1, 1}, DType::kFp32, random};
  if (is_quantized(format) && format != Format::kFp8Tensor) {
    const bool is_ue8m0 = is_mx(format) || (format == Format::kFp8Block && random() % 2 == 0);
    const DType dtype = format == Format::kNvfp4 ? DType::kFloat8E4m3
                        : is_ue8m0               ? DType::kUint8
                        : is_integer(format)     ? any_of(random, {DType::kBf16, DType::kFp32})
                                                 : DType::kFp32;
    StackIndex blocks = matrices.stack().num_blocks();
    if (matrices.block.log2_columns == ScaleBlock::kWhole) blocks.column = 1;  // Also where rows are empty.
    matrices.scales = {blocks, dtype, random};
  }
  return matrices;
}

void for_each_place(StackIndex shape, const auto& visit) {
  for (int64_t count = 0; count < shape.size(); ++count) visit(shape.nth(count));
}

// Rows are shorter and longer than a vector, an atom, a block and a piece.
StackIndex any_shape(Format format, Random& random) {
  const int64_t k =
      round_up(any_of(random, {1, 31, 64, 100, 128, 257, 512, 700, 1100}), traits_of(format).k_multiple);
  return {any_of(random, {1, 2}), any_of(random, {1, 5, k > 300 ? 17 : 130}), k};
}

constexpr std::array kQuantized = {Format::kNvfp4,      Format::kMxfp4,     Format::kMxfp8, Format::kFp8Block,
                                   Format::kFp8Channel, Format::kFp8Tensor, Format::kInt4,  Format::kInt8};

void quantize_run_by_run(const Quantizer& quantizer) {
  constexpr ScaleBlock kMatrix{ScaleBlock::kWhole, ScaleBlock::kWhole};
  const ScaleBlock tile = quantizer.has_matrix_scale() ? kMatrix : quantizer.out.block;
  for_each_place(quantizer.num_tiles(tile), [&](StackIndex place) {
    const uint32_t bits = quantizer.tile_amax_bits(tile, place);
    if (quantizer.has_matrix_scale() && !quantizer.is_matrix_scale_given) {
      quantizer.matrix_scale(place.matrix) = quantizer.matrix_scale_for(bits);
    }
    quantizer.write_tile(tile, place, bits, quantizer.out.global_scale(place.matrix));
  });
}

void expect_same_bytes(Buffer& values, const Matrices& blank, bool is_scale_given) {
  Matrices expected = blank;
  quantize_run_by_run({values.stack(), expected.stack(), is_scale_given});
  for (const InstructionSet& set : supported_instruction_sets()) {
    Matrices found = blank;
    quantize({values.stack(), found.stack(), is_scale_given}, set.convert_steps);
    EXPECT_TRUE(found.data.bytes == expected.data.bytes) << set.name;
    EXPECT_TRUE(found.scales.bytes == expected.scales.bytes) << set.name;
    EXPECT_TRUE(found.global_scales.bytes == expected.global_scales.bytes) << set.name;
  }
}

// Of any size from subnormal up, with runs of zeros, and sometimes with a few that are not finite.
Buffer any_values(StackIndex shape, Random& random) {
  Buffer buffer(shape, any_of(random, {DType::kBf16, DType::kFp16, DType::kFp32, DType::kFp64}), random);
  const StridedStack values = buffer.stack();
  const float size = any_of(random, {1.0F, 1.0F, 1e-3F, 1e-7F, 1e-38F, 1e-43F, 1e37F});
  const bool has_any_bits = random() % 4 == 0;
  float run_size = 0;
  for_each_place(shape, [&](StackIndex place) {
    if (place.column % 32 == 0) run_size = size * any_of(random, {0.0F, 1e-5F, 0.1F, 1.0F, 1.0F});
    float value = static_cast<float>(static_cast<int32_t>(random())) * 0x1p-31F * run_size;
    if (has_any_bits && random() % 500 == 0) {
      value = std::bit_cast<float>(any_of(random, {0x7F800000U, 0xFF800000U, 0x7FC00000U, 0xFFFF0000U}));
    }
    if (values.dtype == DType::kFp64) {
      values.at<double>(place) = value * (1 + 0x1p-24);
    } else if (values.dtype == DType::kFp32) {
      values.at<float>(place) = value;
    } else {
      values.at<uint16_t>(place) = values.dtype == DType::kBf16 ? bf16_code(value) : fp16_code(value);
    }
  });
  return buffer;
}

TEST(CpuQuantize, AnyTypeShapeAndStridesGiveTheDefinitionsBytes) {
  for (int seed = 0; seed < 480; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Format format = kQuantized[seed % kQuantized.size()];
    StackIndex shape = any_shape(format, random);
    if (seed < 8) shape = {2, 200, 1408};  // Enough for threads.
    if (seed >= 456) (seed < 464 ? shape.matrix : seed < 472 ? shape.row : shape.column) = 0;
    Buffer values = any_values(shape, random);
    Matrices blank = blank_matrices(format, shape, random, /*may_be_tokens=*/true);
    const bool is_scale_given = !blank.global_scales.bytes.empty() && random() % 3 == 0;
    for (int64_t idx = 0; is_scale_given && idx < shape.matrix; ++idx) {
      blank.global_scales.stack().at<float>({idx, 0, 0}) = any_of(random, {1e-4F, 0.3F, 0.0F, 1e-42F});
    }
    expect_same_bytes(values, blank, is_scale_given);
  }
}

// Every tie has few bits. The first number of each block keeps the block's scale at 1 where the rest fit.
TEST(CpuQuantize, NumbersOnAndBesideEveryTieRoundAsDefined) {
  for (const Format format : kQuantized) {
    Random random(0);
    const StackIndex shape{1, 1 << 13, 32};
    Buffer values(shape, DType::kFp32, random);
    for_each_place(shape, [&](StackIndex place) {
      const auto bits = static_cast<uint32_t>((place.row << 19) + place.column % 3 - 1);
      const bool has_nibbles = traits_of(format).code_bits == 4;
      const float first = is_integer(format) ? (has_nibbles ? 7.5F : 127.5F)
                          : has_nibbles      ? kE2m1Max
                                             : kE4m3Max;
      values.stack().at<float>(place) = place.column % 16 == 0 ? first : std::bit_cast<float>(bits);
    });
    Matrices blank = blank_matrices(format, shape, random);
    const bool is_scale_given = !blank.global_scales.bytes.empty();
    if (is_scale_given) blank.global_scales.stack().at<float>({}) = 1;
    expect_same_bytes(values, blank, is_scale_given);
  }
}

// They pass the checks. MX scales span those that packing must clamp. Integers' have either sign, and some
// are too small to keep.
Matrices any_matrices(Format format, StackIndex shape, Random& random) {
  Matrices matrices = blank_matrices(format, shape, random);
  if (is_integer(format) && random() % 2 == 0)
    matrices.zeros = {matrices.stack().num_blocks(), DType::kUint8, random};
  const MatrixStack stack = matrices.stack();
  for (uint8_t& zero : matrices.zeros.bytes) zero = random() % (2 * stack.middle_code());
  for (uint8_t& byte : matrices.data.bytes) {
    byte = static_cast<uint8_t>(random());
    if (!is_quantized(format)) byte &= 0xBF;
    if (stack.data.dtype == DType::kFloat8E4m3 && is_e4m3_nan(byte)) byte = 0;
  }
  for (int64_t idx = 0; stack.global_scales.is_present() && idx < stack.shape.matrix; ++idx) {
    stack.global_scales.at<float>({idx, 0, 0}) = 0.5F + static_cast<float>(idx);
  }
  if (!stack.scales.is_present()) return matrices;
  for_each_place(stack.num_blocks(), [&](StackIndex block) {
    auto scale = static_cast<float>(random() % 100);
    if (is_integer(format)) scale *= any_of(random, {0.01F, -0.01F, 1e-5F, -1e-11F});
    if (stack.scales.dtype == DType::kFp32) {
      stack.scales.at<float>(block) = scale;
    } else if (stack.scales.dtype == DType::kBf16) {
      stack.scales.at<uint16_t>(block) = bf16_code(scale);
    } else if (format == Format::kNvfp4) {
      stack.scales.at<uint8_t>(block) = random() % 8 == 0 ? any_of(random, {0, 0x80}) : random() % 0x7F;
    } else {
      stack.scales.at<uint8_t>(block) = random() % 240;
    }
  });
  return matrices;
}

TEST(CpuPack, RowsArePackedAsTheirAtomsWouldBe) {
  for (int seed = 0; seed < 320; ++seed) {
    Random random(seed);
    const Format format = kQuantized[seed % kQuantized.size()];
    const StackIndex shape =
        seed < 8 ? StackIndex{2, 200, 1408} : any_shape(format, random);  // Enough for threads.
    Matrices matrices = any_matrices(format, shape, random);
    const bool is_gated = random() % 2 == 0;
    const ExpertLayout layout =
        expert_layout({.kind = is_gated ? LayerKind::kGatedExperts : LayerKind::kUngatedExperts,
                       .atom = atom_shape(packing_for(format, InputFormat::kNone, shape.column,
                                                      /*has_small_groups=*/matrices.block.columns() == 32)),
                       .hidden = static_cast<int>(shape.column),
                       .intermediate = static_cast<int>(shape.row),
                       .num_experts = static_cast<int>(shape.matrix),
                       .has_row_scales = format == Format::kFp8Channel || random() % 4 == 0,
                       .has_fc1_biases = random() % 4 == 0});
    Buffer biases({shape.matrix, shape.row, 1}, DType::kFp32, random);
    std::vector<std::byte> expected(shape.matrix * layout.expert_bytes);
    std::vector found(supported_instruction_sets().size(), expected);
    for (int parity = 0; parity < 2; ++parity) {
      PackRows pass{.matrices = matrices.stack(),
                    .biases = biases.stack(),
                    .input_scales = {},
                    .scale_offset = is_mx(format)        ? any_of(random, {0, 9, 120})
                                    : is_integer(format) ? any_of(random, {0, 3})
                                                         : 0,
                    .first_row = is_gated ? 0 : parity,
                    .row_step = is_gated ? 1 : 2,
                    .first_packed_row = parity,
                    .layout = layout,
                    .gemm = layout.fc1,
                    .packed = expected.data()};
      for_each_place(pass.extent(), pass);
      for (size_t idx = 0; idx < found.size(); ++idx) {
        pass.packed = found[idx].data();
        pack(pass, supported_instruction_sets()[idx].convert_steps);
      }
    }
    for (size_t idx = 0; idx < found.size(); ++idx) {
      EXPECT_TRUE(found[idx] == expected)
          << "Seed " << seed << ", " << supported_instruction_sets()[idx].name;
    }
  }
}

TEST(CpuPack, ClearingReachesTheLastByteAndNoFurther) {
  for (const size_t num_bytes : {0, 5, (6 << 20) + 3}) {
    std::vector bytes(num_bytes + 2, std::byte{1});
    clear(&bytes[1], num_bytes);
    EXPECT_EQ(std::ranges::count(bytes, std::byte{0}), num_bytes);
    EXPECT_EQ(bytes.front() & bytes.back(), std::byte{1});
  }
}

TEST(CpuPack, TheSameBadWeightIsFoundAsRunByRun) {
  int num_found = 0;
  constexpr int kSeeds = 800;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const Format format = seed % 8 < 6 ? kQuantized[seed % 8] : seed % 2 == 0 ? Format::kBf16 : Format::kFp16;
    Matrices matrices = any_matrices(format, any_shape(format, random), random);
    for (Buffer* buffer : {&matrices.data, &matrices.scales, &matrices.global_scales}) {
      for (int count = any_of(random, {0, 1, 4}); count > 0 && !buffer->bytes.empty(); --count) {
        const size_t idx = random() % buffer->bytes.size();
        buffer->bytes[idx] = any_of(random, {0x7F, 0xFF, 0xFE, 0xFC, 0x7B, 0x81});
        if (idx > 0 && random() % 2 == 0) buffer->bytes[idx - 1] = 0x80;
      }
    }
    const FindBadWeight search{matrices.stack()};
    const int64_t expected = least<FindBadWeight>(search);
    EXPECT_EQ(least(search), expected) << "Seed " << seed;
    num_found += expected == kNotFound ? 0 : 1;
  }
  EXPECT_GT(num_found, kSeeds / 4);
  EXPECT_LT(num_found, kSeeds * 3 / 4);
}

}  // namespace
}  // namespace moesaic::cpu
