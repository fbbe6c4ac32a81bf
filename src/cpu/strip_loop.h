// The main loop: one source for every instruction set and weight format.
//
// Vectors run along K. Each (token, row) has a vector of partial sums, whose lanes are added at the end.
//
//   few tokens    packed atoms -> registers -> partial sums
//   many tokens   packed atoms -> a panel of FP32 in L1 -> blocks of rows x tokens -> partial sums
//
// Both ways add the same products in the same order, so a token's bits do not depend on its tile.
#pragma once

#include <algorithm>

#include "cpu/strip.h"
#include "cpu/vectors.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

template <class Decoder>
class StripLoop {
 public:
  static void multiply(const StripProduct& product) {
    PartialSums partials[kMaxTileTokens];
    for (int token = 0; token < product.num_tokens; ++token) {
      for (Floats& partial : partials[token]) partial = Floats{};
    }
    if (product.num_tokens <= kMaxDirectTokens) {
      with_width<kMaxDirectTokens>(product.num_tokens,
                                   [&]<int kTokens>() { multiply_directly<kTokens>(product, partials); });
    } else {
      multiply_by_panels(product, partials);
    }
    for (int token = 0; token < product.num_tokens; ++token) {
      add_lanes(partials[token], product.scales, product.sums[token]);
    }
  }

 private:
  using Atom = typename Decoder::Atom;
  using PartialSums = Floats[kStripRows];

  static constexpr int kMaxDirectTokens = 3;
  static constexpr int kAtomVectors = kAtomK / kLanes;  // In one row.
  static constexpr int kPanelAtoms = 4;                 // 16 KiB: half of a small L1.
  // A block's sums, one vector of each of its tokens, and one of weights fill the registers.
  static constexpr int kBlockRows = 4;
  static constexpr int kBlockTokens = (kVectorRegisters - 1) / (kBlockRows + 1);
  static constexpr int kCacheLineBytes = 64;
  static constexpr int kPrefetchAtoms = 4;

  // A row's vectors follow one another in the order of the products, which is word by word.
  using Panel = Floats[kPanelAtoms * kAtomVectors][kStripRows];

  static constexpr int token_offset(int vector_idx) {
    return vector_idx % kWordColumns * kPairWords + vector_idx / kWordColumns * kLanes;
  }
  static Floats decode(const Decoder& pair, int row, int vector_idx) {
    return pair.weights(vector_idx / kWordColumns * kLanes, row, vector_idx % kWordColumns);
  }

  // Calls body<width>().
  template <int kMaxWidth>
  static void with_width(int width, const auto& body) {
    if constexpr (kMaxWidth > 1) {
      if (width < kMaxWidth) return with_width<kMaxWidth - 1>(width, body);
    }
    body.template operator()<kMaxWidth>();
  }

  // Strips follow one another in memory, so this runs on into the next. A prefetch cannot fault.
  static void prefetch_beyond(const Atom& atom) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(&atom) + kPrefetchAtoms * sizeof(Atom);
    for (size_t offset = 0; offset < sizeof(Atom); offset += kCacheLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset));
    }
  }

  template <int kTokens>
  static void multiply_directly(const StripProduct& product, PartialSums* partials) {
    const auto* atoms = reinterpret_cast<const Atom*>(product.atoms);
    for (int atom_idx = 0; atom_idx < product.num_atoms; ++atom_idx) {
      prefetch_beyond(atoms[atom_idx]);
      for (int pair_idx = 0; pair_idx < kRowPairs; ++pair_idx) {
        const Decoder pair(atoms[atom_idx], pair_idx);
        Block<2, kTokens> block(partials, 2 * pair_idx);
#pragma GCC unroll 16
        for (int vector_idx = 0; vector_idx < kAtomVectors; ++vector_idx) {
          const Floats weights[] = {decode(pair, 0, vector_idx), decode(pair, 1, vector_idx)};
          block.add(weights, product.tokens, atom_idx * kAtomK + token_offset(vector_idx));
        }
        block.store(partials, 2 * pair_idx);
      }
    }
  }

  static void multiply_by_panels(const StripProduct& product, PartialSums* partials) {
    Panel panel;
    for (int first_atom = 0; first_atom < product.num_atoms; first_atom += kPanelAtoms) {
      const int num_atoms = std::min(product.num_atoms - first_atom, kPanelAtoms);
      decode_panel(reinterpret_cast<const Atom*>(product.atoms) + first_atom, num_atoms, panel);
      for (int token = 0; token < product.num_tokens; token += kBlockTokens) {
        with_width<kBlockTokens>(product.num_tokens - token, [&]<int kTokens>() {
          multiply_panel<kTokens>(panel, first_atom, num_atoms, product.tokens + token, partials + token);
        });
      }
    }
  }

  static void decode_panel(const Atom* atoms, int num_atoms, Panel& panel) {
    for (int atom_idx = 0; atom_idx < num_atoms; ++atom_idx) {
      prefetch_beyond(atoms[atom_idx]);
      for (int pair_idx = 0; pair_idx < kRowPairs; ++pair_idx) {
        const Decoder pair(atoms[atom_idx], pair_idx);
#pragma GCC unroll 16
        for (int vector_idx = 0; vector_idx < kAtomVectors; ++vector_idx) {
          const Floats even = decode(pair, 0, vector_idx), odd = decode(pair, 1, vector_idx);
          panel[atom_idx * kAtomVectors + vector_idx][2 * pair_idx] = even;
          panel[atom_idx * kAtomVectors + vector_idx][2 * pair_idx + 1] = odd;
        }
      }
    }
  }

  template <int kTokens>
  static void multiply_panel(const Panel& panel, int first_atom, int num_atoms, const float* const* tokens,
                             PartialSums* partials) {
    for (int row = 0; row < kStripRows; row += kBlockRows) {
      Block<kBlockRows, kTokens> block(partials, row);
      for (int atom_idx = 0; atom_idx < num_atoms; ++atom_idx) {
#pragma GCC unroll 16
        for (int vector_idx = 0; vector_idx < kAtomVectors; ++vector_idx) {
          block.add(&panel[atom_idx * kAtomVectors + vector_idx][row], tokens,
                    (first_atom + atom_idx) * kAtomK + token_offset(vector_idx));
        }
      }
      block.store(partials, row);
    }
  }

  static void add_lanes(const PartialSums& partials, RowScales scales, StripSums& sums) {
    Floats factors;
    for (int lane = 0; lane < kLanes; ++lane) factors[lane] = lane % 2 == 0 ? scales.even : scales.odd;
    for (int row = 0; row < kStripRows; row += kLanes) {
      const Floats scaled = sum_each(&partials[row]) * (factors * Decoder::kDecodeFactor);
      std::memcpy(&sums[row], &scaled, sizeof scaled);
    }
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
};

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
