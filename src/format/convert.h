// Quantising and packing whole stacks on the CPU. cuda/convert.h has the same for a GPU.
#pragma once

#include <cstddef>
#include <optional>

#include "format/layout.h"
#include "format/pack.h"
#include "format/stack.h"

namespace moesaic::cpu {

void quantize(const StridedStack& weights, const Nvfp4Stack& out);

void dequantize(const Nvfp4Stack& weights, const StridedStack& out);

// The first block that cannot be packed.
std::optional<BadBlock> find_bad_block(const Nvfp4Stack& weights);

void pack(const ExpertStacks& weights, const ExpertLayout& layout, std::byte* packed);

}  // namespace moesaic::cpu
