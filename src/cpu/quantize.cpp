#include "cpu/quantize.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "format/convert.h"

namespace moesaic::cpu {
namespace {

constexpr ScaleBlock kRow{.log2_rows = 0, .log2_columns = ScaleBlock::kWhole};

void find_matrix_scale(const Quantizer& quantizer, const QuantizeSteps& steps, int64_t matrix_idx) {
  const StackIndex shape = quantizer.out.shape;
  const int64_t num_rows = shape.column == 0 ? 0 : shape.row;
  uint32_t bits = 0;
#pragma omp parallel for reduction(max : bits) if (num_rows * shape.column >= kMinParallelRuns * kRunLength)
  for (int64_t row = 0; row < num_rows; ++row) {
    bits = std::max(bits, steps.find_amax_bits(quantizer.values, {{matrix_idx, row, 0}, shape.column}));
  }
  quantizer.matrix_scale(matrix_idx) = quantizer.matrix_scale_for(bits);
}

// A tile is a block of block FP8, a group of integers, and otherwise a row.
void quantize_tile(const Quantizer& quantizer, const QuantizeSteps& steps, ScaleBlock tile,
                   StackIndex place) {
  const MatrixStack& out = quantizer.out;
  if (is_integer(out.format))
    return quantizer.write_tile(tile, place, quantizer.tile_amax_bits(tile, place), 1);
  const StackIndex first{place.matrix, place.row * tile.rows(), place.column * tile.columns()};
  const int64_t length = std::min(tile.columns(), out.shape.column - first.column);
  const int64_t end_row = length == 0 ? 0 : std::min(first.row + tile.rows(), out.shape.row);
  const auto for_each_part = [&](const auto& visit) {
    for (int64_t row = first.row; row < end_row; ++row)
      visit(RowPart{{first.matrix, row, first.column}, length});
  };
  if (!has_float_scales(quantizer.rule)) {
    return for_each_part([&](RowPart part) { steps.quantize(quantizer, part, {}); });
  }

  uint32_t bits = 0;
  if (!quantizer.has_matrix_scale()) {
    for_each_part([&](RowPart part) { bits = std::max(bits, steps.find_amax_bits(quantizer.values, part)); });
  }
  const BlockScale scale =
      block_scale(quantizer.rule, std::bit_cast<float>(bits), out.global_scale(first.matrix));
  if (!quantizer.has_matrix_scale() && out.scales.dtype == DType::kFp32) {
    out.scales.at<float>(out.block_of(first)) = scale.value;
  } else if (!quantizer.has_matrix_scale()) {
    out.scales.at<uint8_t>(out.block_of(first)) = static_cast<uint8_t>(scale.code);
  }
  for_each_part([&](RowPart part) { steps.quantize(quantizer, part, scale); });
}

}  // namespace

void quantize(const Quantizer& quantizer, const QuantizeSteps& steps) {
  if (quantizer.has_matrix_scale() && !quantizer.is_matrix_scale_given) {
    for (int64_t matrix_idx = 0; matrix_idx < quantizer.out.shape.matrix; ++matrix_idx) {
      find_matrix_scale(quantizer, steps, matrix_idx);
    }
  }
  const int64_t num_runs = quantizer.num_runs().size();
  if (num_runs == 0) return;
  const Format format = quantizer.out.format;
  const ScaleBlock tile = format == Format::kFp8Block || is_integer(format) ? quantizer.out.block : kRow;
  const StackIndex tiles = quantizer.num_tiles(tile);
#pragma omp parallel for collapse(3) if (num_runs >= kMinParallelRuns)
  for (int64_t matrix = 0; matrix < tiles.matrix; ++matrix) {
    for (int64_t row = 0; row < tiles.row; ++row) {
      for (int64_t column = 0; column < tiles.column; ++column) {
        quantize_tile(quantizer, steps, tile, {matrix, row, column});
      }
    }
  }
}

}  // namespace moesaic::cpu
