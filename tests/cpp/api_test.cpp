// What the C++ interface accepts and refuses. The Python tests cover the arguments that torch can express.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "format/scalars.h"
#include "moesaic/linear.h"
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

TEST_F(Call, MapsIds) {
  std::vector<int32_t> expert_map{-1, 0};
  inputs.expert_map = contiguous(expert_map.data(), DType::kInt32, {2});
  run()();
  EXPECT_EQ(y.front(), 0);
  EXPECT_EQ(y.back(), output_for(3));
  inputs.expert_map.strides[0] = 0;
  EXPECT_THAT(run(), refuses("expert_map has shape [2] and strides [0], but must be contiguous"));
}

TEST_F(Call, RefusesTokensInBothForms) {
  inputs.quantized_x = layer.up.view();
  EXPECT_THAT(run(), refuses("x and quantized_x are both given"));
}

// Weights of 1 in rows of 5, which NaN pads to 16 bytes, and a bias of 1, 2, 3.
class PlainLinear : public testing::Test {
 protected:
  static constexpr int64_t kIn = 5, kPaddedIn = 8, kOut = 3;

  PlainLinear() {
    for (int row = 0; row < kOut; ++row) std::fill_n(&matrix[row * kPaddedIn], kIn, bf16_code(1));
    inputs.weight.shape[1] = kIn;
    weights.parts = {{.format = Format::kBf16, .data = inputs.weight}};
    linear.pack(weights, packed);
  }

  auto run() {
    return [this] {
      linear.run(packed, inputs, out, contiguous(scratch.data(), DType::kUint8, {std::ssize(scratch)}));
    };
  }

  Linear linear{{.format = Format::kBf16, .in_features = kIn, .out_features = kOut, .has_bias = true},
                Device{}};
  std::vector<uint16_t> matrix = std::vector<uint16_t>(kOut * kPaddedIn, 0xFFFF);
  std::vector<uint16_t> x = std::vector<uint16_t>(kIn, bf16_code(2)), y = std::vector<uint16_t>(kOut);
  std::vector<float> bias{1, 2, 3};
  std::vector<uint8_t> packed_bytes = std::vector<uint8_t>(linear.packed_bytes());
  std::vector<uint8_t> scratch = std::vector<uint8_t>(linear.plan(1).workspace_bytes);

  LinearWeights weights{.bias = contiguous(bias.data(), DType::kFp32, {kOut})};
  LinearInputs inputs{.x = contiguous(x.data(), DType::kBf16, {1, kIn}),
                      .weight = contiguous(matrix.data(), DType::kBf16, {kOut, kPaddedIn})};
  TensorView packed = contiguous(packed_bytes.data(), DType::kUint8, {1, linear.packed_bytes()});
  TensorView out = contiguous(y.data(), DType::kBf16, {1, kOut});
};

TEST_F(PlainLinear, ReadsTheCallersMatrixButNotItsPadding) {
  matrix[0] = bf16_code(3);
  run()();
  EXPECT_THAT(y, testing::ElementsAre(bf16_code(15), bf16_code(12), bf16_code(13)));
}

TEST_F(PlainLinear, RefusesAMatrixThatTheKernelCannotRead) {
  inputs.weight.strides[0] = kIn;
  EXPECT_THAT(run(), refuses("weight has strides [5, 1]"));
  inputs.weight.data = &matrix[1];
  EXPECT_THAT(run(), refuses("aligned to 16 bytes"));
  inputs.weight.shape[1] = kIn - 1;
  EXPECT_THAT(run(), refuses("weight has shape [3, 4], but must be [3, 5]"));
  inputs.weight = {};
  EXPECT_THAT(run(), refuses("weight is empty"));
}

TEST_F(PlainLinear, RefusesAnOutInTheMatrix) {
  out.data = matrix.data();
  EXPECT_THAT(run(), refuses("out overlaps weight"));
}

TEST_F(PlainLinear, RefusesPartsThatDoNotAddUp) {
  const Linear fused(
      {.format = Format::kBf16, .in_features = kIn, .out_features = kOut, .num_parts = 2, .has_bias = true},
      Device{});
  weights.parts.push_back(weights.parts.front());
  EXPECT_THAT([&] { fused.pack(weights, packed); }, refuses("parts have 6 rows in all, but must have 3"));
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
  EXPECT_THAT([&] { quantize(weights, out); }, refuses("out.data overlaps values"));
  weights.shape[2] = 16;
  EXPECT_THAT([&] { quantize(weights, out); },
              refuses("values has shape [1, 2, 16], but must be [1, 2, 32]"));
}

TEST(Devices, AGpuThatCannotBeUsedIsADeviceFailure) {
  EXPECT_THROW(describe(Device{DeviceType::kCuda, 99}), std::runtime_error);
}

}  // namespace
}  // namespace moesaic
