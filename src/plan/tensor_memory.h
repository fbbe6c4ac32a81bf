// How the tcgen05 engine multiplies each packing, and how it shares out a block's tensor memory.
//
// A tile is two *halves* of eight strips, an MMA each. Its sums are a *set*. What an MMA reads from tensor
// memory, weights or scales, is *fed* to a ring of *buffers*.
//
//   columns   [set][half][token], and then [buffer][atom][half][weights, their scales, the tokens' scales]
#pragma once

#include <algorithm>

#include "common/integers.h"
#include "format/packings.h"
#include "format/tcgen05.h"

namespace moesaic::tcgen05 {

constexpr int kHalves = 2;
constexpr int kMaxSets = 2, kMaxBuffers = 4;
constexpr int kBufferColumns = 64;

// Of any packing that the engine has. FP8 with FP8 may take kScaledFp8Form instead, tile by tile.
constexpr Form form_of(Packing packing) {
  if (packing == Packing::kBf16) return Form{kBf16Form};
  if (packing == Packing::kFp16) return Form{kFp16Form};
  if (packing == Packing::kFp8ForFp8) return Form{kFp8Form};
  if (packing == Packing::kNvfp4ForFp4) return Form{kNvfp4Form};
  if (packing == Packing::kMxfp4ForFp4) return Form{kMxfp4Form};
  if (packing == Packing::kMxfp4ForFp8) return Form{kMxfp4ByFp8Form};
  if (packing == Packing::kMxfp8ForFp8) return Form{kMxfp8Form};
  return Form{kDecodedForm};
}

// Where a form's operands lie in a buffer.
struct BufferLayout {
  int weight_columns;  // Of half an atom, which start with them.
  int half_columns;

  explicit constexpr BufferLayout(Form form)
      : weight_columns(form.source == Source::kTensorMemory ? form.steps * kStepColumns : 0),
        half_columns(
            round_up(weight_columns + (has_scales(form.kind) ? 2 * kScaleColumns : 0), kColumnAlignment)) {}

  [[nodiscard]] constexpr bool is_fed() const { return half_columns > 0; }
  [[nodiscard]] constexpr int atoms() const {
    return is_fed() ? kBufferColumns / (kHalves * half_columns) : 1;
  }
  [[nodiscard]] constexpr int weights(int atom, int half) const {
    return (atom * kHalves + half) * half_columns;
  }
  [[nodiscard]] constexpr int weight_scales(int atom, int half) const {
    return weights(atom, half) + weight_columns;
  }
  [[nodiscard]] constexpr int token_scales(int atom) const { return weight_scales(atom, 0) + kScaleColumns; }
};

struct ColumnPlan {
  // Decoding takes all the math warps, and more of the SM's issue slots than an epilogue could share. Such a
  // tile has one set, and more tokens for each weight that is decoded. Otherwise the tensor warps feed, and
  // fill one set while the math warps store the other.
  bool math_warps_feed;
  int num_sets, max_tokens;

  [[nodiscard]] constexpr int sums(int set_idx, int half) const {
    return (set_idx * kHalves + half) * max_tokens;
  }
  [[nodiscard]] constexpr int buffer(int buffer_idx) const {
    return sums(num_sets, 0) + buffer_idx * kBufferColumns;
  }
  [[nodiscard]] constexpr int num_buffers() const { return (kColumns - buffer(0)) / kBufferColumns; }
};

constexpr ColumnPlan column_plan(Packing packing) {
  if (is_row_major(packing)) return {.math_warps_feed = false, .num_sets = 2, .max_tokens = 128};
  // FP32 scales keep the math warps busy with every atom's sums, and FP8 is cheap to decode.
  if (takes_rounded_inputs(packing) || has_atom_scales(packing))
    return {.math_warps_feed = false, .num_sets = 2, .max_tokens = 96};
  return {.math_warps_feed = true, .num_sets = 1, .max_tokens = 128};
}

}  // namespace moesaic::tcgen05
