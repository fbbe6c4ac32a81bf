// Runs the code of format/quantize.h, inspect.h and pack.h over whole stacks on a GPU. Host code includes
// this without CUDA's headers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "format/quantize.h"
#include "moesaic/tensor.h"

namespace moesaic::gpu {

// Where work goes.
struct Queue {
  int device_idx;
  Stream stream;
};

// One launch, and nothing else on the stream.
void quantize(const Quantizer& quantizer, Queue queue);

// Calls work(index) for every index of work.extent(), in any order. For DequantizeRun and the passes of
// pack.h.
template <class Work>
void for_each(const Work& work, Queue queue);

// The least of search(index) over search.extent(), or kNotFound. For the searches of inspect.h. Waits.
template <class Search>
int64_t least(const Search& search, Queue queue);

void clear(std::byte* bytes, size_t num_bytes, Queue queue);

// Waits.
void copy_to_host(void* destination, const void* source, size_t num_bytes, Queue queue);

void wait_for(Queue queue);

}  // namespace moesaic::gpu
