#include "format/convert.h"

namespace moesaic::cpu {
namespace {

constexpr ScaleBlock kRow{.log2_rows = 0, .log2_columns = ScaleBlock::kWhole};

// Negated, so that the least is the largest.
struct FindAmaxBits {
  const Quantizer& quantizer;
  int64_t matrix_idx;

  [[nodiscard]] StackIndex extent() const {
    return {1, quantizer.num_runs().row, quantizer.num_runs().column};
  }
  int64_t operator()(StackIndex run) const {
    return -int64_t{amax_bits(quantizer.read({matrix_idx, run.row, run.column}))};
  }
};

struct QuantizeTile {
  Quantizer quantizer;
  ScaleBlock tile;

  [[nodiscard]] StackIndex extent() const { return quantizer.num_tiles(tile); }
  void operator()(StackIndex place) const {
    const uint32_t tile_bits = quantizer.has_matrix_scale() ? 0 : quantizer.tile_amax_bits(tile, place);
    quantizer.write_tile(tile, place, tile_bits, quantizer.out.global_scale(place.matrix));
  }
};

}  // namespace

void quantize(const Quantizer& quantizer) {
  const bool has_matrix_scale = quantizer.has_matrix_scale();
  if (has_matrix_scale && !quantizer.is_matrix_scale_given) {
    for (int64_t matrix_idx = 0; matrix_idx < quantizer.out.shape.matrix; ++matrix_idx) {
      const int64_t bits = std::max(-least(FindAmaxBits{quantizer, matrix_idx}), int64_t{0});
      quantizer.matrix_scale(matrix_idx) = quantizer.matrix_scale_for(static_cast<uint32_t>(bits));
    }
  }
  for_each(QuantizeTile{quantizer, has_matrix_scale ? kRow : quantizer.out.block},
           quantizer.num_runs().size());
}

}  // namespace moesaic::cpu
