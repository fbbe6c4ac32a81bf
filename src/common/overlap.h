// Keeps what allow_overlap_in_graphs() was last given, for launches to ask.
#pragma once

#include "moesaic/tensor.h"

namespace moesaic {

bool may_overlap_in_graph(Stream capturing_stream);

}  // namespace moesaic
