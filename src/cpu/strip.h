// What is compiled for each instruction set: a strip of weights times a tile of tokens, and its epilogue.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "format/layout.h"
#include "moesaic/formats.h"

namespace moesaic::cpu {

// Enough to make decoding a small share of the work, and few enough that their rows stay in L2.
constexpr int kMaxTileTokens = 48;

// A strip is decoded a pair of rows and a slice of K at a time. A row's slice is four columns of 16 words,
// where a column is what the same shifts and masks take out of consecutive words.
constexpr int kRowPairs = kStripRows / 2;
constexpr int kSliceWords = 16;
constexpr int kSliceColumns = 4;
constexpr int kSliceK = kSliceColumns * kSliceWords;
static_assert(kSliceK == kAtomK);

// Where a token keeps a slice's element k: at [column][word] of the weight that it multiplies, so that
// a vector of decoded weights meets its elements with no shuffle. For atoms, this inverts atom_position(),
// or the dealing of format/block_scaled.h.
constexpr int staged_index(Packing packing, int k) {
  const auto at = [](int column, int word) { return column * kSliceWords + word; };
  switch (packing) {
    case Packing::kInt4:
    case Packing::kInt4By32:
    case Packing::kNvfp4:
    case Packing::kMxfp4: return at(k % 16 / 8 * 2 + k % 2, k % 8 / 2 * 4 + k / 16);
    case Packing::kInt8:
    case Packing::kMxfp8:
    case Packing::kFp8: return at(k / 32 * 2 + k % 2, k % 8 / 2 * 4 + k % 32 / 8);
    case Packing::kFp8ForFp8: return at(k % 4, k / 4);
    case Packing::kInt4AsFp8:
    case Packing::kMxfp4AsFp8:
    case Packing::kMxfp4AsFp8ByRow: return at(k % 4, k % 16 / 4 * 4 + k % 32 / 16 * 2 + k / 32);
    case Packing::kNvfp4ForFp4:
    case Packing::kMxfp4ForFp4:
    case Packing::kMxfp4ForFp8: return at(k % 2 * 2 + k % 8 / 4, k % 32 / 8 * 4 + k % 4 / 2 * 2 + k / 32);
    case Packing::kMxfp8ForFp8: return at(k % 8 / 2, k % 32 / 8 * 4 + k / 32 * 2 + k % 2);
    case Packing::kFp16: return k;
    case Packing::kBf16: return at(k / 32 * 2 + k % 2, k % 32 / 2);
  }
  __builtin_unreachable();
}

// In BF16, two columns share their words. AMX scales whole columns, so each is one group of integers.
constexpr int staged_bf16_index(Packing packing, int k) {
  const int column = staged_index(packing, k) / kSliceWords, word = staged_index(packing, k) % kSliceWords;
  const auto at = [&](int new_column, int new_word) {
    return (new_column * kSliceWords + new_word) * 2 + column % 2;
  };
  if (packing == Packing::kInt4By32) return at(word % 4 / 2, word / 4 * 4 + column / 2 * 2 + word % 2);
  return at(column / 2, word);
}

// Whether BF16 holds the tokens and each code x scale. Tokens that an input format has rounded need FP32.
constexpr bool is_exact_in_bf16(Packing packing) {
  using enum Packing;
  return packing == kNvfp4 || packing == kMxfp4 || packing == kMxfp8 || packing == kBf16;
}
// Whether it holds the tokens and at least the codes.
constexpr bool has_bf16_codes(Packing packing) {
  using enum Packing;
  return is_exact_in_bf16(packing) || packing == kFp8 || packing == kInt4 || packing == kInt4By32 ||
         packing == kInt8;
}

struct Strip {
  Packing packing;
  const std::byte* data;  // Its first atom, or its first row.
  int k;
  // Row-major weights may end with the last of these rows, and with its last element.
  int num_rows = kStripRows;
  int64_t row_bytes = 0;
  // Where the packing has AtomScales: the first atom's, and how far on the next one's are.
  const AtomScales* atom_scales = nullptr;
  int atom_scales_stride = 0;
};

using StripSums = std::array<float, kStripRows>;

struct StripProduct {
  Strip strip;
  int num_tokens;  // From 1 to kMaxTileTokens.
  // Their rows, in staged order, and padded with zeros to whole slices. A word holds one FP32 number or two
  // BF16 ones. A loop that interleaves takes only the first pointer, to what it has made of them.
  const float* const* tokens;
  StripSums* sums;  // For each token, the accumulators that GemmScales speaks of.
};

// A call takes one loop for all of its tiles, so that a token's bits do not depend on their sizes.
struct MainLoop {
  void (*multiply_strip)(const StripProduct& product);
  bool takes_bf16 = false;
  // Writes num_tokens x num_words, and may overwrite a cache line more. One token's row stays as it is.
  void (*interleave)(const float* const* tokens, int num_tokens, int num_words, float* out) = nullptr;
  // Each thread calls these around its products.
  void (*enter)() = nullptr;
  void (*leave)() = nullptr;
};

// A result is its sum x factor + bias. In FP64, since a factor may lie outside FP32's range where the result
// does not.
struct StripFactors {
  std::array<double, kStripRows> factors, biases;
};

// Both work in place. With a gate, the activations are the first half of each token's sums.
struct Epilogue {
  void (*scale)(const StripFactors& factors, StripSums* sums, int num_tokens);
  void (*activate)(const Activation& activation, StripSums* sums, int num_tokens);
};

extern const MainLoop kLoopBaseline, kLoopAvx2, kLoopAvx512, kLoopBf16, kLoopAmx;
extern const Epilogue kEpilogueBaseline, kEpilogueAvx2, kEpilogueAvx512;

}  // namespace moesaic::cpu
