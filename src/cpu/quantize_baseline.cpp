// Quantising with the instruction set that every processor of this architecture has.
#include "cpu/quantize_loop.h"

namespace moesaic::cpu {
namespace {

[[gnu::flatten]] uint32_t find(const StridedStack& values, RowPart part) {
  return find_amax_bits(values, part);
}

[[gnu::flatten]] void write(const Quantizer& quantizer, RowPart part, const BlockScale& scale) {
  quantize_part(quantizer, part, scale);
}

}  // namespace

const QuantizeSteps kQuantizeBaseline{find, write};

}  // namespace moesaic::cpu
