// Holds every descriptor and layout that tcgen05 and its emulation rest on to CuTe's own.
#include <gtest/gtest.h>

#ifdef MOESAIC_HAS_CUTE
// clang-format off: the traits need the tensors first.
#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
// clang-format on

#include <cstdint>
#include <utility>

#include "format/tcgen05_model.h"

namespace moesaic::tcgen05 {
namespace {

namespace umma = cute::UMMA;
using cute::Int;
constexpr auto kK = umma::Major::K;

template <class Check>
void for_each_width(Check check) {
  [&]<int... kIdx>(std::integer_sequence<int, kIdx...>) {
    (check.template operator()<(kIdx + 1) * kTokenMultiple>(), ...);
  }(std::make_integer_sequence<int, 8>{});
}

void expect_decodes(Form form, uint32_t descriptor, int num_tokens, int scale_byte) {
  const Instruction decoded = decode_instruction(form.kind, descriptor).value_or(Instruction{});
  EXPECT_EQ(std::tuple(decoded.weights, decoded.tokens, decoded.num_tokens),
            std::tuple(form.weights, form.tokens, num_tokens));
  if (!has_scales(form.kind)) return;
  EXPECT_EQ(std::tuple(decoded.weight_scale_byte, decoded.token_scale_byte, decoded.has_ue8m0_scales),
            std::tuple(scale_byte, scale_byte, form != kNvfp4Form));
}

template <class Number>
void expect_unscaled(Form form) {
  for_each_width([&]<int kTokens> {
    const uint32_t theirs = umma::make_instr_desc<Number, Number, float, kLanes, kTokens, kK, kK>().desc_;
    for (int step = 0; step < form.steps; ++step)
      EXPECT_EQ(instruction_descriptor(form, kTokens, step), theirs);
    expect_decodes(form, theirs, kTokens, 0);
  });
}

template <class Weight, class Token, class Scale = cute::float_ue8m0_t>
void expect_scaled(Form form) {
  for_each_width([&]<int kTokens> {
    auto theirs = umma::make_instr_desc_block_scaled<Weight, Token, float, Scale, kLanes, kTokens, kK, kK>();
    for (int step = 0; step < form.steps; ++step) {
      theirs.a_sf_id_ = theirs.b_sf_id_ = step;
      EXPECT_EQ(instruction_descriptor(form, kTokens, step), uint32_t{theirs});
      expect_decodes(form, theirs, kTokens, step);
    }
  });
}

TEST(Tcgen05AndCute, InstructionDescriptorsAgree) {
  using Fp4 = cute::float_e2m1_t;
  using Fp8 = cute::float_e4m3_t;
  expect_unscaled<cute::bfloat16_t>(kBf16Form);
  expect_unscaled<cute::bfloat16_t>(kDecodedForm);
  expect_unscaled<cute::half_t>(kFp16Form);
  expect_unscaled<Fp8>(kFp8Form);
  expect_scaled<Fp8, Fp8>(kScaledFp8Form);
  expect_scaled<Fp8, Fp8>(kMxfp8Form);
  expect_scaled<cutlass::detail::float_e2m1_unpacksmem_t, Fp8>(kMxfp4ByFp8Form);
  expect_scaled<Fp4, Fp4>(kMxfp4Form);
  expect_scaled<Fp4, Fp4, cute::float_ue4m3_t>(kNvfp4Form);
}

template <int kRowBytes, class Atom>
void expect_rows(Atom atom) {
  const auto layout = cute::tile_to_shape(atom, cute::Shape<Int<kLanes>, Int<kRowBytes>>{});
  const auto rows = cute::make_tensor(cute::make_smem_ptr(static_cast<uint8_t*>(nullptr)), layout);
  testing::internal::CaptureStdout();  // A host has no shared memory, it says, and leaves the address zero.
  umma::SmemDescriptor theirs = umma::make_umma_desc<kK>(
      cute::local_tile(rows, cute::Shape<Int<kLanes>, Int<kStepBytes>>{}, cute::make_coord(0, 0)));
  testing::internal::GetCapturedStdout();

  constexpr int kStart = 200 * 1024;
  const auto offset_of = cute::as_position_independent_swizzle_layout(layout);
  const Form form{Kind::kF8f6f4, Element::kE4m3, Element::kE4m3, Source::kSharedMemory,
                  kRowBytes / kStepBytes};
  for (int step = 0; step < form.steps; ++step) {
    theirs.start_address_ = (kStart + step * kStepBytes) >> 4;
    const Mma ours = step_of(form, {kStart, kStart, 0, 0, 0, kTokenMultiple, false}, step);
    ASSERT_EQ(ours.weights, uint64_t{theirs});
    ASSERT_EQ(ours.tokens, uint64_t{theirs});
    const SharedRows decoded = decode_rows(theirs).value_or(SharedRows{});
    for (int row = 0; row < kLanes; ++row) {
      for (int byte = step * kStepBytes; byte < (step + 1) * kStepBytes; ++byte) {
        const int offset = offset_of(row, byte);
        ASSERT_EQ(decoded.address(row, byte % kStepBytes), kStart + offset);
        ASSERT_EQ(swizzled_offset(row, byte / kVectorBytes, kRowBytes) + byte % kVectorBytes, offset);
      }
    }
  }
}

TEST(Tcgen05AndCute, DescriptorsOfSharedMemoryAgreeAndNameTheBytesThatTheLoadersWrite) {
  expect_rows<32>(umma::Layout_K_SW32_Atom<uint8_t>{});
  expect_rows<64>(umma::Layout_K_SW64_Atom<uint8_t>{});
  expect_rows<128>(umma::Layout_K_SW128_Atom<uint8_t>{});
}

// CuTe's addresses count bits.
Cell cell_of_bit(int64_t bit) {
  constexpr int kLaneBits = cute::TMEM::DP_b::value;
  return {static_cast<int>(bit / kLaneBits), static_cast<int>(bit % kLaneBits / 32)};
}

template <class Cells, class Registers>
void expect_dealt_alike(Shape shape, int num_registers) {
  ASSERT_EQ(cute::size<1>(Registers{}), 32 * num_registers);
  for (int thread = 0; thread < kWarpLanes; ++thread) {
    for (int reg = 0; reg < num_registers; ++reg)
      EXPECT_EQ(cell_of(shape, thread, reg), cell_of_bit(Cells{}(Registers{}(thread, 32 * reg))));
  }
}

TEST(Tcgen05AndCute, LoadsAndStoresDealTheSameCells) {
  using Weights = cute::Copy_Traits<cute::SM100_TMEM_STORE_16dp128b2x>;
  using Scales = cute::Copy_Traits<cute::SM100_TMEM_STORE_32dp32b4x>;
  using Sums = cute::Copy_Traits<cute::SM100_TMEM_LOAD_16dp256b2x>;
  expect_dealt_alike<Weights::ValID, Weights::SrcLayout>(Shape::k16x128b, 4);
  expect_dealt_alike<Scales::ValID, Scales::SrcLayout>(Shape::k32x32b, 4);
  expect_dealt_alike<Sums::ValID, Sums::DstLayout>(Shape::k16x256b, 8);
}

// Row r is in lane r, and its numbers follow one another from the lowest bits on, a step after a step.
template <class Number, int kLength>
void expect_rows_in_lanes() {
  constexpr int kBits = cute::sizeof_bits_v<Number>, kSteps = 2;
  using Fragment = umma::tmem_frg_1sm<Number, Number, umma::TmemAllocMode::NonInterleaved>;
  const auto layout =
      Fragment::make(cute::Shape<cute::Shape<Int<kLanes>, Int<kLength>>, Int<1>, Int<kSteps>>{}).layout();
  for (int row = 0; row < kLanes; ++row) {
    for (int idx = 0; idx < kSteps * kLength; ++idx) {
      ASSERT_EQ(int64_t{layout(cute::make_coord(row, idx % kLength), 0, idx / kLength)} * kBits,
                int64_t{address_of(row, 0)} * 32 + int64_t{idx} * kBits);
    }
  }
}

TEST(Tcgen05AndCute, SumsAndWeightsLieAlikeInTensorMemory) {
  expect_rows_in_lanes<float, 96>();
  expect_rows_in_lanes<cute::bfloat16_t, 2 * kStepColumns>();
  expect_rows_in_lanes<cute::float_e4m3_t, 4 * kStepColumns>();
  expect_rows_in_lanes<cute::float_e2m1_t, 8 * kStepColumns>();
}

template <int kBlock, int kScales, bool kOfWeights>
void expect_scales() {
  using Fragment = umma::tmem_sf_frg<cute::float_ue8m0_t, kBlock, 1, kOfWeights>;
  using Step = cute::Shape<Int<kLanes>, cute::Shape<Int<kBlock>, Int<kScales>>>;
  const auto layout = Fragment::make(cute::Shape<Step, Int<1>, Int<4 / kScales>>{}).layout();
  for (int idx = 0; idx < kQuarters * kLanes; ++idx) {
    for (int byte = 0; byte < 4; ++byte) {
      const int64_t offset = layout(cute::make_coord(idx, byte % kScales * kBlock), 0, byte / kScales);
      ASSERT_EQ(scales_cell(idx % kLanes, idx / kLanes), cell_of_bit(8 * offset));
      ASSERT_EQ(offset % 4, byte);
    }
  }
}

TEST(Tcgen05AndCute, ScalesLieAlikeInTensorMemory) {
  expect_scales<16, 4, true>(), expect_scales<16, 4, false>();
  expect_scales<32, 2, true>(), expect_scales<32, 2, false>();
  expect_scales<32, 1, true>(), expect_scales<32, 1, false>();
}

}  // namespace
}  // namespace moesaic::tcgen05

#else

TEST(Tcgen05AndCute, Agree) { GTEST_SKIP() << "A build for the CPU alone has no CUTLASS."; }

#endif
