// The largest batches and layers, for layers and routers alike.
#pragma once

#include <cstdint>
#include <limits>

namespace moesaic {

constexpr int64_t kMaxTokens = std::numeric_limits<int>::max();  // A GPU's limit on blocks.
constexpr int kMaxExperts = 1024;
constexpr int kMaxTopK = 32;  // Each slot has a lane of a warp.

}  // namespace moesaic
