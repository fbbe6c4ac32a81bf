// The types in which tokens meet the tensor cores.
#pragma once

#include <cstdint>

#include "format/layout.h"

namespace moesaic {

enum class Operand : uint8_t { kBf16, kFp16, kE4m3, kMxfp8, kMxfp4, kNvfp4 };

constexpr int bits_of(Operand operand) {
  switch (operand) {
    case Operand::kBf16:
    case Operand::kFp16: return 16;
    case Operand::kE4m3:
    case Operand::kMxfp8: return 8;
    case Operand::kMxfp4:
    case Operand::kNvfp4: return 4;
  }
  __builtin_unreachable();
}

// kE4m3 has a float of scale for each token and atom. The other codes have a word of scale bytes instead,
// which the MMA itself applies.
constexpr bool has_scales(Operand operand) { return bits_of(operand) < 16; }
constexpr bool has_scale_bytes(Operand operand) { return has_scales(operand) && operand != Operand::kE4m3; }

constexpr int atom_k(Operand operand) { return operand == Operand::kE4m3 ? kFp8AtomK : kAtomK; }

// One token's share of an atom's K.
constexpr int token_bytes(Operand operand) { return atom_k(operand) * bits_of(operand) / 8; }

constexpr int kStepBytes = 32;  // Of a token, for any MMA.
constexpr int kVectorBytes = 16;
constexpr int kLineBytes = 128;  // Of the caches, and across all banks of shared memory.

// Where a vector of a row lies among others of `row_bytes`. For whole lines the swizzle is the one that wgmma
// and the copy engine use. At any length it spares ldmatrix and the loader their bank conflicts.
constexpr int swizzled_offset(int row, int vector_idx, int row_bytes = kLineBytes) {
  const unsigned row_offset = row * row_bytes;
  return static_cast<int>(row_offset +
                          (vector_idx ^ row_offset / kLineBytes % (row_bytes / kVectorBytes)) * kVectorBytes);
}

}  // namespace moesaic
