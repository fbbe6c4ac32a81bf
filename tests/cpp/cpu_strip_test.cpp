// The CPU's main loop, with every packing on every instruction set that this machine has.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "cpu/expert_matrix.h"
#include "cpu_cases.h"

namespace moesaic::cpu::test {
namespace {

constexpr std::array kOneOfEachPacking = {
    Pairing{Format::kNvfp4},
    Pairing{Format::kMxfp4},
    Pairing{Format::kMxfp8},
    Pairing{Format::kFp8Block},
    Pairing{Format::kFp8Block, InputFormat::kFp8Block},
    Pairing{Format::kNvfp4, InputFormat::kNvfp4},
    Pairing{Format::kMxfp4, InputFormat::kMxfp4},
    Pairing{Format::kMxfp4, InputFormat::kMxfp8},
    Pairing{Format::kMxfp8, InputFormat::kMxfp8},
    Pairing{Format::kMxfp4, InputFormat::kFp8Channel},
    Pairing{Format::kInt4},
    Pairing{Format::kInt4, InputFormat::kNone, /*has_small_groups=*/true},
    Pairing{Format::kInt4, InputFormat::kFp8Block},
    Pairing{Format::kInt8},
    Pairing{Format::kBf16},
    Pairing{Format::kFp16}};

RunOptions options_for(size_t set_idx, int num_threads) {
  return {.instruction_set = &supported_instruction_sets()[set_idx], .num_threads = num_threads};
}

std::string set_name(size_t set_idx) {
  std::string name(supported_instruction_sets()[set_idx].name);
  std::erase(name, '-');
  return name;
}

// Most calls have one thread, since barriers crawl on a busy machine.
class CpuPacking : public testing::TestWithParam<std::tuple<size_t, Pairing>> {
 protected:
  // The least size from `k` on that the format allows.
  [[nodiscard]] int allowed(int k) const { return round_up(k, traits_of(pairing_.format).k_multiple); }

  const RunOptions options_ = options_for(std::get<0>(GetParam()), 1);
  const Pairing pairing_ = std::get<1>(GetParam());
};

constexpr int kPatternRows = 256, kPatternK = 128;

// Moves all the codes and all the scales past each other as `turn` grows, a few neighbouring scales at a
// time.
class Pattern {
 public:
  Pattern(Format format, ScaleBlock block)
      : num_codes(!is_quantized(format)              ? 1 << 16
                  : traits_of(format).code_bits == 4 ? 16
                                                     : 256),
        num_scales(format == Format::kNvfp4                            ? 127
                   : is_mx(format)                                     ? 255
                   : format == Format::kFp8Block || is_integer(format) ? 16
                                                                       : 1),
        num_turns(is_quantized(format) ? ceil_div(num_scales, kTurnScales)
                                       : num_codes / (kPatternRows * kPatternK)),
        matrices(format, {1, kPatternRows, kPatternK}, block),
        is_covered_(int64_t{num_codes} * num_scales) {}

  void fill(int turn) {
    const MatrixStack& stack = matrices.stack;
    for (int idx = 0; idx < kPatternRows * kPatternK; ++idx) {
      const StackIndex weight = stack.shape.nth(idx), block = stack.block_of(weight);
      const int64_t scale =
          std::min<int64_t>(turn * kTurnScales + (block.row + block.column) % kTurnScales, num_scales - 1);
      const int64_t code = (is_quantized(stack.format) ? idx * 5 + idx / 16 + weight.row / 2 * 37
                                                       : idx + turn * stack.shape.size()) %
                           num_codes;
      if (is_integer(stack.format)) {
        stack.scales.at<float>(block) = bf16_value(bf16_code(std::pow(-3.0F, static_cast<float>(scale) - 8)));
        stack.zeros.at<uint8_t>(block) = (block.row / 2 + 5 * block.column + turn) % num_codes;
      } else if (stack.scales.dtype == DType::kFp32) {
        stack.scales.at<float>(block) = std::pow(1e4F, static_cast<float>(scale) - 8);
      } else if (stack.scales.is_present()) {
        stack.scales.at<uint8_t>(block) = scale;
      }
      matrices.set_code(weight, code);
      if (!is_finite(value(weight))) matrices.set_code(weight, 0);  // Packing would refuse it.
      is_covered_[code * num_scales + scale] = true;
    }
  }

  [[nodiscard]] float value(StackIndex weight) const {
    return matrices.stack.element(weight) * matrices.stack.scale(weight);
  }
  [[nodiscard]] bool has_covered_all() const { return std::ranges::count(is_covered_, false) == 0; }

  const int num_codes, num_scales, num_turns;
  Matrices matrices;

 private:
  static constexpr int kTurnScales = 2;

  std::vector<bool> is_covered_;
};

// Token k is 1 at element k, and so picks out the weights there.
class OneHotTokens {
 public:
  OneHotTokens(const MainLoop& loop, Packing packing) : loop_(loop), rows_(kPatternK) {
    for (int k = 0; k < kPatternK; ++k) {
      const int slice = k - k % kSliceK, bf16_idx = slice + staged_bf16_index(packing, k % kSliceK);
      if (loop.takes_bf16) {
        rows_[k][bf16_idx / 2] = std::bit_cast<float>(uint32_t{bf16_code(1)} << bf16_idx % 2 * 16);
      } else {
        rows_[k][slice + staged_index(packing, k % kSliceK)] = 1;
      }
    }
  }

  [[nodiscard]] std::array<StripSums, kPatternK> multiply(const Strip& strip, int tile_tokens) const {
    std::array<StripSums, kPatternK> sums{};
    std::vector<const float*> tokens(tile_tokens);
    std::vector<float> interleaved(int64_t{tile_tokens} * kPatternK);
    if (loop_.enter != nullptr) loop_.enter();
    for (int k = 0; k < kPatternK; k += tile_tokens) {
      for (int idx = 0; idx < tile_tokens; ++idx) tokens[idx] = rows_[k + idx].data();
      if (loop_.interleave != nullptr) {
        loop_.interleave(tokens.data(), tile_tokens, kPatternK / 2, interleaved.data());
        tokens[0] = interleaved.data();
      }
      loop_.multiply_strip({strip, tile_tokens, tokens.data(), &sums[k]});
    }
    if (loop_.leave != nullptr) loop_.leave();
    return sums;
  }

 private:
  const MainLoop& loop_;
  std::vector<std::array<float, kPatternK>> rows_;
};

TEST_P(CpuPacking, DecodesEveryCodeAndScaleExactly) {
  const MainLoop& loop = options_.instruction_set->main_loop(pairing_.packing());
  const OneHotTokens tokens(loop, pairing_.packing());
  const ExpertLayout layout =
      spec_of({.pairing = pairing_, .kind = kLinear, .hidden = kPatternK, .intermediate = kPatternRows})
          .layout;
  Pattern pattern(pairing_.format, layout.atom.packing == Packing::kInt4 ? ScaleBlock{0, 6}
                                                                         : traits_of(pairing_.format).block);
  const LayerWeights weights{.kind = kLinear, .fc1 = {.projections = {{.matrices = pattern.matrices.stack}}}};

  for (int turn = 0; turn < pattern.num_turns; ++turn) {
    pattern.fill(turn);
    const std::vector<std::byte> bytes = packed(weights, layout);
    const LayerCall call{.packed = bytes.data(), .matrix = first_matrix(pattern.matrices.stack.data)};
    const ExpertMatrix matrix(layout, layout.fc1, call, 0);
    for (int strip_idx = 0; strip_idx < kPatternRows / kStripRows; ++strip_idx) {
      std::array sums = tokens.multiply(matrix.strip(strip_idx), 32);
      ASSERT_EQ(tokens.multiply(matrix.strip(strip_idx), 2), sums);
      const StripFactors factors = matrix.factors(strip_idx);
      options_.instruction_set->epilogue.scale(factors, sums.data(), kPatternK);
      for (int idx = 0; idx < kPatternK * kStripRows; ++idx) {
        const int row = strip_idx * kStripRows + idx / kPatternK, k = idx % kPatternK;
        // BF16 instructions take subnormal numbers for zero.
        const float value = pattern.value({0, row, k});
        const bool is_flushed = loop.takes_bf16 && is_exact_in_bf16(pairing_.packing()) &&
                                std::abs(value / factors.factors[row % kStripRows]) < 0x1p-126;
        ASSERT_EQ(sums[k][row % kStripRows], is_flushed ? 0 : value)
            << "row " << row << ", k " << k << ", turn " << turn;
      }
    }
  }
  EXPECT_TRUE(pattern.has_covered_all());
}

TEST_P(CpuPacking, MatchesTheReferenceOnRaggedShapes) {
  for (const LayerKind kind : {kGatedExperts, kUngatedExperts, kLinear}) {
    for (const auto& [hidden, intermediate] : {std::pair{1, 1}, {256, 128}, {67, 203}, {333, 41}}) {
      Layer layer({.pairing = pairing_,
                   .kind = kind,
                   .hidden = allowed(hidden),
                   .intermediate = kind == kLinear ? intermediate : allowed(intermediate),
                   .num_experts = kind == kLinear ? 1 : 3,
                   .has_biases = hidden != 256});
      for (const int num_tokens : {1, 4, 75})
        EXPECT_TRUE(layer.matches_reference(layer.random_tokens(num_tokens, 2), options_));
    }
  }
}

TEST_P(CpuPacking, ATokenHasTheSameBitsInATileOfAnySize) {
  Layer layer({.pairing = pairing_, .hidden = allowed(333), .intermediate = allowed(77), .has_biases = true});
  Tokens tokens = layer.random_tokens(kMaxTileTokens + 1, 1);
  Codes alone;
  for (int token = 0; token < tokens.num_tokens; ++token) {
    Tokens single = single_token(tokens, token);
    std::ranges::copy(layer.run(single, options_), std::back_inserter(alone));
  }
  for (; tokens.num_tokens > 0; --tokens.num_tokens) {
    alone.resize(int64_t{tokens.num_tokens} * layer.width);
    ASSERT_EQ(layer.run(tokens, options_), alone) << tokens.num_tokens << " tokens";
  }
}

TEST_P(CpuPacking, BitsDependOnNeitherThreadsNorScratch) {
  for (const LayerKind kind : {kGatedExperts, kLinear}) {
    Layer layer({.pairing = pairing_,
                 .kind = kind,
                 .hidden = allowed(271),
                 .intermediate = allowed(173),
                 .num_experts = kind == kLinear ? 1 : 8});
    for (const int num_tokens : {1, 33}) {
      Tokens tokens = layer.random_tokens(num_tokens, 8);
      const Codes clean = layer.run(tokens, options_, 0);
      EXPECT_EQ(layer.run(tokens, {options_.instruction_set, 3}, 0x7F), clean);
      EXPECT_EQ(layer.run(tokens, {options_.instruction_set, 16}, 0xFF), clean);
    }
  }
}

TEST_P(CpuPacking, NanAndInfinityStayInTheirOwnRows) {
  expect_rows_kept_apart(
      {.pairing = pairing_, .hidden = allowed(77), .intermediate = allowed(45), .num_experts = 2}, options_);
}

// A set with a BF16 loop leaves the other packings to a narrower set's loop.
std::vector<std::tuple<size_t, Pairing>> each_loop_and_packing() {
  std::vector<std::tuple<size_t, Pairing>> cases;
  for (size_t set_idx = 0; const InstructionSet& set : supported_instruction_sets()) {
    for (const Pairing& pairing : kOneOfEachPacking) {
      if (set.bf16_loop == nullptr || set.is_for_bf16_loop(pairing.packing()))
        cases.emplace_back(set_idx, pairing);
    }
    ++set_idx;
  }
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Each, CpuPacking, testing::ValuesIn(each_loop_and_packing()), [](const auto& test) {
  return set_name(std::get<0>(test.param)) + "_" + std::get<1>(test.param).name();
});

// Memory whose last byte is followed by a page that cannot be read.
class GuardedMemory {
 public:
  explicit GuardedMemory(size_t bytes)
      : bytes_(bytes), mapped_bytes_(round_up(bytes, page_bytes_) + page_bytes_) {
    pages_ = static_cast<std::byte*>(
        mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    EXPECT_EQ(mprotect(data() + bytes, page_bytes_, PROT_NONE), 0);
  }
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory() { munmap(pages_, mapped_bytes_); }

  [[nodiscard]] std::byte* data() const { return pages_ + mapped_bytes_ - page_bytes_ - bytes_; }

 private:
  const size_t page_bytes_ = sysconf(_SC_PAGESIZE), bytes_, mapped_bytes_;
  std::byte* pages_;
};

class CpuRows : public testing::TestWithParam<size_t> {
 protected:
  const RunOptions options_ = options_for(GetParam(), 1);
};

TEST_P(CpuRows, ReadsNothingAroundABorrowedMatrix) {
  constexpr int64_t kRows = 19, kK = 72, kStride = 136;
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    Layer layer({.pairing = {format}, .kind = kLinear, .hidden = kK, .intermediate = kRows});
    for (const int num_tokens : {1, 5}) {
      Tokens tokens = layer.random_tokens(num_tokens, 1);
      LayerCall call = layer.call(tokens);
      constexpr int64_t kElements = (kRows - 1) * kStride + kK;
      const GuardedMemory memory(kElements * sizeof(uint16_t));
      const StridedMatrix matrix{memory.data(), kStride, 1, call.matrix.dtype};
      for (int64_t idx = 0; idx < kElements; ++idx) {
        const int64_t row = idx / kStride, k = idx % kStride;
        matrix.at<uint16_t>(row, k) = k < kK ? call.matrix.at<uint16_t>(row, k) : code_of(kNan, matrix.dtype);
      }
      Codes out(num_tokens * kRows);
      call.matrix = matrix;
      call.out = {out.data(), kRows, 1, matrix.dtype};
      layer.run(call, options_);
      EXPECT_EQ(out, layer.run(tokens, options_));
    }
  }
}

// The caller may write these into a matrix that it shares, after packing has checked it.
TEST_P(CpuRows, KeepsInfiniteAndNanFp16Weights) {
  const Codes column = {0x7C00, 0xFC00, 0x7C01};
  std::array<float, kSliceK> token{1};
  const float* const row = token.data();
  const Strip strip{Packing::kFp16, reinterpret_cast<const std::byte*>(column.data()), 1, 3,
                    sizeof(uint16_t)};
  StripSums sums{};
  options_.instruction_set->fp32_loop.multiply_strip({strip, 1, &row, &sums});
  EXPECT_EQ(sums[0], kInfinity);
  EXPECT_EQ(sums[1], -kInfinity);
  EXPECT_TRUE(std::isnan(sums[2]));
}

TEST_P(CpuRows, NanPassesThroughTheActivationsClamps) {
  using enum ActivationKind;
  for (const ActivationKind kind : {kSwiglu, kSwigluOai, kSwigluStep, kGeglu, kGegluTanh, kRelu2}) {
    StripSums sums{kNan, kind == kRelu2 ? kNan : 1, 1, kNan};
    options_.instruction_set->epilogue.activate({.kind = kind, .limit = 7}, &sums, 1);
    EXPECT_TRUE(std::isnan(sums[0]) && std::isnan(sums[1])) << message(kind);
  }
}

// The series is good to 2^-22, and a few roundings follow it. Below -88 the sigmoid is subnormal.
TEST_P(CpuRows, SwigluKeepsItsDigitsOverTheWholeRange) {
  for (int step = -2000; step < 2000; step += kRowPairs) {
    StripSums gates{};
    for (int pair = 0, row = 0; pair < kRowPairs; ++pair, row += 2)
      gates[row] = 0.0731F * (step + pair), gates[row + 1] = 1;
    StripSums results = gates;
    options_.instruction_set->epilogue.activate({}, &results, 1);
    for (int idx = 0; idx < kRowPairs; ++idx) {
      const double gate = gates[2 * idx], expected = gate / (1 + std::exp(-gate));
      ASSERT_NEAR(results[idx], expected, gate < -88 ? 0x1p-120 : std::abs(expected) * 0x1p-21) << gate;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, CpuRows, testing::Range(size_t{0}, supported_instruction_sets().size()),
                         [](const auto& test) { return set_name(test.param); });

}  // namespace
}  // namespace moesaic::cpu::test
