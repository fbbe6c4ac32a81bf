// Searches of a checkpoint's values before they are packed, on the CPU and the GPU alike. Each gives a number
// for every index of its extent(), and the least of those is its answer.
#pragma once

#include <algorithm>
#include <cstdint>

#include "format/mx.h"
#include "format/nvfp4.h"
#include "format/scalars.h"
#include "format/stack.h"

namespace moesaic {

constexpr int64_t kNotFound = 0x7F7F7F7F7F7F7F7F;  // Above any count, and a memset can write it.

// Zero is a scale, whichever its sign.
constexpr bool is_scale(float scale) { return is_finite(scale) && scale >= 0; }

// The back ends fold kDecodeFactor into NVFP4's.
constexpr bool is_global_scale(Format format, float scale) {
  return is_scale(format == Format::kNvfp4 ? scale * Nvfp4::kDecodeFactor : scale);
}

// The count of weights before the first of a run that `is_wanted`.
template <class Predicate>
constexpr int64_t find_in_run(const MatrixStack& matrices, StackIndex run, Predicate is_wanted) {
  StackIndex weight = start_of(run);
  for (int idx = 0; idx < matrices.length_of(run); ++idx, ++weight.column) {
    if (is_wanted(weight)) return matrices.shape.count_before(weight);
  }
  return kNotFound;
}

// The first weight whose scales are not scales, or which is not finite in BF16.
struct FindBadWeight {
  MatrixStack matrices;

  [[nodiscard]] constexpr StackIndex extent() const { return matrices.num_runs(); }

  constexpr int64_t operator()(StackIndex run) const {
    const float scale = matrices.scale(start_of(run)), global_scale = matrices.global_scale(run.matrix);
    if (!is_scale(scale) || !is_global_scale(matrices.format, global_scale)) {
      return matrices.shape.count_before(start_of(run));
    }
    const auto fits = [&](float element) {
      return is_finite(bf16_value(bf16_code(element * scale * global_scale)));
    };
    if (surely_fits(run, fits)) return kNotFound;
    return find_in_run(matrices, run, [&](StackIndex weight) { return !fits(matrices.element(weight)); });
  }

 private:
  // Nearly always, and then nothing is decoded. NaN and infinity are the codes with all of some bits set.
  template <class Predicate>
  [[nodiscard]] constexpr bool surely_fits(StackIndex run, Predicate fits) const {
    const auto none_has = [&](const auto& first, uint32_t bits) {
      const int length = matrices.length_of(run);
      bool any = false;
      for (int idx = 0; idx < length; ++idx)
        any |= ((&first)[idx * matrices.data.strides.column] & bits) == bits;
      return !any;
    };
    const StackIndex first = start_of(run);
    switch (matrices.data.dtype) {
      case DType::kUint8: return fits(kE2m1Max);
      case DType::kFloat8E4m3: return fits(kE4m3Max) && none_has(matrices.byte_of(first), 0x7F);
      case DType::kBf16: return none_has(matrices.data.at<uint16_t>(first), 0x7F80);
      default: return none_has(matrices.data.at<uint16_t>(first), 0x7C00);
    }
  }
};

// Under this no integer weight is near BF16's limit, and the back ends can fold kDecodeFactor into a scale.
constexpr bool is_integer_scale(float scale) { return magnitude(scale) < 0x1p100F; }

// The first group of integer weights whose scale or zero point cannot be used, as a count of groups.
struct FindBadGroup {
  MatrixStack matrices;

  [[nodiscard]] constexpr StackIndex extent() const { return matrices.num_blocks(); }

  constexpr int64_t operator()(StackIndex group) const {
    const bool is_code =
        !matrices.zeros.is_present() || matrices.zeros.at<uint8_t>(group) < 2 * matrices.middle_code();
    return is_code && is_integer_scale(matrices.scales.value(group)) ? kNotFound
                                                                     : extent().count_before(group);
  }
};

// Minus the exponent of the largest scale of integer weights, once that is rounded to BF16.
struct FindIntegerOffset {
  MatrixStack matrices;

  [[nodiscard]] constexpr StackIndex extent() const { return matrices.num_blocks(); }

  constexpr int64_t operator()(StackIndex group) const {
    return 127 - std::max(bf16_code(magnitude(matrices.scales.value(group))) >> 7, 1);
  }
};

// The first bias, or stored input scale, that cannot be used.
struct FindBadValue {
  StridedStack values;
  StackIndex shape;
  bool must_be_positive;

  [[nodiscard]] constexpr StackIndex extent() const { return shape; }

  constexpr int64_t operator()(StackIndex index) const {
    const float value = values.value(index);
    return is_finite(value) && (value > 0 || !must_be_positive) ? kNotFound : shape.count_before(index);
  }
};

// Minus the exponent that must be taken out of MX scales, if any must. Blocks of zeros do not count.
struct FindMxOffset {
  MatrixStack matrices;

  [[nodiscard]] constexpr StackIndex extent() const { return matrices.num_runs(); }

  constexpr int64_t operator()(StackIndex run) const {
    const int max_byte = matrices.has_fp4_codes() ? Mxfp4::kMaxScaleByte : Mxfp8::kMaxScaleByte;
    const int excess = matrices.scales.at<uint8_t>(matrices.block_of(start_of(run))) - max_byte;
    if (excess <= 0) return kNotFound;
    const auto is_nonzero = [&](StackIndex weight) { return matrices.element(weight) != 0; };
    return find_in_run(matrices, run, is_nonzero) == kNotFound ? kNotFound : -excess;
  }
};

// The first MX weight that is a normal BF16 number, but is none once 2^offset is taken out of it. Where
// a stored scale byte cannot be negative, a block whose byte is less than `offset` loses all its weights.
struct FindLostWeight {
  static constexpr float kMinNormal = 0x1p-126F;

  MatrixStack matrices;
  int offset;
  bool has_unsigned_bytes = false;

  [[nodiscard]] constexpr StackIndex extent() const { return matrices.num_runs(); }

  constexpr int64_t operator()(StackIndex run) const {
    const float scale = matrices.scale(start_of(run)), least_kept = kMinNormal * two_to_the(offset);
    if (kE4m3Min * scale >= least_kept) return kNotFound;
    const bool is_block_lost =
        has_unsigned_bytes && matrices.scales.at<uint8_t>(matrices.block_of(start_of(run))) < offset;
    return find_in_run(matrices, run, [&](StackIndex weight) {
      const float size = magnitude(matrices.element(weight)) * scale;
      return kMinNormal <= size && (is_block_lost || size < least_kept);
    });
  }
};

}  // namespace moesaic
