// The main loop for the instructions that every processor of the architecture has.
#include "cpu/strip_loop.h"

namespace moesaic::cpu {

[[gnu::flatten]] void multiply_strip_baseline(const StripProduct& product) { multiply_strip(product); }

}  // namespace moesaic::cpu
