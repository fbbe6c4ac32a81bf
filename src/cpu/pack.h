// Checking and packing weights on the CPU, a row at a time. These give what the loops of
// format/convert.h would.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/convert_steps.h"
#include "format/inspect.h"
#include "format/pack.h"

namespace moesaic::cpu {

int64_t least(const FindBadWeight& search);

void pack(const PackRows& pass, const ConvertSteps& steps);

// On every thread, since new memory takes its page faults here.
void clear(std::byte* bytes, size_t num_bytes);

}  // namespace moesaic::cpu
