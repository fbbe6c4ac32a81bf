#include <cstdint>

#include "bench/read.h"
#include "common/integers.h"

namespace moesaic::bench {
namespace {

using Vector [[gnu::vector_size(16), gnu::may_alias]] = uint32_t;  // A width that every processor has.
constexpr int kLineVectors = kLineBytes / sizeof(Vector);

// A core follows several places at once, since the prefetcher runs only so far ahead of each.
constexpr int kNumStreams = 4;

Vector fold_line(const Vector* line) {
  Vector bits = {};
  for (int idx = 0; idx < kLineVectors; ++idx) bits ^= line[idx];
  return bits;
}

}  // namespace

void read_on_cpu(Read read) {
  const auto* vectors = static_cast<const Vector*>(read.data);
  const int64_t stream_lines = ceil_div(read.num_lines, kNumStreams);
  bool found = false;
#pragma omp parallel reduction(|| : found)
  {
    Vector bits = {};
#pragma omp for schedule(static) nowait
    for (int64_t step = 0; step < stream_lines; ++step)
      for (int64_t line_idx = step; line_idx < read.num_lines; line_idx += stream_lines)
        bits ^= fold_line(vectors + line_idx * kLineVectors);
    found = (bits[0] ^ bits[1] ^ bits[2] ^ bits[3]) == kMarker;
  }
  if (found) *read.found = 1;
}

}  // namespace moesaic::bench
