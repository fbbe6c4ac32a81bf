// Quantising and packing with the instruction set that every processor of this architecture has.
#include "cpu/pack_loop.h"
#include "cpu/quantize_loop.h"

namespace moesaic::cpu {

const ConvertSteps kConvertBaseline{find_amax_bits, quantize_part, pack_row};

}  // namespace moesaic::cpu
