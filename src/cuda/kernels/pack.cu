// Checking values and packing, with a thread for each run checked and for each row of each atom written.

#include <mutex>

#include "cuda/convert.h"
#include "cuda/kernels/for_each.cuh"
#include "format/inspect.h"
#include "format/pack.h"

namespace moesaic::gpu {
namespace {

// Engines load weights into a GPU that is nearly full, so the answer of a search has a fixed home.
__device__ long long search_answer;
std::mutex search_mutex;

template <class Search>
struct RecordLeast {
  Search search;
  long long* answer;

  [[nodiscard]] constexpr StackIndex extent() const { return search.extent(); }

  __device__ void operator()(StackIndex index) const {
    const long long found = search(index);
    // Few finds are records. A stale answer is too high, which is safe.
    if (found != kNotFound && found < __ldcg(answer)) atomicMin(answer, found);
  }
};

cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue.stream); }

}  // namespace

template <class Search>
int64_t least(const Search& search, Queue queue) {
  const DeviceGuard guard(queue.device_idx);
  const std::scoped_lock lock(search_mutex);
  void* home = nullptr;
  check(cudaGetSymbolAddress(&home, search_answer), "check the weights");
  check(cudaMemsetAsync(home, int{kNotFound & 0xFF}, sizeof(int64_t), stream_of(queue)), "check the weights");
  for_each(RecordLeast<Search>{search, static_cast<long long*>(home)}, queue);
  int64_t answer = 0;
  copy_to_host(&answer, home, sizeof answer, queue);
  return answer;
}

template int64_t least(const FindBadWeight&, Queue);
template int64_t least(const FindBadGroup&, Queue);
template int64_t least(const FindIntegerOffset&, Queue);
template int64_t least(const FindBadValue&, Queue);
template int64_t least(const FindMxOffset&, Queue);
template int64_t least(const FindLostWeight&, Queue);
template void for_each(const PackRows&, Queue);
template void for_each(const FinishRows&, Queue);

void clear(std::byte* bytes, size_t num_bytes, Queue queue) {
  const DeviceGuard guard(queue.device_idx);
  check(cudaMemsetAsync(bytes, 0, num_bytes, stream_of(queue)), "pack the weights");
}

void copy_to_host(void* destination, const void* source, size_t num_bytes, Queue queue) {
  const DeviceGuard guard(queue.device_idx);
  check(cudaMemcpyAsync(destination, source, num_bytes, cudaMemcpyDeviceToHost, stream_of(queue)),
        "check the weights");
  wait_for(queue);
}

void wait_for(Queue queue) {
  const DeviceGuard guard(queue.device_idx);
  check(cudaStreamSynchronize(stream_of(queue)), "pack the weights");
}

}  // namespace moesaic::gpu
