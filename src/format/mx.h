// MXFP4 and MXFP8: E2M1 or E4M3 codes, with a power-of-two scale (UE8M0) for every 32 weights along K.
//
// Codes decode to their value x 2^-kCodeShift, so a scale is stored as the BF16 exponent that undoes this:
// its byte plus kCodeShift. Where that would overflow, packing takes a power of two out of all the
// matrix's scales and leaves it in GemmScales.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "format/codes.h"
#include "format/layout.h"
#include "format/policy.h"

namespace moesaic {

template <class Codes, Packing kPackingName>
struct Mx : Codes {
  static constexpr Packing kPacking = kPackingName;
  static constexpr PackingTraits kTraits{};
  static constexpr int kWeightsPerScale = 32;
  static constexpr float kDecodeFactor = 1;
  static constexpr int kMaxScaleByte = 254 - Codes::kCodeShift;  // Once the matrix's share is taken out.

  using LaneScales = uint32_t;
  struct alignas(16) Atom {
    typename Codes::AtomCodes codes;
    std::array<LaneScales, kStripRows / 2> scales;  // The four lanes that hold two rows share theirs.
  };

  // A word holds the even and odd rows' exponents for both blocks of an atom, the second rotated:
  //   bit  31    30..23  22..15  14..7  6..0
  //        odd'  odd     even'   even   odd'
  // `even_byte` and `odd_byte` are from 1 - kCodeShift to kMaxScaleByte.
  static constexpr uint32_t pack_scales(int even_byte, int odd_byte, int block_idx) {
    const auto pair =
        static_cast<uint32_t>((even_byte + Codes::kCodeShift) << 7 | (odd_byte + Codes::kCodeShift) << 23);
    return block_idx == 0 ? pair : rotate_right(pair, 24);
  }
  // As BF16 numbers: the even row's scale in the low half, and the odd row's in the high half.
  static constexpr uint32_t unpack_scales(LaneScales word, int step) {
    return (step < 2 ? word : rotate_right(word, 8)) & 0x7F807F80;
  }

  // The checks leave the clamp only blocks of zeros, and weights too small for BF16.
  static constexpr void add_scales(const RowOfAtom& row, Atom& atom) {
    constexpr int kNoBits = -Codes::kCodeShift;
    for (int k = 0; k < kAtomK && row.has(k); k += kWeightsPerScale) {
      const int byte = std::clamp(row.scale_byte(k), kNoBits + 1, int{kMaxScaleByte});
      atom.scales[row.pair_idx()] |=
          pack_scales(row.is_odd() ? kNoBits : byte, row.is_odd() ? byte : kNoBits, k / kWeightsPerScale);
    }
  }

  static constexpr void pack(const RowOfAtom& row, Atom& atom) {
    add_scales(row, atom);
    add_codes<Codes>(row, atom.codes);
  }
};

using Mxfp4 = Mx<E2m1Codes, Packing::kMxfp4>;
using Mxfp8 = Mx<E4m3Codes, Packing::kMxfp8>;

}  // namespace moesaic
