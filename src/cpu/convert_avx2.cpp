// Quantising and packing with AVX2, which also serves processors with AVX-512.
#include "cpu/pack_loop.h"
#include "cpu/quantize_loop.h"

namespace moesaic::cpu {
namespace {

[[gnu::flatten]] uint32_t find(const StridedStack& values, RowPart part) {
  return find_amax_bits(values, part);
}

[[gnu::flatten]] void write(const Quantizer& quantizer, RowPart part, const BlockScale& scale) {
  quantize_part(quantizer, part, scale);
}

[[gnu::flatten]] void pack(const PackRows& pass, StackIndex first, int packed_row) {
  pack_row(pass, first, packed_row);
}

}  // namespace

const ConvertSteps kConvertAvx2{find, write, pack};

}  // namespace moesaic::cpu
