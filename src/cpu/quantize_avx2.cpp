// Quantising with AVX2, which also serves processors with AVX-512.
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

const QuantizeSteps kQuantizeAvx2{find, write};

}  // namespace moesaic::cpu
