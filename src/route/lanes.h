// What routing one token is written in. The same code runs on a warp and on one CPU thread.
//
// A `Lanes` policy says which: kCount lanes, of which this is idx(), with max(), min(), sum() and ballot()
// over all of them, count() of a ballot's bits, from() for another lane's value, sync() and widen_fp16().
// Lane l owns quads l, l + kCount and so on of every array, and reads another's only after a sync().
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "common/integers.h"
#include "common/limits.h"
#include "format/layout.h"
#include "format/scalars.h"

// Unlike other shared code this cannot be constexpr, since it calls exp() and a warp's intrinsics. It runs
// once in a launch, from a cold cache, so shorter code is faster than unrolled loops.
#ifdef __CUDACC__
#define MOESAIC_ON_LANES __device__ __forceinline__
#define MOESAIC_ROLLED _Pragma("unroll 1")
#else
#define MOESAIC_ON_LANES
#define MOESAIC_ROLLED
#endif

namespace moesaic::routing {

// Keys are ordered as their floats are, with NaN below -infinity. Below even NaN is what cannot be chosen.
constexpr uint32_t kUnavailable = 0, kNanKey = 1, kZeroKey = 0x80000000;

constexpr uint32_t key_of(float value) {
  if (is_nan(value)) return kNanKey;
  return sign_bit(value) == 0 ? kZeroKey + magnitude_bits(value) : kZeroKey - magnitude_bits(value);
}

constexpr float value_of(uint32_t key) {
  return key >= kZeroKey ? std::bit_cast<float>(key - kZeroKey) : -std::bit_cast<float>(kZeroKey - key);
}

// What a lane loads at once.
constexpr int kQuadWords = 4;
struct alignas(16) Quad : std::array<uint32_t, kQuadWords> {};

struct Words {
  Quad* quads;
  constexpr uint32_t& operator[](unsigned idx) const { return quads[idx / kQuadWords][idx % kQuadWords]; }
};

// For a word for each expert. Every lane of a warp has as many.
constexpr int num_quads(int num_experts) {
  return round_up(num_experts, kQuadWords * kWarpLanes) / kQuadWords;
}

// One token's working memory. It needs no initial values.
struct Scratch {
  static constexpr int quads_for(int num_experts) {
    return 3 * num_quads(num_experts) + kMaxTopK / kQuadWords;
  }

  constexpr Scratch(Quad* memory, int num_experts)
      : logits{memory},
        merits{logits.quads + num_quads(num_experts)},
        spare{merits.quads + num_quads(num_experts)},
        ids{spare.quads + num_quads(num_experts)} {}

  Words logits, merits;  // As keys. Beyond the last expert they are kUnavailable.
  Words spare;
  Words ids;  // Of the chosen, the best first.
};

}  // namespace moesaic::routing
