// The steps of quantising and packing that are compiled for each instruction set. Each works within a row.
#pragma once

#include <cstdint>

#include "format/pack.h"
#include "format/quantize.h"

namespace moesaic::cpu {

struct RowPart {
  StackIndex first;
  int64_t length;
};

// Whether a scale is found before ConvertSteps::quantize() is called, since it may span a row or more.
constexpr bool has_outer_scales(const Quantizer& quantizer) {
  const MatrixStack& out = quantizer.out;
  return has_float_scales(quantizer.rule) ||
         (is_integer(out.format) && out.block.log2_columns == ScaleBlock::kWhole);
}

// The packings for 16-bit tokens.
constexpr bool has_pack_loop(Packing packing) {
  return !takes_rounded_inputs(packing) && !is_row_major(packing);
}

struct ConvertSteps {
  uint32_t (*find_amax_bits)(const StridedStack& values, RowPart part);
  // Writes the codes under an outer `scale`. Where there is none, it finds and writes each block's.
  void (*quantize)(const Quantizer& quantizer, RowPart part, const BlockScale& scale);
  // Packs the whole atoms of the row that starts at `first`, whose codes must be consecutive.
  void (*pack)(const PackRows& pass, StackIndex first, int packed_row);
};

extern const ConvertSteps kConvertBaseline, kConvertAvx2;

}  // namespace moesaic::cpu
