// Packs the weights that meet 16-bit tokens, a row at a time: one source for every instruction set.
//
// A row's share of an atom goes to four of a warp's lanes. Word w of each comes from the share's bytes 8w to
// 8w + 7. Of four-bit codes, lane i takes bytes i and i + 4 of those. Of eight-bit ones, 2i and 2i + 1.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "cpu/convert_steps.h"
#include "cpu/vectors.h"
#include "format/pack.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

template <class Weights>
constexpr bool kIsInteger = Weights::kTraits.least_group > 0;

// The bits that a lane's two bytes of a row give to its word.
template <class Weights, bool kIsOdd>
constexpr uint32_t word_of(uint32_t bytes) {
  constexpr int kBits = Weights::kBitsPerCode;
  const auto code = [&](int idx) { return bytes >> idx * kBits & ((1 << kBits) - 1); };
  uint32_t word = 0;
  for (int idx = 0; idx < 16 / kBits; idx += 2) {
    const int reg = idx + int{kIsOdd};
    if constexpr (kIsInteger<Weights>) {
      word |= (code(idx) | code(idx + 1) << 16) << reg * kBits;
    } else {
      Fragment pairs{};
      pairs[reg] = Weights::code_as_bf16(code(idx)) | Weights::code_as_bf16(code(idx + 1)) << 16;
      word |= Weights::pack_codes(pairs)[0];
    }
  }
  return word;
}

// word_of() only moves bits. These are the ones that it moves left by kDistance.
template <class Weights, bool kIsOdd, int kDistance>
constexpr uint32_t kBitsMovedBy = [] {
  uint32_t bits = 0;
  for (int bit = 0; bit < 16; ++bit) {
    if (std::countr_zero(word_of<Weights, kIsOdd>(1U << bit)) - bit == kDistance) bits |= 1U << bit;
  }
  return bits;
}();

// word_of() for the low half of each lane: a mask and a shift for each distance that some bit moves by.
template <class Weights, bool kIsOdd, int kDistance = -15>
Words words_of(Words bytes) {
  const Words bits = bytes & kBitsMovedBy<Weights, kIsOdd, kDistance>;
  if constexpr (kDistance < 0) {
    return bits >> -kDistance | words_of<Weights, kIsOdd, kDistance + 1>(bytes);
  } else if constexpr (kDistance < 31) {
    return bits << kDistance | words_of<Weights, kIsOdd, kDistance + 1>(bytes);
  } else {
    return bits << kDistance;
  }
}

// For each step, its codes are stored as (codes & kept) ^ flipped.
struct StepMasks {
  FourWords kept = ~FourWords{}, flipped{};
};

// What add_codes() does. `bytes` are the row's share of the atom.
template <class Weights, bool kIsOdd>
void add_row_codes(const uint8_t* bytes, const StepMasks& masks, int pair_idx,
                   typename Weights::AtomCodes& codes) {
  constexpr bool kHasNibbles = Weights::kBitsPerCode == 4;
  for (int idx = 0; idx < Weights::kStepWords; ++idx, bytes += 2 * sizeof(FourWords)) {
    const auto masked = [&](FourWords words) {  // In eight bits, these are two steps of one group.
      return kHasNibbles ? (words & masks.kept) ^ masks.flipped
                         : (words & masks.kept[2 * idx]) ^ masks.flipped[2 * idx];
    };
    const auto first = load<FourWords>(bytes), second = load<FourWords>(bytes + sizeof(FourWords));
    const FourWords low = masked(__builtin_shufflevector(first, second, 0, 2, 4, 6));
    const FourWords high = masked(__builtin_shufflevector(first, second, 1, 3, 5, 7));
    const FourWords even = (low & 0x00FF00FF) | (high << 8 & 0xFF00FF00);
    const FourWords odd = (low >> 8 & 0x00FF00FF) | (high & 0xFF00FF00);
    const FourWords by_lane[] = {kHasNibbles ? even : low, kHasNibbles ? odd : low >> 16,
                                 kHasNibbles ? even >> 16 : high, (kHasNibbles ? odd : high) >> 16};
#pragma GCC unroll 4
    for (int lane = 0; lane < RowOfAtom::kLanes; lane += kLanes / 4) {
      void* const place = &codes[idx][pair_idx * RowOfAtom::kLanes + lane];
      const Words lane_bytes = load_in_fours([&](int word) { return &by_lane[lane + word / 4]; });
      const Words words = load<Words>(place) | words_of<Weights, kIsOdd>(lane_bytes);
      std::memcpy(place, &words, sizeof words);
    }
  }
}

// By the step's parity and the scale's byte.
template <bool kIsOdd>
constexpr auto kNvfp4ScaleWords = [] {
  std::array<std::array<uint32_t, 0x80>, 2> words{};
  for (int step = 0; step < 2; ++step) {
    for (uint32_t scale = 0; scale < 0x7F; ++scale) {
      words[step][scale] = Nvfp4::pack_scales(kIsOdd ? 0 : scale, kIsOdd ? scale : 0, step);
    }
  }
  return words;
}();

// Each of these stores a row's scales as the packing's pack() does, and says what becomes of its codes.
template <bool kIsOdd>
StepMasks add_nvfp4_scales(const RowOfAtom& row, Nvfp4::Atom& atom) {
  std::array<uint32_t, kAtomSteps> scales;
  for (int step = 0; step < kAtomSteps; ++step) scales[step] = row.scale_byte(step * kStepK) & 0x7F;
  for (int step = 0; step < kAtomSteps; ++step)
    atom.scales[row.pair_idx()][step / 2] |= kNvfp4ScaleWords<kIsOdd>[step % 2][scales[step]];
  return {.kept = bits_as<FourWords>(FourWords{scales[0], scales[1], scales[2], scales[3]} != 0)};
}

template <class Weights>
StepMasks add_integer_scales(const RowOfAtom& row, typename Weights::Atom& atom) {
  std::array<uint32_t, Weights::kAtomGroups> kept, flipped;
  for (int idx = 0; idx < Weights::kAtomGroups; ++idx) {
    const IntegerGroup<Weights::kBitsPerCode> group(row, idx * Weights::kGroupSteps * kStepK);
    Weights::add_group_scale(group, idx, row.idx() % 2 * 16, atom.scales[row.pair_idx()]);
    kept[idx] = group.is_kept() ? ~0U : 0, flipped[idx] = group.is_flipped() ? ~0U : 0;
  }
  const auto by_step = [](const auto& groups) {
    return FourWords{groups.front(), groups.front(), groups.back(), groups.back()};
  };
  return {by_step(kept), by_step(flipped)};
}

template <class Weights, bool kIsOdd>
void pack_whole_atoms(const PackRows& pass, StackIndex first, int packed_row) {
  const MatrixStack matrices = pass.matrices;  // A copy, which stores cannot be taken to change.
  const PackedGemm gemm{pass.packed + first.matrix * pass.layout.expert_bytes, pass.gemm};
  const int strip_idx = packed_row / kStripRows, scale_offset = pass.scale_offset;
  auto* atom = &gemm.atom<typename Weights::Atom>(strip_idx, 0);
  const uint8_t* bytes = &matrices.byte_of(first);
  for (; first.column + kAtomK <= matrices.shape.column;
       first.column += kAtomK, ++atom, bytes += kAtomK * Weights::kBitsPerCode / 8) {
    const RowOfAtom row(matrices, first, packed_row % kStripRows, scale_offset);
    StepMasks masks;
    if constexpr (kIsInteger<Weights>) {
      masks = add_integer_scales<Weights>(row, *atom);
    } else if constexpr (Weights::kPacking == Packing::kNvfp4) {
      masks = add_nvfp4_scales<kIsOdd>(row, *atom);
    } else if constexpr (Weights::kPacking != Packing::kFp8) {
      Weights::add_scales(row, *atom);
    } else if (row.pair_idx() == 0) {
      AtomScales& scales = gemm.atom_scales(strip_idx, static_cast<int>(first.column / kAtomK));
      (kIsOdd ? scales.odd : scales.even) = matrices.format == Format::kFp8Block ? matrices.scale(first) : 1;
    }
    add_row_codes<Weights, kIsOdd>(bytes, masks, row.pair_idx(), atom->codes);
  }
}

[[gnu::flatten]] inline void pack_row(const PackRows& pass, StackIndex first, int packed_row) {
  with_packing(pass.layout.atom.packing, [&]<class Weights> {
    if constexpr (has_pack_loop(Weights::kPacking)) {
      packed_row % 2 == 1 ? pack_whole_atoms<Weights, true>(pass, first, packed_row)
                          : pack_whole_atoms<Weights, false>(pass, first, packed_row);
    }
  });
}

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
