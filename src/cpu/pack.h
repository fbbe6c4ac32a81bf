// Checking and packing weights on the CPU, a row at a time. These overload the loops of format/convert.h, and
// give what those would.
#pragma once

#include <cstdint>

#include "format/inspect.h"
#include "format/pack.h"

namespace moesaic::cpu {

int64_t least(const FindBadWeight& search);

void for_each(const PackRows& pass, int64_t num_runs);

}  // namespace moesaic::cpu
