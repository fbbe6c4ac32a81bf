// The one operation that is compiled for each instruction set: a strip of weights times a tile of tokens.
#pragma once

#include <array>
#include <cstddef>

#include "format/layout.h"

namespace moesaic::cpu {

// Enough to make decoding a small share of the work, and few enough that their rows stay in L2.
constexpr int kMaxTileTokens = 48;

// An atom holds each pair of rows as 16 consecutive words, and a word has four weights of either row.
constexpr int kRowPairs = kStripRows / 2;
constexpr int kPairWords = 16;
constexpr int kWordColumns = kAtomK / kPairWords;

// Where a token's row keeps its element k. Each 64 elements are stored as [column][word], so that
// a vector of decoded words meets its elements with no shuffle.
constexpr int staged_index(int k) {
  const int step = k % kAtomK / kStepK, lane = k % 8 / 2, column = k % kStepK / 8 * 2 + k % 2;
  return k / kAtomK * kAtomK + column * kPairWords + lane * kAtomSteps + step;
}
static_assert(staged_index(atom_position(/*lane=*/3, /*step=*/1, /*reg=*/2, /*half=*/0).k) ==
              2 * kPairWords + 3 * kAtomSteps + 1);

using StripSums = std::array<float, kStripRows>;

struct StripProduct {
  const std::byte* atoms;
  int num_atoms;
  RowScales scales;
  int num_tokens;              // From 1 to kMaxTileTokens.
  const float* const* tokens;  // Their rows, in staged order, and padded with zeros to whole atoms.
  StripSums* sums;             // The result, for each token.
};

void multiply_strip_baseline(const StripProduct& product);
void multiply_strip_avx2(const StripProduct& product);
void multiply_strip_avx512(const StripProduct& product);

}  // namespace moesaic::cpu
