// Quantising on the CPU, with vectors and on every core.
#pragma once

#include "cpu/quantize_steps.h"
#include "format/quantize.h"

namespace moesaic::cpu {

// Writes the bytes that the quantizer's own functions would.
void quantize(const Quantizer& quantizer, const QuantizeSteps& steps);

}  // namespace moesaic::cpu
