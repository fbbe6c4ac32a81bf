// Whether our kernels overlap the ones before them in CUDA graphs.
//
// Outside a graph they always do, by programmatic dependent launch, which saves a microsecond or two. Inside
// one it is not safe for every program. If such a graph is destroyed while it runs, and the next is then
// instantiated and run on another stream, NVIDIA's driver 580 can hang. tools/dropped_graphs.cu shows that.
#pragma once

#include <functional>

#include "moesaic/tensor.h"

#pragma GCC visibility push(default)
namespace moesaic {

// Each launch that is captured from now on asks `is_safe`, which answers for the capturing stream: true if no
// graph that has been destroyed will still be running when this one is instantiated. Synchronising the device
// before a capture sees to that. Without such a function the answer is false.
void allow_overlap_in_graphs(std::function<bool(Stream)> is_safe);

}  // namespace moesaic
#pragma GCC visibility pop
