// The main loop in vectors: one source for every instruction set, type of product and packing.
//
// Vectors run along K. Each (token, row) has a vector of partial sums, whose lanes are added at the end.
//
//   few tokens    packed weights -> registers -> partial sums
//   many tokens   packed weights -> a decoded panel in L1 -> blocks of rows x tokens -> partial sums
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
// A block's sums, one vector of each of its tokens, and one of weights fill the registers.
constexpr int kBlockRows = 4;
constexpr int kBlockTokens = (kVectorRegisters - 1) / (kBlockRows + 1);

// Unrolled, the sanitizers' checks take minutes to compile.
#ifdef __SANITIZE_ADDRESS__
constexpr int kUnrolledVectors = 1;
#else
constexpr int kUnrolledVectors = 16;
#endif

using PartialSums = Floats[kStripRows];

// What the loop needs to know of its products. cpu/strip_bf16.cpp has the other such type.
struct Fp32Products {
  using Weights = Floats;
  static constexpr int kColumns = kSliceColumns;
  static Floats add(Floats sums, Floats weights, Floats tokens) { return sums + weights * tokens; }
  static void with_reader(Packing packing, const auto& visit) { with_fp32_reader(packing, visit); }
};

// A row's slice, as vectors in the order of the products, which is word by word.
template <class Products>
struct SliceVectors {
  static constexpr int kVectors = Products::kColumns * kSliceWords / kLanes;

  static constexpr int64_t token_offset(int64_t slice_idx, int vector_idx) {
    return (slice_idx * Products::kColumns + column(vector_idx)) * kSliceWords + first_word(vector_idx);
  }
  static auto decode(const auto& decoder, int row, int vector_idx) {
    return decoder.weights(first_word(vector_idx), row, column(vector_idx));
  }

 private:
  static constexpr int column(int vector_idx) { return vector_idx % Products::kColumns; }
  static constexpr int first_word(int vector_idx) { return vector_idx / Products::kColumns * kLanes; }
};

template <class Products>
struct Panel {
  static constexpr int kSlices = 16 / Products::kColumns;  // 16 KiB: half of a small L1.

  typename Products::Weights vectors[kSlices * SliceVectors<Products>::kVectors][kStripRows];
  int first_slice, num_slices;
};

// Calls body<width>().
template <int kMaxWidth>
void with_width(int width, const auto& body) {
  if constexpr (kMaxWidth > 1) {
    if (width < kMaxWidth) return with_width<kMaxWidth - 1>(width, body);
  }
  body.template operator()<kMaxWidth>();
}

// The partial sums of some rows and tokens, while they are in registers, which a call would end.
template <class Products, int kRows, int kTokens>
class Block {
 public:
  using Weights = typename Products::Weights;

  [[gnu::always_inline]] Block(const PartialSums* partials, int first_row) {
    for_each([&](int token, int row) { sums_[token][row] = partials[token][first_row + row]; });
  }
  [[gnu::always_inline]] void add(const Weights* weights, const float* const* tokens, int64_t offset) {
    for_each([&](int token, int row) {
      sums_[token][row] =
          Products::add(sums_[token][row], weights[row], load<Weights>(tokens[token] + offset));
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

template <class Products, int kTokens>
[[gnu::noinline, gnu::flatten]] void multiply_directly(const auto& reader, int num_slices,
                                                       const float* const* tokens,
                                                       PartialSums* __restrict partials) {
  using Slice = SliceVectors<Products>;
  for (int slice_idx = 0; slice_idx < num_slices; ++slice_idx) {
#pragma GCC unroll 1
    for (int pair_idx = 0; pair_idx < kRowPairs; ++pair_idx) {
      reader.prefetch_beyond(slice_idx, pair_idx);
      const auto decoder = reader.decoder(slice_idx, pair_idx);
      Block<Products, 2, kTokens> block(partials, 2 * pair_idx);
#pragma GCC unroll kUnrolledVectors
      for (int vector_idx = 0; vector_idx < Slice::kVectors; ++vector_idx) {
        const typename Products::Weights weights[] = {Slice::decode(decoder, 0, vector_idx),
                                                      Slice::decode(decoder, 1, vector_idx)};
        block.add(weights, tokens, Slice::token_offset(slice_idx, vector_idx));
      }
      block.store(partials, 2 * pair_idx);
    }
  }
}

template <class Products>
[[gnu::noinline, gnu::flatten]] void decode_panel(const auto& reader, Panel<Products>& __restrict panel) {
  using Slice = SliceVectors<Products>;
  for (int idx = 0; idx < panel.num_slices; ++idx) {
#pragma GCC unroll 1
    for (int pair_idx = 0; pair_idx < kRowPairs; ++pair_idx) {
      reader.prefetch_beyond(panel.first_slice + idx, pair_idx);
      const auto decoder = reader.decoder(panel.first_slice + idx, pair_idx);
#pragma GCC unroll kUnrolledVectors
      for (int vector_idx = 0; vector_idx < Slice::kVectors; ++vector_idx) {
        const auto even = Slice::decode(decoder, 0, vector_idx), odd = Slice::decode(decoder, 1, vector_idx);
        panel.vectors[idx * Slice::kVectors + vector_idx][2 * pair_idx] = even;
        panel.vectors[idx * Slice::kVectors + vector_idx][2 * pair_idx + 1] = odd;
      }
    }
  }
}

template <class Products, int kTokens>
[[gnu::noinline, gnu::flatten]] void multiply_panel(const Panel<Products>& panel, const float* const* tokens,
                                                    PartialSums* __restrict partials) {
  using Slice = SliceVectors<Products>;
  for (int row = 0; row < kStripRows; row += kBlockRows) {
    Block<Products, kBlockRows, kTokens> block(partials, row);
    for (int idx = 0; idx < panel.num_slices; ++idx) {
#pragma GCC unroll kUnrolledVectors
      for (int vector_idx = 0; vector_idx < Slice::kVectors; ++vector_idx) {
        block.add(&panel.vectors[idx * Slice::kVectors + vector_idx][row], tokens,
                  Slice::token_offset(panel.first_slice + idx, vector_idx));
      }
    }
    block.store(partials, row);
  }
}

template <class Products>
void multiply_by_panels(const auto& reader, int num_slices, const StripProduct& product,
                        PartialSums* partials) {
  constexpr int kPanelSlices = Panel<Products>::kSlices;
  Panel<Products> panel;
  for (panel.first_slice = 0; panel.first_slice < num_slices; panel.first_slice += kPanelSlices) {
    panel.num_slices = std::min(num_slices - panel.first_slice, kPanelSlices);
    decode_panel(reader, panel);
    for (int token = 0; token < product.num_tokens; token += kBlockTokens) {
      with_width<kBlockTokens>(product.num_tokens - token, [&]<int kTokens>() {
        multiply_panel<Products, kTokens>(panel, product.tokens + token, partials + token);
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

template <class Products>
[[gnu::flatten]] void multiply_strip(const StripProduct& product) {
  PartialSums partials[kMaxTileTokens];
  for (int token = 0; token < product.num_tokens; ++token) {
    for (Floats& partial : partials[token]) partial = Floats{};
  }
  const int num_slices = ceil_div(product.strip.k, kSliceK);
  Products::with_reader(product.strip.packing, [&]<class Reader>() {
    const Reader reader(product.strip);
    if (product.num_tokens > kMaxDirectTokens)
      return multiply_by_panels<Products>(reader, num_slices, product, partials);
    with_width<kMaxDirectTokens>(product.num_tokens, [&]<int kTokens>() {
      multiply_directly<Products, kTokens>(reader, num_slices, product.tokens, partials);
    });
  });
  for (int token = 0; token < product.num_tokens; ++token) add_lanes(partials[token], product.sums[token]);
}

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
