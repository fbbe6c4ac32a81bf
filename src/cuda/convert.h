// Quantising and packing whole stacks on a GPU. Host code includes this without CUDA's headers.
#pragma once

#include <cstddef>
#include <optional>

#include "format/layout.h"
#include "format/pack.h"
#include "format/stack.h"

namespace moesaic::gpu {

void quantize(const StridedStack& weights, const Nvfp4Stack& out, int device_idx, Stream stream);

void dequantize(const Nvfp4Stack& weights, const StridedStack& out, int device_idx, Stream stream);

// The first block that cannot be packed. Waits for `stream`.
std::optional<BadBlock> find_bad_block(const Nvfp4Stack& weights, int device_idx, Stream stream);

// Waits for `stream`.
void pack(const ExpertStacks& weights, const ExpertLayout& layout, std::byte* packed, int device_idx,
          Stream stream);

}  // namespace moesaic::gpu
