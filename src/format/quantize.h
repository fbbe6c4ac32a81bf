// Quantising to every format and back, a run at a time.
//
// The CPU and the GPU run this same code, and both match each rule's author bit for bit. That rests on FP32
// operations in the order written, with true division, and on no product feeding a sum, which a compiler
// might fuse.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "format/block_scale.h"
#include "format/scalars.h"
#include "format/stack.h"

namespace moesaic {

using Run = std::array<float, kRunLength>;

// The largest magnitude, as bits. They order as the values do, with NaN on top, so a NaN is never lost.
constexpr uint32_t amax_bits(const Run& values) {
  uint32_t bits = 0;
  for (const float value : values) bits = std::max(bits, magnitude_bits(value));
  return bits;
}

// What the elements' encoder is given.
constexpr Run in_units(Run values, const BlockScale& scale) {
  if (scale.by_reciprocal) {
    const float reciprocal = 1 / scale.unit;
    for (float& value : values) value *= reciprocal;
  } else {
    const float unit = scale.unit == 0 ? 0x1p-149F : scale.unit;  // So that zeros stay zero.
    for (float& value : values) value /= unit;
  }
  return values;
}

// Elements that a GPU moves with the widest loads and stores.
template <class Element, size_t kCount>
struct alignas(std::min(sizeof(Element) * kCount, size_t{16})) Packet : std::array<Element, kCount> {
  // Null unless the `count` elements from `first` on are a whole packet.
  static constexpr Packet* at(Element& first, int64_t stride, int count) {
    const bool is_aligned = std::bit_cast<uintptr_t>(&first) % alignof(Packet) == 0;
    if (stride != 1 || count != int{kCount} || !is_aligned) return nullptr;
    return static_cast<Packet*>(static_cast<void*>(&first));
  }
};

// Writes the first `count` elements along a row.
template <class Element, size_t kCount>
constexpr void store(const Packet<Element, kCount>& elements, int count, Element& first, int64_t stride) {
  if (auto* whole = Packet<Element, kCount>::at(first, stride, count)) {
    *whole = elements;
    return;
  }
  for (int idx = 0; idx < int{kCount}; ++idx) {
    if (idx < count) (&first)[idx * stride] = elements[idx];
  }
}

constexpr InputFormat rule_for(const MatrixStack& out) {
  const bool is_ue8m0 = out.format == Format::kFp8Block && out.scales.dtype == DType::kUint8;
  return is_ue8m0 ? InputFormat::kFp8BlockUe8m0 : traits_of(out.format).rule;
}

// The threads that share a tile, and one's place among them.
struct Team {
  int rank = 0, size = 1;
};

// A tile is a rectangle of runs that a team walks twice: for its largest magnitude, and then to round it.
struct Quantizer {
  StridedStack values;
  MatrixStack out;
  bool is_matrix_scale_given;
  InputFormat rule = rule_for(out);

  // NVFP4 and per-tensor FP8 have one. Their runs need nothing else from outside themselves.
  [[nodiscard]] constexpr bool has_matrix_scale() const { return has_stored_scale(rule); }
  [[nodiscard]] constexpr float& matrix_scale(int64_t matrix_idx) const {
    return out.global_scales.at<float>({matrix_idx, 0, 0});
  }
  // NVFP4's maps the largest value to the largest code times the largest block scale.
  [[nodiscard]] constexpr float matrix_scale_for(uint32_t matrix_amax_bits) const {
    const auto amax = std::bit_cast<float>(matrix_amax_bits);
    if (out.format == Format::kFp8Tensor) return block_scale(InputFormat::kFp8Channel, amax, 1).value;
    const float scale = amax / (kE2m1Max * kE4m3Max);
    return scale == 0 ? 1.0F : scale;
  }

  // An empty row still has a run if it has a scale.
  [[nodiscard]] constexpr StackIndex num_runs() const {
    StackIndex runs = out.num_runs();
    if (out.block.rows() == 1 && out.block.log2_columns == ScaleBlock::kWhole && runs.column == 0)
      runs.column = 1;
    return runs;
  }

  // Zeros follow the end of a row.
  [[nodiscard]] constexpr Run read(StackIndex run) const {
    const int length = out.length_of(run);
    if (length <= 0) return {};
    return values.with_element(start_of(run), [&]<class Element>(Element& first, auto value_of) {
      Packet<Element, kRunLength> elements{};
      Run result{};
      if constexpr (sizeof(Element) > 1) {  // Bytes are never quantised again.
        if (const auto* whole = decltype(elements)::at(first, values.strides.column, length)) {
          elements = *whole;
        } else {
          for (int idx = 0; idx < kRunLength; ++idx) {
            if (idx < length) elements[idx] = (&first)[idx * values.strides.column];
          }
        }
        for (int idx = 0; idx < kRunLength; ++idx) result[idx] = static_cast<float>(value_of(elements[idx]));
      }
      return result;
    });
  }

  // Of the block that holds this weight.
  constexpr void write_scale(StackIndex weight, const BlockScale& scale) const {
    if (out.scales.dtype == DType::kFp32) {
      out.scales.at<float>(out.block_of(weight)) = scale.value;
    } else if (out.scales.dtype == DType::kBf16) {
      out.scales.at<uint16_t>(out.block_of(weight)) = static_cast<uint16_t>(scale.code);
    } else {
      out.scales.at<uint8_t>(out.block_of(weight)) = static_cast<uint8_t>(scale.code);
    }
  }

  // Writes the run's codes, and its block's scale if it is the block's first.
  constexpr void write(StackIndex run, const Run& run_values, uint32_t block_amax_bits,
                       float matrix_scale) const {
    const auto amax = std::bit_cast<float>(block_amax_bits);
    const BlockScale scale = is_integer(out.format) ? integer_scale(out.middle_code(), amax)
                                                    : block_scale(rule, amax, matrix_scale);
    const StackIndex first = start_of(run);
    if (out.scales.is_present() && starts_block(first)) write_scale(first, scale);
    const int length = out.length_of(run);
    if (length <= 0) return;

    const Run units = in_units(run_values, scale);
    std::array<uint32_t, kRunLength> codes{};  // Loops of their own, which a CPU's compiler can vectorise.
    if (is_integer(out.format)) {
      for (int idx = 0; idx < kRunLength; ++idx) codes[idx] = integer_code(units[idx], out.middle_code());
    } else if (out.has_fp4_codes()) {
      for (int idx = 0; idx < kRunLength; ++idx) codes[idx] = e2m1_code(units[idx]);
    } else {
      for (int idx = 0; idx < kRunLength; ++idx) codes[idx] = e4m3_code(units[idx]);
    }
    if (out.has_nibbles()) {
      Packet<uint8_t, kRunLength / 2> pairs{};
      for (int idx = 0; idx < kRunLength; idx += 2) {
        pairs[idx / 2] = static_cast<uint8_t>(codes[idx] | codes[idx + 1] << 4);
      }
      store(pairs, length / 2, out.byte_of(first), out.data.strides.column);
    } else {
      Packet<uint8_t, kRunLength> bytes{};
      for (int idx = 0; idx < kRunLength; ++idx) bytes[idx] = static_cast<uint8_t>(codes[idx]);
      store(bytes, length, out.byte_of(first), out.data.strides.column);
    }
  }

  // An empty matrix still has a tile, since it may have a scale.
  [[nodiscard]] constexpr StackIndex num_tiles(ScaleBlock tile) const {
    return {out.shape.matrix, std::max(ceil_div(out.shape.row, tile.rows()), int64_t{1}),
            std::max(ceil_div(out.shape.column, tile.columns()), int64_t{1})};
  }

  // Of this thread's share.
  [[nodiscard]] constexpr uint32_t tile_amax_bits(ScaleBlock tile, StackIndex place, Team team = {}) const {
    uint32_t bits = 0;
    for_each_run(tile, place, team, [&](StackIndex run) { bits = std::max(bits, amax_bits(read(run))); });
    return bits;
  }

  // In a format with no matrix scale, the tile is a block and `tile_bits` its largest magnitude.
  constexpr void write_tile(ScaleBlock tile, StackIndex place, uint32_t tile_bits, float matrix_scale,
                            Team team = {}) const {
    for_each_run(tile, place, team, [&](StackIndex run) {
      const Run run_values = read(run);
      write(run, run_values, has_matrix_scale() ? amax_bits(run_values) : tile_bits, matrix_scale);
    });
  }

 private:
  [[nodiscard]] constexpr bool starts_block(StackIndex weight) const {
    return ((weight.row & (out.block.rows() - 1)) | (weight.column & (out.block.columns() - 1))) == 0;
  }

  template <class Visitor>
  constexpr void for_each_run(ScaleBlock tile, StackIndex place, Team team, Visitor visit) const {
    const int64_t tile_runs = tile.columns() / kRunLength;
    const int64_t first_row = place.row * tile.rows(), first_run = place.column * tile_runs;
    const int64_t num_rows = std::min(tile.rows(), out.shape.row - first_row);
    const int64_t row_runs = std::min(tile_runs, num_runs().column - first_run);
    for (int64_t count = team.rank; count < num_rows * row_runs; count += team.size) {
      visit({place.matrix, first_row + count / row_runs, first_run + count % row_runs});
    }
  }
};

struct DequantizeRun {
  MatrixStack matrices;
  StridedStack out;

  [[nodiscard]] constexpr StackIndex extent() const { return matrices.num_runs(); }

  constexpr void operator()(StackIndex run) const {
    const StackIndex first = start_of(run);
    const float unit = matrices.scale(first) * matrices.global_scale(run.matrix);
    const int length = matrices.length_of(run);
    Packet<float, kRunLength> values{};
    for (int idx = 0; idx < kRunLength; ++idx) {
      if (idx < length) values[idx] = matrices.element({first.matrix, first.row, first.column + idx}) * unit;
    }
    store(values, length, out.at<float>(first), out.strides.column);
  }
};

}  // namespace moesaic
