// Programmatic dependent launch: a kernel may start while the one before it on the stream is ending. Before
// Hopper none does, so there is nothing to wait for.
#pragma once

#include "cuda/ptx/chip.cuh"

namespace moesaic::ptx {

// Every warp calls this before it touches global memory that an earlier kernel may read or write.
__device__ inline void wait_for_earlier_kernels() {
  if constexpr (!kIsBeforeHopper) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel's blocks may take their places. They still wait for this kernel's end before they read.
__device__ inline void allow_next_kernel() {
  if constexpr (!kIsBeforeHopper) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace moesaic::ptx
