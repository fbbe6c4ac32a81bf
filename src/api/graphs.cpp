#include "moesaic/graphs.h"

#include <mutex>
#include <utility>

#include "common/overlap.h"

namespace moesaic {
namespace {

struct Permission {
  std::mutex mutex;
  std::function<bool(Stream)> is_safe;
};

// Never destroyed, since the function may be Python's, and outlive its interpreter.
Permission& permission() {
  static auto* const instance = new Permission;
  return *instance;
}

}  // namespace

void allow_overlap_in_graphs(std::function<bool(Stream)> is_safe) {
  const std::scoped_lock lock(permission().mutex);
  std::swap(permission().is_safe, is_safe);
}

bool may_overlap_in_graph(Stream capturing_stream) {
  std::unique_lock lock(permission().mutex);
  const std::function<bool(Stream)> is_safe = permission().is_safe;
  lock.unlock();
  return is_safe && is_safe(capturing_stream);
}

}  // namespace moesaic
