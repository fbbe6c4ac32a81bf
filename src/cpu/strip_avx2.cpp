// The main loop for AVX2 with FMA.
#include "cpu/nvfp4_decoder.h"
#include "cpu/strip_loop.h"

namespace moesaic::cpu {

[[gnu::flatten]] void multiply_strip_avx2(const StripProduct& product) {
  StripLoop<Nvfp4Decoder>::multiply(product);
}

}  // namespace moesaic::cpu
