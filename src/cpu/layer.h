// Expert and linear layers on the CPU.
#pragma once

#include "common/call.h"
#include "cpu/instruction_set.h"
#include "moesaic/plan.h"

namespace moesaic::cpu {

// The processor, with the instruction set chosen for it and the number of threads that a call uses.
DeviceSpec describe();

// Pure. The workspace is bounded, does not shrink as the batch grows, and starts aligned.
Plan plan(const LayerSpec& spec, Batch batch, const DeviceSpec& device);

// As many as OpenMP would give a parallel region here, or one without OpenMP.
int max_threads();

// Choices that are otherwise the machine's.
struct RunOptions {
  const InstructionSet* instruction_set = &supported_instruction_sets().back();
  int num_threads = max_threads();
};

void run_layer(const LayerSpec& spec, const LayerCall& call, const RunOptions& options = {});

}  // namespace moesaic::cpu
