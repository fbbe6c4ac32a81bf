// Quantising on the CPU, with vectors and on every core.
#pragma once

#include "cpu/convert_steps.h"
#include "format/quantize.h"

namespace moesaic::cpu {

// Writes the bytes that the quantizer's own functions would.
void quantize(const Quantizer& quantizer, const ConvertSteps& steps);

}  // namespace moesaic::cpu
