// Brings the packed bytes of earlier releases into today's layout, on the CPU.
#pragma once

#include <cstddef>

#include "format/layout.h"

namespace moesaic {

// Of a layer whose packing is now in its second layout. `had_row_scales` is what its LayoutRequest says.
ExpertLayout first_layout(const ExpertLayout& layout, bool had_row_scales);

void upgrade(const ExpertLayout& old_layout, const std::byte* old_packed, const ExpertLayout& layout,
             std::byte* packed);

}  // namespace moesaic
