// The main loop for AVX-512 F and BW.
#include "cpu/strip_loop.h"

namespace moesaic::cpu {

[[gnu::flatten]] void multiply_strip_avx512(const StripProduct& product) { multiply_strip(product); }

}  // namespace moesaic::cpu
