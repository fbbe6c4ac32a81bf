// The CPU back end, on every instruction set that this machine has.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <limits>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cpu/moe.h"
#include "cpu/workspace.h"
#include "format/nvfp4.h"
#include "format/scalars.h"
#include "moesaic/moe.h"
#include "moesaic/reference.h"

namespace moesaic::cpu {
namespace {

using Bf16s = std::vector<uint16_t>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// All is FP32 until the output is rounded, which moves each value by at most 2^-8 of itself.
constexpr double kMaxRelativeError = 0x1p-8;

// Random codes and block scales, and a global scale that differs from matrix to matrix.
struct Matrices {
  Matrices(int count, int rows, int k, std::mt19937& random)
      : codes(int64_t{count} * rows * k / 2), scales(codes.size() / 8), global_scales(count) {
    for (uint8_t& code : codes) code = random();
    for (uint8_t& scale : scales) scale = 0x60 + random() % 0x1F;
    for (float& scale : global_scales) scale = (1 + random() % 10) * 1e-3F / std::sqrt(static_cast<float>(k));
    view = {.data = contiguous(codes.data(), DType::kUint8, {count, rows, k / 2}),
            .scales = contiguous(scales.data(), DType::kFloat8E4m3, {count, rows, k / 16}),
            .global_scale = contiguous(global_scales.data(), DType::kFp32, {count})};
  }

  std::vector<uint8_t> codes, scales;
  std::vector<float> global_scales;
  QuantizedView view;
};

struct Tokens {
  int num_tokens, top_k;
  Bf16s x;
  std::vector<int64_t> ids;
  std::vector<float> weights;
};

class Layer {
 public:
  Layer(int hidden, int intermediate, int num_experts)
      : layout(expert_layout(hidden, intermediate, num_experts, sizeof(Nvfp4::Atom))),
        gate_(num_experts, intermediate, hidden, random_),
        up_(num_experts, intermediate, hidden, random_),
        down_(num_experts, hidden, intermediate, random_),
        packed_(num_experts * layout.expert_bytes) {
    const Moe moe({.hidden = hidden, .intermediate = intermediate, .num_experts = num_experts}, Device{});
    moe.pack(weights(), contiguous(packed_.data(), DType::kUint8, {num_experts, layout.expert_bytes}));
  }

  // Experts are drawn independently, so a token may have one twice.
  Tokens random_tokens(int num_tokens, int top_k) {
    Tokens tokens{num_tokens, top_k, Bf16s(int64_t{num_tokens} * layout.hidden), {}, {}};
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (uint16_t& value : tokens.x) value = bf16_code(uniform(random_));
    for (int pair = 0; pair < num_tokens * top_k; ++pair) {
      tokens.ids.push_back(static_cast<int64_t>(random_() % layout.num_experts));
      tokens.weights.push_back(uniform(random_));
    }
    return tokens;
  }

  // A call with neither output nor workspace.
  MoeCall call(Tokens& tokens) const {
    return {.packed = packed_.data(),
            .num_tokens = tokens.num_tokens,
            .top_k = tokens.top_k,
            .x = {tokens.x.data(), layout.hidden, 1, DType::kBf16},
            .topk_ids = {tokens.ids.data(), tokens.top_k, 1, DType::kInt64},
            .topk_weights = {tokens.weights.data(), tokens.top_k, 1, DType::kFp32},
            .out = {},
            .workspace = nullptr};
  }

  // Lends the call a workspace full of `fill`, and checks that it keeps within it.
  void run(MoeCall call, const RunOptions& options, uint8_t fill = 0xFF) const {
    const size_t bytes = plan(layout, {call.num_tokens, call.top_k}, describe()).workspace_bytes;
    std::vector<uint8_t> memory(bytes + 2 * kWorkspaceAlignment, fill);
    void* start = memory.data();
    size_t space = memory.size();
    call.workspace = static_cast<std::byte*>(std::align(kWorkspaceAlignment, bytes, start, space));
    run_moe(layout, call, options);
    EXPECT_EQ(std::ranges::count(std::span(memory).last(space - bytes), fill), space - bytes);
  }

  Bf16s run(Tokens& tokens, const RunOptions& options, uint8_t fill = 0xFF) const {
    Bf16s out(tokens.x.size(), fill * 0x101);
    MoeCall whole_call = call(tokens);
    whole_call.out = {out.data(), layout.hidden, 1, DType::kBf16};
    run(whole_call, options, fill);
    return out;
  }

  double relative_error(Tokens& tokens, const Bf16s& out) const {
    const int num_tokens = tokens.num_tokens;
    std::vector<double> expected(out.size());
    reference_moe(weights(),
                  {contiguous(tokens.x.data(), DType::kBf16, {num_tokens, layout.hidden}),
                   contiguous(tokens.ids.data(), DType::kInt64, {num_tokens, tokens.top_k}),
                   contiguous(tokens.weights.data(), DType::kFp32, {num_tokens, tokens.top_k})},
                  contiguous(expected.data(), DType::kFp64, {num_tokens, layout.hidden}));
    double error = 0, norm = 0;
    for (size_t idx = 0; idx < out.size(); ++idx) {
      error += std::pow(bf16_value(out[idx]) - expected[idx], 2);
      norm += std::pow(expected[idx], 2);
    }
    return std::sqrt(error / norm);
  }

  const ExpertLayout layout;

 private:
  [[nodiscard]] MoeWeights weights() const { return {gate_.view, up_.view, down_.view}; }

  std::mt19937 random_{1};
  Matrices gate_, up_, down_;
  std::vector<std::byte> packed_;
};

template <class Element>
std::vector<Element> row_of(const std::vector<Element>& matrix, int64_t row, int64_t width) {
  return {matrix.begin() + row * width, matrix.begin() + (row + 1) * width};
}

Tokens single_token(const Tokens& tokens, int token) {
  return {1, tokens.top_k, row_of(tokens.x, token, tokens.x.size() / tokens.num_tokens),
          row_of(tokens.ids, token, tokens.top_k), row_of(tokens.weights, token, tokens.top_k)};
}

template <class Element>
std::vector<Element> transposed(const std::vector<Element>& matrix, size_t num_rows) {
  const size_t width = matrix.size() / num_rows;
  std::vector<Element> result(matrix.size());
  for (size_t idx = 0; idx < matrix.size(); ++idx) result[idx % width * num_rows + idx / width] = matrix[idx];
  return result;
}

// Each (row, k) of the atom has its own code and scale, which `turn` moves through all the others.
uint32_t code_at(int row, int k, int turn) { return (row * 3 + k * 5 + k / 16 + turn) % 16; }
uint32_t scale_at(int row, int k, int turn) { return 1 + (row * 7 + k / kStepK * 31 + turn / 16) % 126; }

Nvfp4::Atom patterned_atom(int turn) {
  Nvfp4::Atom atom{};
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int step = 0; step < kAtomSteps; ++step) {
      Fragment pairs{};
      for (int idx = 0; idx < 8; ++idx) {
        const auto [row, k] = atom_position(lane, step, idx / 2, idx % 2);
        pairs[idx / 2] |= Nvfp4::code_as_bf16(code_at(row, k, turn)) << (idx % 2 * 16);
      }
      atom.codes[lane][step] = Nvfp4::pack_codes(pairs);
      const auto [row, k] = atom_position(lane, step, 0, 0);
      atom.scales[row / 2][step / 2] |=
          Nvfp4::pack_scales(scale_at(row, k, turn), scale_at(row + 1, k, turn), step);
    }
  }
  return atom;
}

class CpuTest : public testing::TestWithParam<size_t> {
 protected:
  RunOptions options_{.instruction_set = &supported_instruction_sets()[GetParam()], .num_threads = 2};
  // For loops of small calls, whose barriers would crawl on a busy machine.
  RunOptions one_thread_{.instruction_set = options_.instruction_set, .num_threads = 1};
};

TEST_P(CpuTest, DecodesEveryCodeAndScaleExactlyInEveryPlace) {
  std::array<std::array<float, kAtomK>, kAtomK> one_hot{};
  std::array<const float*, kAtomK> tokens{};
  for (int k = 0; k < kAtomK; ++k) {
    one_hot[k][staged_index(k)] = 1;
    tokens[k] = one_hot[k].data();
  }
  for (int turn = 0; turn < 16 * 126; ++turn) {
    const Nvfp4::Atom atom = patterned_atom(turn);
    for (const int num_tokens : {1, 16}) {  // In registers, and through a panel.
      std::array<StripSums, kAtomK> sums{};
      for (int k = 0; k < kAtomK; k += num_tokens) {
        options_.instruction_set->multiply_strip(
            {reinterpret_cast<const std::byte*>(&atom), 1, {1, 2}, num_tokens, &tokens[k], &sums[k]});
      }
      for (int idx = 0; idx < kAtomK * kStripRows; ++idx) {
        const int row = idx / kAtomK, k = idx % kAtomK;
        ASSERT_EQ(sums[k][row], Nvfp4::value(code_at(row, k, turn), scale_at(row, k, turn)) * (1 + row % 2))
            << "row " << row << ", k " << k << ", turn " << turn << ", " << num_tokens << " tokens";
      }
    }
  }
}

TEST_P(CpuTest, MatchesTheReferenceOnRaggedShapes) {
  for (const auto& [hidden, intermediate] : {std::pair{16, 16}, {256, 128}, {80, 352}, {592, 176}}) {
    Layer layer(hidden, intermediate, 8);
    for (const int num_tokens : {1, 9, 130}) {
      Tokens tokens = layer.random_tokens(num_tokens, 2);
      EXPECT_LT(layer.relative_error(tokens, layer.run(tokens, options_)), kMaxRelativeError)
          << "H " << hidden << ", I " << intermediate << ", " << num_tokens << " tokens";
    }
  }
}

TEST_P(CpuTest, MatchesTheReferenceAtTheMostExpertsAndSlots) {
  Layer layer(32, 16, 1024);
  Tokens tokens = layer.random_tokens(40, 32);
  tokens.ids[0] = 1023;
  EXPECT_LT(layer.relative_error(tokens, layer.run(tokens, options_)), kMaxRelativeError);
}

TEST_P(CpuTest, ATokenHasTheSameBitsInATileOfAnySize) {
  Layer layer(336, 80, 1);
  Tokens tokens = layer.random_tokens(2 * kMaxTileTokens + 1, 1);
  Bf16s alone;
  for (int token = 0; token < tokens.num_tokens; ++token) {
    Tokens single = single_token(tokens, token);
    std::ranges::copy(layer.run(single, one_thread_), std::back_inserter(alone));
  }
  for (; tokens.num_tokens > 0; --tokens.num_tokens) {
    tokens.x.resize(tokens.num_tokens * 336);
    alone.resize(tokens.x.size());
    ASSERT_EQ(layer.run(tokens, one_thread_), alone) << tokens.num_tokens << " tokens";
  }
}

TEST_P(CpuTest, BitsDependOnNeitherThreadsNorScratch) {
  Layer layer(272, 176, 8);
  for (const int num_tokens : {1, 33}) {
    Tokens tokens = layer.random_tokens(num_tokens, 8);
    const Bf16s clean = layer.run(tokens, options_, 0);
    for (const int num_threads : {1, 3, 16}) {
      const RunOptions options{options_.instruction_set, num_threads};
      EXPECT_EQ(layer.run(tokens, options, 0x7F), clean);
      EXPECT_EQ(layer.run(tokens, options, 0xFF), clean);
    }
  }
}

TEST_P(CpuTest, NanAndInfinityStayInTheirOwnRows) {
  Layer layer(80, 48, 2);
  Tokens tokens = layer.random_tokens(8, 2);
  const Bf16s clean = layer.run(tokens, options_);
  std::ranges::fill(std::span(tokens.x).subspan(3 * 80, 80), bf16_code(kNan));
  std::ranges::fill(std::span(tokens.x).subspan(4 * 80, 80),
                    bf16_code(std::numeric_limits<float>::infinity()));
  const Bf16s out = layer.run(tokens, options_);
  for (const int token : {0, 1, 2, 5, 6, 7}) EXPECT_EQ(row_of(out, token, 80), row_of(clean, token, 80));
  EXPECT_TRUE(std::isnan(bf16_value(out[3 * 80])));
}

TEST_P(CpuTest, IdsThatNameNoExpertAddNothing) {
  Layer layer(64, 32, 8);
  Tokens tokens = layer.random_tokens(4, 2);
  tokens.ids = {0, 3, 0, 2, 0, 0, 7, 0};
  tokens.weights = {0.5, 0.5, 0, 1, 0, 0, 1, 0};
  const Bf16s expected = layer.run(tokens, options_);

  tokens.ids = {0, 3, -1, 2, 8, (int64_t{1} << 32) + 1, 7, std::numeric_limits<int64_t>::min()};
  std::ranges::replace(tokens.weights, 0.0F, kNan);
  const Bf16s out = layer.run(tokens, options_);
  EXPECT_EQ(out, expected);
  EXPECT_EQ(row_of(out, 2, 64), Bf16s(64, 0));

  std::ranges::fill(tokens.ids, -1);
  EXPECT_EQ(layer.run(tokens, options_), Bf16s(4 * 64, 0));
}

TEST_P(CpuTest, TakesAnyStridesAndNarrowRouting) {
  Layer layer(80, 32, 4);
  Tokens tokens = layer.random_tokens(3, 2);
  tokens.weights = {1, 0.5, -2, 0.5, 1, 1};
  const Bf16s expected = transposed(layer.run(tokens, options_), 3);

  Bf16s x = transposed(tokens.x, 3);
  std::vector<int32_t> ids(tokens.ids.rbegin(), tokens.ids.rend());
  Bf16s bf16_weights = {0x3F80, 0x3F00, 0xC000, 0x3F00, 0x3F80, 0x3F80};
  std::vector<uint16_t> fp16_weights = {0x3C00, 0x3800, 0xC000, 0x3800, 0x3C00, 0x3C00};
  for (const StridedMatrix weights : {StridedMatrix{bf16_weights.data(), 2, 1, DType::kBf16},
                                      StridedMatrix{fp16_weights.data(), 2, 1, DType::kFp16}}) {
    Bf16s out(x.size());
    MoeCall call = layer.call(tokens);
    call.x = {x.data(), 1, 3, DType::kBf16};
    call.topk_ids = {&ids.back(), -2, -1, DType::kInt32};
    call.topk_weights = weights;
    call.out = {out.data(), 1, 3, DType::kBf16};
    layer.run(call, options_);
    EXPECT_EQ(out, expected);
  }
}

// Most slots are dead, so that the batch outgrows the workspace and still takes little time.
TEST_P(CpuTest, ALongBatchGoesInChunksAndMayOverwriteItsTokens) {
  Layer layer(2048, 16, 2);
  Tokens tokens = layer.random_tokens(1025, 32);
  ASSERT_LT(chunk_tokens(layer.layout, {tokens.num_tokens, tokens.top_k}), tokens.num_tokens);
  for (size_t pair = 0; pair < tokens.ids.size(); ++pair) {
    if (pair % 32 != 31 - pair / 32 % 3) tokens.ids[pair] = -1;
  }
  Tokens overwritten = tokens;
  MoeCall call = layer.call(overwritten);
  call.out = call.x;
  layer.run(call, options_);
  for (int token = 0; token < tokens.num_tokens; ++token) {
    Tokens single = single_token(tokens, token);
    ASSERT_EQ(row_of(overwritten.x, token, 2048), layer.run(single, one_thread_)) << "token " << token;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, CpuTest, testing::Range(size_t{0}, supported_instruction_sets().size()),
                         [](const testing::TestParamInfo<size_t>& set) {
                           std::string name(supported_instruction_sets()[set.param].name);
                           std::erase(name, '-');
                           return name;
                         });

TEST(CpuPlan, TheWorkspaceIsBoundedAndNeverShrinks) {
  const ExpertLayout layout = expert_layout(7168, 2048, 256, sizeof(Nvfp4::Atom));
  const auto bytes = [&](Batch batch) { return plan(layout, batch, describe()).workspace_bytes; };
  EXPECT_EQ(bytes({0, 8}), 0);
  for (int top_k = 1; top_k < 32; ++top_k) {
    for (int num_tokens = 1; num_tokens < 5000; ++num_tokens) {
      ASSERT_LE(bytes({num_tokens, top_k}), bytes({num_tokens + 1, top_k}));
      ASSERT_LE(bytes({num_tokens, top_k}), bytes({num_tokens, top_k + 1}));
    }
  }
  EXPECT_LE(bytes({std::numeric_limits<int>::max(), 32}), 256 << 20);
}

}  // namespace
}  // namespace moesaic::cpu
