// The one operation that is compiled for each instruction set: a strip of weights times a tile of tokens.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "format/layout.h"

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
  int num_tokens;              // From 1 to kMaxTileTokens.
  const float* const* tokens;  // Their rows, in staged order, and padded with zeros to whole slices.
  StripSums* sums;             // For each token, the accumulators that GemmScales speaks of.
};

void multiply_strip_baseline(const StripProduct& product);
void multiply_strip_avx2(const StripProduct& product);
void multiply_strip_avx512(const StripProduct& product);

}  // namespace moesaic::cpu
