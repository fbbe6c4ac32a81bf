// Quantising and packing with AVX2, which also serves processors with AVX-512.
#include "cpu/pack_loop.h"
#include "cpu/quantize_loop.h"

namespace moesaic::cpu {

const ConvertSteps kConvertAvx2{find_amax_bits, quantize_part, pack_row};

}  // namespace moesaic::cpu
