// The main loop: one source for every instruction set and packing.
//
// Vectors run along K. Each (token, row) has a vector of partial sums, whose lanes are added at the end.
//
//   few tokens    packed weights -> registers -> partial sums
//   many tokens   packed weights -> a panel of FP32 in L1 -> blocks of rows x tokens -> partial sums
//
// Both ways add the same products in the same order, so a token's bits do not depend on its tile.
//
// Only what decodes is compiled for each packing. It is kept out of line, and so is what the packings share.
#pragma once

#include <algorithm>

#include "cpu/strip.h"
#include "cpu/strip_reader.h"
#include "cpu/vectors.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

constexpr int kMaxDirectTokens = 3;
constexpr int kSliceVectors = kSliceK / kLanes;  // In one row.
constexpr int kPanelSlices = 4;                  // 16 KiB: half of a small L1.
// A block's sums, one vector of each of its tokens, and one of weights fill the registers.
constexpr int kBlockRows = 4;
constexpr int kBlockTokens = (kVectorRegisters - 1) / (kBlockRows + 1);

using PartialSums = Floats[kStripRows];

// A row's vectors follow one another in the order of the products, which is word by word.
struct Panel {
  Floats vectors[kPanelSlices * kSliceVectors][kStripRows];
  int first_slice, num_slices;
};

constexpr int token_offset(int vector_idx) {
  return vector_idx % kSliceColumns * kSliceWords + vector_idx / kSliceColumns * kLanes;
}
Floats decode(const auto& decoder, int row, int vector_idx) {
  return decoder.weights(vector_idx / kSliceColumns * kLanes, row, vector_idx % kSliceColumns);
}

// Calls body<width>().
template <int kMaxWidth>
void with_width(int width, const auto& body) {
  if constexpr (kMaxWidth > 1) {
    if (width < kMaxWidth) return with_width<kMaxWidth - 1>(width, body);
  }
  body.template operator()<kMaxWidth>();
}

// The partial sums of some rows and tokens, while they are in registers, which a call would end.
template <int kRows, int kTokens>
class Block {
 public:
  [[gnu::always_inline]] Block(const PartialSums* partials, int first_row) {
    for_each([&](int token, int row) { sums_[token][row] = partials[token][first_row + row]; });
  }
  [[gnu::always_inline]] void add(const Floats* weights, const float* const* tokens, int64_t offset) {
    for_each([&](int token, int row) {
      sums_[token][row] += weights[row] * load<Floats>(tokens[token] + offset);
    });
  }
  [[gnu::always_inline]] void store(PartialSums* partials, int first_row) const {
    for_each([&](int token, int row) { partials[token][first_row + row] = sums_[token][row]; });
  }

 private:
  [[gnu::always_inline]] static void for_each(const auto& body) {
#pragma GCC unroll 32
    for (int idx = 0; idx < kRows * kTokens; ++idx) body(idx % kTokens, idx / kTokens);
  }

  Floats sums_[kTokens][kRows];
};

template <int kTokens>
[[gnu::noinline, gnu::flatten]] void multiply_directly(const auto& reader, int num_slices,
                                                       const float* const* tokens,
                                                       PartialSums* __restrict partials) {
  for (int slice_idx = 0; slice_idx < num_slices; ++slice_idx) {
    reader.prefetch_beyond(slice_idx);
#pragma GCC unroll 1
    for (int pair_idx = 0; pair_idx < kRowPairs; ++pair_idx) {
      const auto decoder = reader.decoder(slice_idx, pair_idx);
      Block<2, kTokens> block(partials, 2 * pair_idx);
#pragma GCC unroll 16
      for (int vector_idx = 0; vector_idx < kSliceVectors; ++vector_idx) {
        const Floats weights[] = {decode(decoder, 0, vector_idx), decode(decoder, 1, vector_idx)};
        block.add(weights, tokens, slice_idx * kSliceK + token_offset(vector_idx));
      }
      block.store(partials, 2 * pair_idx);
    }
  }
}

[[gnu::noinline, gnu::flatten]] void decode_panel(const auto& reader, Panel& __restrict panel) {
  for (int idx = 0; idx < panel.num_slices; ++idx) {
    reader.prefetch_beyond(panel.first_slice + idx);
#pragma GCC unroll 1
    for (int pair_idx = 0; pair_idx < kRowPairs; ++pair_idx) {
      const auto decoder = reader.decoder(panel.first_slice + idx, pair_idx);
#pragma GCC unroll 16
      for (int vector_idx = 0; vector_idx < kSliceVectors; ++vector_idx) {
        const Floats even = decode(decoder, 0, vector_idx), odd = decode(decoder, 1, vector_idx);
        panel.vectors[idx * kSliceVectors + vector_idx][2 * pair_idx] = even;
        panel.vectors[idx * kSliceVectors + vector_idx][2 * pair_idx + 1] = odd;
      }
    }
  }
}

template <int kTokens>
[[gnu::noinline, gnu::flatten]] void multiply_panel(const Panel& panel, const float* const* tokens,
                                                    PartialSums* __restrict partials) {
  for (int row = 0; row < kStripRows; row += kBlockRows) {
    Block<kBlockRows, kTokens> block(partials, row);
    for (int idx = 0; idx < panel.num_slices; ++idx) {
#pragma GCC unroll 16
      for (int vector_idx = 0; vector_idx < kSliceVectors; ++vector_idx) {
        block.add(&panel.vectors[idx * kSliceVectors + vector_idx][row], tokens,
                  (panel.first_slice + idx) * kSliceK + token_offset(vector_idx));
      }
    }
    block.store(partials, row);
  }
}

void multiply_by_panels(const auto& reader, int num_slices, const StripProduct& product,
                        PartialSums* partials) {
  Panel panel;
  for (panel.first_slice = 0; panel.first_slice < num_slices; panel.first_slice += kPanelSlices) {
    panel.num_slices = std::min(num_slices - panel.first_slice, kPanelSlices);
    decode_panel(reader, panel);
    for (int token = 0; token < product.num_tokens; token += kBlockTokens) {
      with_width<kBlockTokens>(product.num_tokens - token, [&]<int kTokens>() {
        multiply_panel<kTokens>(panel, product.tokens + token, partials + token);
      });
    }
  }
}

inline void add_lanes(const PartialSums& partials, StripSums& sums) {
  for (int row = 0; row < kStripRows; row += kLanes) {
    const Floats row_sums = sum_each(&partials[row]);
    std::memcpy(&sums[row], &row_sums, sizeof row_sums);
  }
}

inline void multiply_strip(const StripProduct& product) {
  PartialSums partials[kMaxTileTokens];
  for (int token = 0; token < product.num_tokens; ++token) {
    for (Floats& partial : partials[token]) partial = Floats{};
  }
  const int num_slices = ceil_div(product.strip.k, kSliceK);
  with_reader(product.strip.packing, [&]<class Reader>() {
    const Reader reader(product.strip);
    if (product.num_tokens > kMaxDirectTokens)
      return multiply_by_panels(reader, num_slices, product, partials);
    with_width<kMaxDirectTokens>(product.num_tokens, [&]<int kTokens>() {
      multiply_directly<kTokens>(reader, num_slices, product.tokens, partials);
    });
  });
  for (int token = 0; token < product.num_tokens; ++token) add_lanes(partials[token], product.sums[token]);
}

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
