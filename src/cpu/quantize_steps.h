// The steps of quantising that are compiled for each instruction set. Each takes a part of one row.
#pragma once

#include <cstdint>

#include "format/quantize.h"

namespace moesaic::cpu {

struct RowPart {
  StackIndex first;
  int64_t length;
};

struct QuantizeSteps {
  uint32_t (*find_amax_bits)(const StridedStack& values, RowPart part);
  // Writes the codes under one `scale`. NVFP4 and MX ignore it, and find and write each block's.
  void (*quantize)(const Quantizer& quantizer, RowPart part, const BlockScale& scale);
};

extern const QuantizeSteps kQuantizeBaseline, kQuantizeAvx2;

}  // namespace moesaic::cpu
