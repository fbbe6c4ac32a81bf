// Kernels that only read memory: no layer that touches as many bytes can take less time.
//
// A load that nothing uses would be compiled away. So each thread XORs the words that it reads, and sets
// `found` if the result is kMarker, which random data all but never gives. A test hides one marker among
// zeros, to see that every word is read.
#pragma once

#include <cstdint>

#include "moesaic/tensor.h"

namespace moesaic::bench {

constexpr uint32_t kMarker = 0x12345678;
constexpr int kLineBytes = 64;

struct Read {
  const void* data;  // Aligned to kLineBytes.
  int64_t num_lines;
  int32_t* found;
};

void read_on_cpu(Read read);
void read_on_gpu(Read read, int device_idx, Stream stream);

}  // namespace moesaic::bench
