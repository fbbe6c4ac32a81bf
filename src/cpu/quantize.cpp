#include "cpu/quantize.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "format/convert.h"

namespace moesaic::cpu {
namespace {

constexpr ScaleBlock kRow{.log2_rows = 0, .log2_columns = ScaleBlock::kWhole};

void find_matrix_scale(const Quantizer& quantizer, const ConvertSteps& steps, int64_t matrix_idx) {
  const StackIndex shape = quantizer.out.shape;
  const int64_t num_rows = shape.column == 0 ? 0 : shape.row;
  uint32_t bits = 0;
#pragma omp parallel for reduction(max : bits) if (num_rows * shape.column >= kMinParallelRuns * kRunLength)
  for (int64_t row = 0; row < num_rows; ++row) {
    bits = std::max(bits, steps.find_amax_bits(quantizer.values, {{matrix_idx, row, 0}, shape.column}));
  }
  quantizer.matrix_scale(matrix_idx) = quantizer.matrix_scale_for(bits);
}

// A tile is a block of block FP8, and otherwise a row.
void quantize_tile(const Quantizer& quantizer, const ConvertSteps& steps, ScaleBlock tile, StackIndex place) {
  const MatrixStack& out = quantizer.out;
  const StackIndex first{place.matrix, place.row * tile.rows(), place.column * tile.columns()};
  const int64_t length = std::min(tile.columns(), out.shape.column - first.column);
  const int64_t end_row = length == 0 ? 0 : std::min(first.row + tile.rows(), out.shape.row);
  const auto for_each_part = [&](const auto& visit) {
    for (int64_t row = first.row; row < end_row; ++row)
      visit(RowPart{{first.matrix, row, first.column}, length});
  };
  if (!has_outer_scales(quantizer)) {
    return for_each_part([&](RowPart part) { steps.quantize(quantizer, part, {}); });
  }

  uint32_t bits = 0;
  if (!quantizer.has_matrix_scale()) {
    for_each_part([&](RowPart part) { bits = std::max(bits, steps.find_amax_bits(quantizer.values, part)); });
  }
  const auto amax = std::bit_cast<float>(bits);
  const BlockScale scale = is_integer(out.format)
                               ? integer_scale(out.middle_code(), amax)
                               : block_scale(quantizer.rule, amax, out.global_scale(first.matrix));
  if (!quantizer.has_matrix_scale()) quantizer.write_scale(first, scale);
  for_each_part([&](RowPart part) { steps.quantize(quantizer, part, scale); });
}

}  // namespace

void quantize(const Quantizer& quantizer, const ConvertSteps& steps) {
  if (quantizer.has_matrix_scale() && !quantizer.is_matrix_scale_given) {
    for (int64_t matrix_idx = 0; matrix_idx < quantizer.out.shape.matrix; ++matrix_idx) {
      find_matrix_scale(quantizer, steps, matrix_idx);
    }
  }
  const int64_t num_runs = quantizer.num_runs().size();
  if (num_runs == 0) return;
  const ScaleBlock tile = quantizer.out.format == Format::kFp8Block ? quantizer.out.block : kRow;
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
