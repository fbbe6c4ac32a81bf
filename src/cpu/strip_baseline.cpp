// The main loop for the instructions that every processor of the architecture has.
#include "cpu/nvfp4_decoder.h"
#include "cpu/strip_loop.h"

namespace moesaic::cpu {

[[gnu::flatten]] void multiply_strip_baseline(const StripProduct& product) {
  StripLoop<Nvfp4Decoder>::multiply(product);
}

}  // namespace moesaic::cpu
