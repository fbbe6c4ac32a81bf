// The main loop for AVX2 with FMA and F16C.
#include "cpu/strip_loop.h"

namespace moesaic::cpu {

[[gnu::flatten]] void multiply_strip_avx2(const StripProduct& product) { multiply_strip(product); }

}  // namespace moesaic::cpu
