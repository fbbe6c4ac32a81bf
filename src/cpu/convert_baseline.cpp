// Quantising and packing with the instruction set that every processor of this architecture has.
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

const ConvertSteps kConvertBaseline{find, write, pack};

}  // namespace moesaic::cpu
