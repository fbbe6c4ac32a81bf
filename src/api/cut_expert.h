// Cuts one packed expert along its intermediate size, so that its parts can run as further experts of another
// layer.
#pragma once

#include <cstddef>

#include "common/call.h"

namespace moesaic {

// How many experts of that intermediate size it would make, or 0 if it is not to be cut.
int count_cuts(const LayerSpec& whole, int intermediate);

// Both are in host memory. The last part is padded with zero weights.
void cut_expert(const ExpertLayout& whole, const std::byte* from, const ExpertLayout& cut, std::byte* to);

}  // namespace moesaic
