// Puts the questions of the known-answer tests to a GPU. Host code includes this without CUDA's headers.
#pragma once

#include "format/known_answers.h"
#include "format/tcgen05_answers.h"

namespace moesaic::gpu {

// For one thread at a time. It waits for the answers. Only a device with the block_scaled engine gives sums.
WarpTest answer(const WarpTest& questions, int device_idx);

// Likewise, for a device that has the tcgen05 engine.
tcgen05::Answer answer_by_tcgen05(const tcgen05::Question& asked, int device_idx);

}  // namespace moesaic::gpu
