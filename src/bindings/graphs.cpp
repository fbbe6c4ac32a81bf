// The function behind moesaic._calls.graphs.

#include "moesaic/graphs.h"

#include <cstdint>

#include "bindings/conversions.h"

namespace moesaic::bindings {
namespace {

// `is_safe` takes a stream's handle, as an integer.
void ask_about_overlap(const ffi::Function& is_safe) {
  allow_overlap_in_graphs(
      [is_safe](Stream stream) { return is_safe(reinterpret_cast<int64_t>(stream)).cast<bool>(); });
}

}  // namespace

MOESAIC_EXPORT(ask_about_overlap)

}  // namespace moesaic::bindings
