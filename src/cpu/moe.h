// The expert layer on the CPU.
#pragma once

#include "common/call.h"
#include "format/layout.h"
#include "moesaic/plan.h"

namespace moesaic::cpu {

// The processor, with the instruction set chosen for it and the number of threads that a call uses.
DeviceSpec describe();

// Pure. The workspace is bounded, does not shrink as the batch grows, and starts aligned.
Plan plan(const ExpertLayout& layout, Batch batch, const DeviceSpec& device);

void run_moe(const ExpertLayout& layout, const MoeCall& call);

}  // namespace moesaic::cpu
