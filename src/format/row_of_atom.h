// One row's share of one atom, as a checkpoint holds it: what a policy type's pack() is given.
#pragma once

#include <array>
#include <cstdint>

#include "format/layout.h"
#include "format/stack.h"

namespace moesaic {

class RowOfAtom {
 public:
  static constexpr int kLanes = kWarpLanes / (kStripRows / 2);  // Those that share a pair of rows.

  constexpr RowOfAtom(const MatrixStack& matrices, StackIndex first, int row_in_strip, int scale_offset)
      : matrices_(matrices),
        first_(first),
        length_(static_cast<int>(matrices.shape.column - first.column)),
        row_(row_in_strip),
        scale_offset_(scale_offset) {}

  [[nodiscard]] constexpr int idx() const { return row_; }  // Within the strip.
  [[nodiscard]] constexpr int pair_idx() const { return row_ / 2; }
  [[nodiscard]] constexpr bool is_odd() const { return row_ % 2 == 1; }
  [[nodiscard]] constexpr int first_lane() const { return pair_idx() * kLanes; }

  [[nodiscard]] constexpr int length() const { return length_; }  // To the end of the row.
  [[nodiscard]] constexpr bool has(int k) const { return k < length_; }

  // Of the block that holds weight k. An MX byte has had the matrix's share taken out, and may be negative.
  [[nodiscard]] constexpr int scale_byte(int k) const {
    return matrices_.scales.at<uint8_t>(matrices_.block_of(at(k))) - scale_offset_;
  }

  // Likewise, of integer weights.
  [[nodiscard]] constexpr float scale(int k) const {
    return matrices_.scale(at(k)) * two_to_the(-scale_offset_);
  }
  [[nodiscard]] constexpr uint32_t zero(int k) const { return matrices_.zero(at(k)); }

  // The codes of weights k and k + 1, for an even k. Zeros follow the end of the row.
  template <int kCodeBits>
  [[nodiscard]] constexpr std::array<uint32_t, 2> code_pair(int k) const {
    const int64_t stride = matrices_.data.strides.column;
    if constexpr (kCodeBits == 4) {
      const uint32_t byte = has(k) ? bytes_[k / 2 * stride] : 0;
      return {byte & 15, byte >> 4};
    } else {
      return {has(k) ? bytes_[k * stride] : 0U, has(k + 1) ? bytes_[(k + 1) * stride] : 0U};
    }
  }

 private:
  [[nodiscard]] constexpr StackIndex at(int k) const {
    return {first_.matrix, first_.row, first_.column + k};
  }

  const MatrixStack& matrices_;
  StackIndex first_;
  const uint8_t* bytes_ = &matrices_.byte_of(first_);
  int length_;
  int row_;
  int scale_offset_;
};

}  // namespace moesaic
