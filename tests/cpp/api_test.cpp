// What the C++ interface accepts and refuses. The Python tests cover the arguments that torch can express.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "format/scalars.h"
#include "moesaic/moe.h"
#include "test_layer.h"

namespace moesaic {
namespace {

auto refuses(const char* text) {
  return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(text));
}

class Call : public testing::Test {
 protected:
  static constexpr int64_t kTokens = 3, kHidden = 32, kIntermediate = 16;

  Call() {
    layer.pack();
    for (int token = 0; token < kTokens; ++token)
      std::fill_n(&x[token * kHidden], kHidden, bf16_code(1.0F + token));
  }

  // With weights of 1, a token of all v has gate = up = 32 v, which SiLU leaves as it is.
  static uint16_t output_for(float value) { return bf16_code(kIntermediate * (32 * value) * (32 * value)); }

  auto run() {
    return [this] { layer.moe().run(packed, inputs, out, workspace); };
  }

  TestLayer layer{2, kHidden, kIntermediate};
  std::vector<uint16_t> x = std::vector<uint16_t>(kTokens * kHidden), y = x;
  std::vector<int32_t> ids{0, 1, 1};
  std::vector<float> weights{1, 1, 1};
  std::vector<uint8_t> scratch = std::vector<uint8_t>(layer.moe().plan({kTokens, 1}).workspace_bytes);

  TensorView packed = layer.packed();
  MoeInputs inputs{contiguous(x.data(), DType::kBf16, {kTokens, kHidden}),
                   contiguous(ids.data(), DType::kInt32, {kTokens, 1}),
                   contiguous(weights.data(), DType::kFp32, {kTokens, 1})};
  TensorView out = contiguous(y.data(), DType::kBf16, {kTokens, kHidden});
  TensorView workspace = contiguous(scratch.data(), DType::kUint8, {std::ssize(scratch)});
};

TEST_F(Call, TakesNegativeStrides) {
  inputs.x.data = &x.back();
  inputs.x.strides = {-kHidden, -1};
  run()();
  EXPECT_EQ(y.front(), output_for(3));
  EXPECT_EQ(y.back(), output_for(1));
}

TEST_F(Call, NeedsNoMemoryForNoTokens) {
  inputs = {contiguous(nullptr, DType::kBf16, {0, kHidden}), contiguous(nullptr, DType::kInt32, {0, 1}),
            contiguous(nullptr, DType::kFp32, {0, 1})};
  out = inputs.x;
  workspace = {};
  EXPECT_NO_THROW(run()());
}

TEST_F(Call, RefusesNullData) {
  inputs.topk_ids.data = nullptr;
  EXPECT_THAT(run(), refuses("topk_ids has shape [3, 1], but its data is null"));
}

TEST_F(Call, RefusesMalformedShapes) {
  inputs.x.shape[0] = -3;
  EXPECT_THAT(run(), refuses("x has shape [-3, 32]"));
  inputs.x.ndim = 5;
  EXPECT_THAT(run(), refuses("x has 5 axes"));
}

TEST_F(Call, RefusesMisalignedElements) {
  inputs.topk_weights.data = static_cast<char*>(inputs.topk_weights.data) + 1;
  EXPECT_THAT(run(), refuses("aligned to 4 bytes"));
}

TEST_F(Call, RefusesPackedWeightsThatPackCannotHaveWritten) {
  packed.data = layer.packed_bytes.data() + 8;
  EXPECT_THAT(run(), refuses("aligned to 16 bytes"));
  packed.strides[0] = 0;
  EXPECT_THAT(run(), refuses("must be contiguous"));
  packed.shape[0] = 1;
  EXPECT_THAT(run(), refuses("a row for each expert"));
}

TEST_F(Call, RefusesAnotherDevice) {
  inputs.x.device = {DeviceType::kCuda, 1};
  EXPECT_THAT(run(), refuses("x is on cuda:1, but the layer is on cpu"));
}

TEST_F(Call, RefusesTooManyTokens) {
  for (TensorView* view : {&inputs.x, &inputs.topk_ids, &inputs.topk_weights}) {
    view->shape[0] = int64_t{1} << 31;
    view->strides[0] = 0;
  }
  EXPECT_THAT(run(), refuses("num_tokens is 2147483648"));
}

TEST_F(Call, RefusesXBackwardsAsOut) {
  out.data = &x.back();
  out.strides = {-kHidden, -1};
  EXPECT_THAT(run(), refuses("out overlaps x"));
}

TEST_F(Call, RefusesAnOutWhoseRowsOverlap) {
  out.strides[0] = kHidden - 1;
  EXPECT_THAT(run(), refuses("its elements may overlap"));
}

TEST_F(Call, RefusesASmallWorkspaceBeforeWriting) {
  --workspace.shape[0];
  EXPECT_THAT(run(), refuses("but 3 tokens at top_k 1 need"));
  EXPECT_THAT(y, testing::Each(0));
}

TEST(PackArguments, MembersMustAgreeAndLieOutsideTheDestination) {
  TestLayer layer(2, 32, 16);
  MoeWeights weights = layer.weights();
  const auto pack = [&] { layer.moe().pack(weights, layer.packed()); };
  weights.up.scales.data = layer.packed_bytes.data();
  EXPECT_THAT(pack, refuses("packed overlaps up.scales"));
  weights.up.global_scale.ndim = 0;
  EXPECT_THAT(pack, refuses("up.global_scale has shape [], but must be [2]"));
  weights.up.scales.shape[2] = 1;
  EXPECT_THAT(pack, refuses("up.scales has shape [2, 16, 1], but must be [2, 16, 2]"));
  weights.up.scales.dtype = DType::kUint8;
  EXPECT_THAT(pack, refuses("up.scales has dtype uint8, but must be float8_e4m3fn"));
}

TEST(Quantize, WritesThroughAnyStrides) {
  std::vector<float> values(2 * 32), decoded(values.size());
  for (size_t idx = 0; idx < values.size(); ++idx)
    values[idx] = e2m1_value(idx % 16) * (idx < 16 ? 448.0F : 0.25F);
  TestMatrices matrices(1, 2, 32);
  QuantizedView transposed = matrices.view();
  transposed.data.strides = transposed.scales.strides = {0, 1, 2};
  quantize(contiguous(values.data(), DType::kFp32, {1, 2, 32}), transposed);
  dequantize(transposed, contiguous(decoded.data(), DType::kFp32, {1, 2, 32}));
  EXPECT_EQ(decoded, values);
}

TEST(Quantize, ANanReachesTheGlobalScaleWherePackingRefusesIt) {
  TestLayer layer(2, 32, 16);
  std::vector<float> values(2 * 16 * 32, 1.0F);
  values[600] = e4m3_value(0x7F);
  quantize(contiguous(values.data(), DType::kFp32, {2, 16, 32}), layer.up.view());
  EXPECT_THAT([&] { layer.pack(); }, refuses("up has global scale nan for expert 1"));
}

TEST(Quantize, RefusesAnOutputOfAnotherShapeOrInTheInputsMemory) {
  TestMatrices matrices(1, 2, 32);
  std::vector<float> values(2 * 32);
  TensorView weights = contiguous(values.data(), DType::kFp32, {1, 2, 32});
  QuantizedView out = matrices.view();
  out.data.data = values.data();
  EXPECT_THAT([&] { quantize(weights, out); }, refuses("out.data overlaps weights"));
  weights.shape[2] = 16;
  EXPECT_THAT([&] { quantize(weights, out); },
              refuses("weights has shape [1, 2, 16], but must be [1, 2, 32]"));
}

TEST(Devices, AGpuThatCannotBeUsedIsADeviceFailure) {
  EXPECT_THROW(describe(Device{DeviceType::kCuda, 99}), std::runtime_error);
}

}  // namespace
}  // namespace moesaic
