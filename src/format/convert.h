// Runs the code of quantize.h, inspect.h and pack.h over whole stacks on the CPU. cuda/convert.h has the same
// for a GPU.
#pragma once

#include <algorithm>
#include <cstdint>

#include "format/inspect.h"
#include "format/quantize.h"
#include "format/stack.h"

namespace moesaic::cpu {

// Fewer runs than this take under a millisecond, which a busy machine may need just to gather its threads.
constexpr int64_t kMinParallelRuns = 1 << 14;

// Calls work(index) for every index of work.extent(), in any order. Each thread has its own copy of `work`,
// which its stores of bytes cannot be taken to change.
template <class Work>
void for_each(Work work, int64_t num_runs) {
  const StackIndex extent = work.extent();
#pragma omp parallel for collapse(2) firstprivate(work) if (num_runs >= kMinParallelRuns)
  for (int64_t matrix = 0; matrix < extent.matrix; ++matrix) {
    for (int64_t row = 0; row < extent.row; ++row) {
      for (int64_t column = 0; column < extent.column; ++column) work({matrix, row, column});
    }
  }
}

// The least of search(index) over search.extent(), or kNotFound.
template <class Search>
int64_t least(const Search& search) {
  const StackIndex extent = search.extent();
  int64_t answer = kNotFound;
#pragma omp parallel for collapse(2) reduction(min : answer) if (extent.size() >= kMinParallelRuns)
  for (int64_t matrix = 0; matrix < extent.matrix; ++matrix) {
    for (int64_t row = 0; row < extent.row; ++row) {
      for (int64_t column = 0; column < extent.column; ++column) {
        answer = std::min(answer, search({matrix, row, column}));
      }
    }
  }
  return answer;
}

}  // namespace moesaic::cpu
