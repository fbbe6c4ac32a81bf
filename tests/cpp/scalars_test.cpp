// The small floating-point types, against the values of ml_dtypes, CUDA and torch.
#include "format/scalars.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "format/block_scale.h"

namespace moesaic {
namespace {

bool is_same(float first, float second) {
  return first == second || (std::isnan(first) && std::isnan(second));
}

// A safetensors file is the length of a JSON header, that header, and the bytes that its offsets refer to.
template <class Element>
std::vector<Element> golden(const std::string& name) {
  std::ostringstream contents;
  contents << std::ifstream(MOESAIC_TEST_DATA "/scalars.safetensors", std::ios::binary).rdbuf();
  const std::string file = contents.str(), key = "\"data_offsets\":[";
  const size_t entry = file.find('"' + name + "\":");
  if (entry == std::string::npos) throw std::runtime_error("scalars.safetensors has no " + name);

  size_t header_bytes = 0, begin = 0, end = 0;
  char comma = 0;
  std::memcpy(&header_bytes, file.data(), sizeof header_bytes);
  std::istringstream(file.substr(file.find(key, entry) + key.size())) >> begin >> comma >> end;
  std::vector<Element> elements((end - begin) / sizeof(Element));
  std::memcpy(elements.data(), file.data() + sizeof header_bytes + header_bytes + begin, end - begin);
  return elements;
}

void expect_decodes(const std::string& type, float (*value_of)(uint32_t), size_t num_codes) {
  const auto values = golden<float>(type + ".decode");
  ASSERT_EQ(values.size(), num_codes);
  for (uint32_t code = 0; code < num_codes; ++code) {
    EXPECT_PRED2(is_same, value_of(code), values[code]) << "code " << code;
  }
}

void expect_encodes(const std::string& type, uint32_t (*code_of)(float), const std::string& key = "code") {
  const auto values = golden<float>(type + ".x");
  const auto codes = golden<uint8_t>(type + "." + key);
  ASSERT_GT(values.size(), 100);
  for (size_t idx = 0; idx < values.size(); ++idx) EXPECT_EQ(code_of(values[idx]), codes[idx]) << values[idx];
}

TEST(Scalars, E2m1DecodesEveryCode) { expect_decodes("e2m1", e2m1_value, 16); }
TEST(Scalars, E4m3DecodesEveryCode) { expect_decodes("e4m3", e4m3_value, 256); }
TEST(Scalars, Ue8m0DecodesEveryCode) { expect_decodes("ue8m0", ue8m0_value, 256); }
TEST(Scalars, Ue8m0RoundsUpAndSaturatesAsCudaDoes) { expect_encodes("ue8m0", ue8m0_code_up, "code_up"); }
TEST(Scalars, E2m1RoundsAndSaturatesAsCudaDoes) { expect_encodes("e2m1", e2m1_code); }
TEST(Scalars, E4m3RoundsAndSaturatesAsCudaDoes) { expect_encodes("e4m3", e4m3_code); }

TEST(Scalars, Bf16RoundsAsTorchDoes) {
  const auto values = golden<float>("bf16.x");
  const auto codes = golden<uint16_t>("bf16.y");
  ASSERT_GT(values.size(), 100);
  for (size_t idx = 0; idx < values.size(); ++idx) {
    EXPECT_PRED2(is_same, bf16_value(bf16_code(values[idx])), bf16_value(codes[idx])) << values[idx];
  }
}

TEST(Scalars, Fp16DecodesEveryCode) {
  for (uint32_t code = 0; code < 0x7C00; ++code) {
    const int exponent = static_cast<int>(code / 1024);
    const double value =
        exponent == 0 ? std::ldexp(code, -24) : std::ldexp(1024 + code % 1024, exponent - 25);
    ASSERT_EQ(fp16_value(code), value);
    ASSERT_EQ(fp16_value(0x8000 | code), -value);
  }
  EXPECT_EQ(fp16_value(0xFC00), -INFINITY);
  EXPECT_TRUE(std::isnan(fp16_value(0x7C01)));
}

}  // namespace
}  // namespace moesaic
