// What L2 is asked for as soon as a block starts, even while the kernel before is running.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "common/call.h"
#include "route/product.h"

namespace moesaic::gpu {

// Block b takes the first `bytes` of the b-th `stride`.
struct EarlyPrefetch {
  const std::byte* data = nullptr;
  int stride = 0, bytes = 0, num_blocks = 0;
};
using EarlyPrefetches = std::array<EarlyPrefetch, 3>;

// The start of each block's share of a linear layer.
EarlyPrefetches prefetches_of_linear(const LayerCall& call, const ExpertLayout& layout, int block_bytes,
                                     int num_blocks);

// What needs no routing: the router's own weights, if it is in the launch, and the shared experts.
EarlyPrefetches prefetches_of_block(const LayerCall& call, const ExpertLayout& layout,
                                    const routing::Product& router, int num_blocks);

}  // namespace moesaic::gpu
