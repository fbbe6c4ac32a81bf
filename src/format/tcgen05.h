// What SM100's tcgen05 instructions are told: their descriptors, and where numbers lie in tensor memory.
//
// Tensor memory has 128 lanes of 512 columns, of 32 bits each. An MMA multiplies 128 rows of weights (A) by
// some tokens (B), over 32 bytes of K. Row r's sum for token n is in lane r, n columns from the first.
#pragma once

#include <cstdint>

#include "format/layout.h"
#include "format/operand.h"

namespace moesaic::tcgen05 {

constexpr int kLanes = 128, kColumns = 512;
constexpr int kMmaStrips = kLanes / kStripRows;
constexpr int kQuarters = kLanes / kWarpLanes;  // Warp w reaches only the lanes of quarter w % 4.
constexpr int kStepColumns = kStepBytes / 4;    // Of weights in tensor memory.
constexpr int kColumnAlignment = 16;            // Of sums, and of an atom's weights.
constexpr int kTokenMultiple = 16;              // The ISA allows 8, but CUTLASS does not for every form.

// The word of scales of row or token r is in lane r % 32 of every quarter, r / 32 columns from the first.
constexpr int kScaleColumns = kLanes / kWarpLanes;

constexpr uint32_t address_of(int lane, int column) { return lane << 16 | column; }

enum class Kind : uint8_t { kF16, kF8f6f4, kMxf8f6f4, kMxf4, kMxf4Nvf4 };
enum class Element : uint8_t { kFp16, kBf16, kE4m3, kE2m1 };
enum class Source : uint8_t { kSharedMemory, kTensorMemory };

constexpr bool has_scales(Kind kind) { return kind != Kind::kF16 && kind != Kind::kF8f6f4; }
constexpr bool packs_fp4(Kind kind) { return kind == Kind::kMxf4 || kind == Kind::kMxf4Nvf4; }

// One way of multiplying an atom.
struct Form {
  Kind kind;
  Element weights, tokens;
  Source source;  // Of the weights. Tokens are always in shared memory.
  int steps;

  [[nodiscard]] constexpr int row_bytes() const { return steps * kStepBytes; }
  friend constexpr bool operator==(Form, Form) = default;
};

constexpr Form kBf16Form{Kind::kF16, Element::kBf16, Element::kBf16, Source::kSharedMemory, 4};
constexpr Form kFp16Form{Kind::kF16, Element::kFp16, Element::kFp16, Source::kSharedMemory, 4};
constexpr Form kFp8Form{Kind::kF8f6f4, Element::kE4m3, Element::kE4m3, Source::kSharedMemory, 4};
constexpr Form kScaledFp8Form{Kind::kMxf8f6f4, Element::kE4m3, Element::kE4m3, Source::kSharedMemory, 4};
constexpr Form kDecodedForm{Kind::kF16, Element::kBf16, Element::kBf16, Source::kTensorMemory, 4};
constexpr Form kNvfp4Form{Kind::kMxf4Nvf4, Element::kE2m1, Element::kE2m1, Source::kTensorMemory, 1};
constexpr Form kMxfp4Form{Kind::kMxf4, Element::kE2m1, Element::kE2m1, Source::kTensorMemory, 1};
constexpr Form kMxfp4ByFp8Form{Kind::kMxf8f6f4, Element::kE2m1, Element::kE4m3, Source::kTensorMemory, 2};
constexpr Form kMxfp8Form{Kind::kMxf8f6f4, Element::kE4m3, Element::kE4m3, Source::kTensorMemory, 2};

constexpr uint32_t element_code(Kind kind, Element element) {
  if (element == Element::kE2m1) return packs_fp4(kind) ? 1 : 5;
  return element == Element::kBf16 ? 1 : 0;
}

// Step s takes its scales from byte s of their words on.
//
//   bits  30..29       28..24  23         22..17  12..10    9..7      5..4
//         A's scale    M / 16  1: UE8M0   N / 8   B's type  A's type  B's scale byte, or
//         byte                                                        with no scales 1: FP32 sums
constexpr uint32_t instruction_descriptor(Form form, int num_tokens, int step) {
  const uint32_t unscaled = kLanes / 16 << 24 | num_tokens / 8 << 17 |
                            element_code(form.kind, form.tokens) << 10 |
                            element_code(form.kind, form.weights) << 7;
  if (!has_scales(form.kind)) return unscaled | 1 << 4;
  return unscaled | step << 29 | (form.kind == Kind::kMxf4Nvf4 ? 0 : 1 << 23) | step << 4;
}

// Names rows of 32, 64 or 128 bytes in shared memory, as swizzled_offset() lays them. The first row starts at
// a multiple of eight rows' bytes.
//
//   bits  63..61                     46  45..32                        29..16      13..0
//         swizzle: 6, 4 or 2 for     1   from 8 rows to the next / 16  1: unused   address / 16
//         32, 64 or 128 bytes
constexpr uint64_t rows_descriptor(uint32_t address, int row_bytes) {
  const uint64_t swizzle = row_bytes == kLineBytes ? 2 : 8 - row_bytes / 16;
  return swizzle << 61 | uint64_t{1} << 46 | uint64_t{8U * row_bytes >> 4} << 32 | (1U << 16 | address >> 4);
}

// The operands of one instruction.
struct Mma {
  uint64_t weights;  // A descriptor, or an address in tensor memory.
  uint64_t tokens;
  uint32_t instruction;
  uint32_t sums, weight_scales, token_scales;  // Addresses in tensor memory.
  bool adds;                                   // To the sums. Otherwise it overwrites them.
};

// An atom of eight strips, and its tokens. These are addresses, in whichever memory the form reads.
struct AtomOperands {
  uint32_t weights, tokens;
  uint32_t sums, weight_scales, token_scales;
  int num_tokens;  // A multiple of kTokenMultiple.
  bool adds;
};

constexpr Mma step_of(Form form, const AtomOperands& atom, int step) {
  return {.weights = form.source == Source::kSharedMemory
                         ? rows_descriptor(atom.weights + step * kStepBytes, form.row_bytes())
                         : atom.weights + step * kStepColumns,
          .tokens = rows_descriptor(atom.tokens + step * kStepBytes, form.row_bytes()),
          .instruction = instruction_descriptor(form, atom.num_tokens, step),
          .sums = atom.sums,
          .weight_scales = atom.weight_scales,
          .token_scales = atom.token_scales,
          .adds = atom.adds || step > 0};
}

}  // namespace moesaic::tcgen05
