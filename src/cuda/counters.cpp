#include "cuda/counters.h"

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "cuda/runtime.h"

namespace moesaic::gpu {
namespace {

constexpr size_t kRefillBytes = size_t{512} << 10;

// Counters belong to a stream, or to a stream within a capture.
struct Owner {
  unsigned long long capture_id = 0;  // Zero outside a capture.
  unsigned long long stream_id = 0;
  bool is_second = false;  // Two launches of a stream may run side by side.
  auto operator<=>(const Owner&) const = default;
};

struct Entry {
  Counters* counters = nullptr;
  unsigned num_launches = 0;  // That have been given them. Of a stream's, it is what theirs will reach.
};

// No CUDA call is made under its lock, which CUDA's own thread takes when a graph dies.
class Pool {
 public:
  explicit Pool(size_t set_bytes) : set_bytes_(set_bytes) {}

  // Graphs have their own, since their launches cannot be counted. Neither is ever destroyed, since a graph
  // may die after main() has returned.
  static Pool& of(int device_idx, bool is_for_graphs, bool with_published) {
    static std::mutex mutex;
    static auto* const pools = new std::map<std::tuple<int, bool, bool>, Pool>;
    const std::scoped_lock lock(mutex);
    const size_t set_bytes = sizeof(Counters) + (with_published ? sizeof(Published) : 0);
    return pools->try_emplace({device_idx, is_for_graphs, with_published}, set_bytes).first->second;
  }

  void reserve() {
    if (!has_spare()) take_back_idle();
    if (!has_spare()) grow();
  }

  struct Loan {
    Counters* counters;  // Null if none is spare.
    bool is_new;
  };
  Loan lend(const Owner& owner) {
    const std::scoped_lock lock(mutex_);
    const bool is_new = !lent_.contains(owner);
    if (is_new && spare_.empty()) return {nullptr, false};
    Entry& entry = lent_[owner];
    if (is_new) entry = spare_.back(), spare_.pop_back();
    ++entry.num_launches;
    return {entry.counters, is_new};
  }

  void take_back(const Owner& owner) {
    const std::scoped_lock lock(mutex_);
    spare_.push_back(lent_.extract(owner).mapped());
  }

 private:
  bool has_spare() {
    const std::scoped_lock lock(mutex_);
    return !spare_.empty();
  }

  // Nothing tells when a stream has been destroyed, but its counters tell when it has no launch left.
  void take_back_idle() {
    std::unique_lock lock(mutex_);
    if (lent_.empty() || lent_.begin()->first.capture_id != 0) return;
    const std::map<Owner, Entry> loans = lent_;
    lock.unlock();
    const SideStream side;
    for (const auto& [owner, entry] : loans) {
      unsigned num_ended = 0;
      check(cudaMemcpyAsync(&num_ended, &entry.counters->num_launches, sizeof num_ended,
                            cudaMemcpyDeviceToHost, side.stream()),
            "read counters");
      check(cudaStreamSynchronize(side.stream()), "read counters");
      const std::scoped_lock relock(mutex_);
      const auto loan = lent_.find(owner);
      if (loan != lent_.end() && loan->second.counters == entry.counters &&
          loan->second.num_launches == num_ended)
        spare_.push_back(lent_.extract(loan).mapped());
    }
  }

  void grow() {
    const SideStream side;
    void* memory = nullptr;
    check(cudaMalloc(&memory, kRefillBytes), "allocate counters");
    check(cudaMemsetAsync(memory, 0, kRefillBytes, side.stream()), "clear counters");
    check(cudaStreamSynchronize(side.stream()), "clear counters");
    const std::scoped_lock lock(mutex_);
    for (size_t offset = 0; offset + set_bytes_ <= kRefillBytes; offset += set_bytes_)
      spare_.push_back({reinterpret_cast<Counters*>(static_cast<std::byte*>(memory) + offset)});
  }

  size_t set_bytes_;
  std::mutex mutex_;
  std::vector<Entry> spare_;
  std::map<Owner, Entry> lent_;
};

// CUDA destroys the object once the graph and its executables are gone, and their launches are over.
void take_back_with(cudaGraph_t graph, Pool& pool, const Owner& owner) {
  using Loan = std::pair<Pool&, Owner>;
  const cudaHostFn_t take_back = [](void* pointer) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
    loan->first.take_back(loan->second);
  };
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, new Loan(pool, owner), take_back, 1, cudaUserObjectNoDestructorSync),
        "tie counters to a graph");
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "tie counters to a graph");
}

}  // namespace

void reserve_counters(int device_idx, bool with_published) {
  for (const bool is_for_graphs : {false, true})
    Pool::of(device_idx, is_for_graphs, with_published).reserve();
}

Counters* counters_for(int device_idx, cudaStream_t stream, bool with_published, Beside beside) {
  Owner owner{.is_second = beside == Beside::kNextLaunch};
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture_id = 0;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, &capture_id, &graph), "ask whether a stream is capturing");
  const bool is_capturing = status == cudaStreamCaptureStatusActive;
  if (is_capturing) {
    // A capture forbids asking for the id, but while it lasts the handle names the stream as well.
    owner.capture_id = capture_id + 1;
    owner.stream_id = reinterpret_cast<uintptr_t>(stream);
  } else {
    check(cudaStreamGetId(stream, &owner.stream_id), "identify a stream");
  }

  Pool& pool = Pool::of(device_idx, is_capturing, with_published);
  Pool::Loan loan = pool.lend(owner);
  for (; loan.counters == nullptr; loan = pool.lend(owner)) pool.reserve();
  if (is_capturing && loan.is_new) take_back_with(graph, pool, owner);
  return loan.counters;
}

}  // namespace moesaic::gpu
