// The main loop for dot products of BF16 pairs: AVX-512's, or Arm's.
#include "cpu/bf16_decoders.h"
#include "cpu/strip_loop.h"

namespace moesaic::cpu {
namespace {

struct Bf16Products {
  using Weights = Words;
  static constexpr int kColumns = kBf16Columns;
  static Floats add(Floats sums, Words weights, Words tokens) {
#ifdef __aarch64__
    return vbfdotq_f32(sums, bits_as<bfloat16x8_t>(weights), bits_as<bfloat16x8_t>(tokens));
#else
    return _mm512_dpbf16_ps(sums, bits_as<__m512bh>(weights), bits_as<__m512bh>(tokens));
#endif
  }
  static void with_reader(Packing packing, const auto& visit) { with_exact_bf16_reader(packing, visit); }
};

}  // namespace

const MainLoop kLoopBf16{.multiply_strip = multiply_strip<Bf16Products>, .takes_bf16 = true};

}  // namespace moesaic::cpu
