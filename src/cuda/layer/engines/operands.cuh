// What an engine is given: a warp's share of a stage.
#pragma once

#include <cstddef>
#include <utility>

#include "format/packings.h"
#include "plan/task.h"

namespace moesaic::gpu {

constexpr int kOctetSums = 4;   // A lane's accumulators for eight tokens.
constexpr int kStepBytes = 32;  // Of a token, for any MMA.

// With the engines that decode.
template <class Weights>
constexpr Operand kOperandOf = Weights::kTraits.operand;

// Calls visit.operator()<a Span of octets>() for even slices of kOctets, none longer than kMost.
template <int kOctets, int kMost, class Visitor>
__device__ void for_each_slice(Visitor visit) {
  constexpr int kNumSlices = ceil_div(kOctets, kMost);
  [&]<int... kIdx>(std::integer_sequence<int, kIdx...>) {
    (visit.template operator()<even_part(kOctets, kNumSlices, kIdx)>(), ...);
  }(std::make_integer_sequence<int, kNumSlices>{});
}

// The warp multiplies atoms first_atom, first_atom + k_split, ... below end_atom.
template <class Weights>
struct StageOperands {
  using Atom = typename Weights::Atom;

  const std::byte *first_tokens, *first_token_scales;  // Of the warp's first row, in the first atom.
  int token_atom_bytes, scale_atom_bytes;
  const AtomScales* atom_scales;  // These two are of the warp's strip.
  const Atom* weights;
  int num_strips;
  int first_atom, end_atom;
  StageShape shape;
  int lane;

  [[nodiscard]] __device__ const Atom& atom(int atom_idx) const {
    return weights[atom_idx * (is_row_major(Weights::kPacking) ? num_strips : 1)];
  }

  [[nodiscard]] __device__ const std::byte* tokens(int atom_idx) const {
    return first_tokens + atom_idx * token_atom_bytes;
  }
  [[nodiscard]] __device__ const std::byte* token_scales(int atom_idx) const {
    return first_token_scales + atom_idx * scale_atom_bytes;
  }

  // sums += one atom's sums, times their FP32 scales.
  template <Span kOctets>
  __device__ void add_scaled(float* sums, const float* atom_sums, int atom_idx) const {
    const AtomScales rows = atom_scales[atom_idx * num_strips];
    const auto* scales = reinterpret_cast<const float2*>(token_scales(atom_idx));
    sums += kOctets.first * kOctetSums;
#pragma unroll
    for (int octet = kOctets.first; octet < kOctets.end();
         ++octet, sums += kOctetSums, atom_sums += kOctetSums) {
      const float2 columns =
          kOperandOf<Weights> == Operand::kE4m3 ? scales[4 * octet + (lane & 3)] : float2{1, 1};
      sums[0] = fmaf(atom_sums[0] * columns.x, rows.even, sums[0]);
      sums[1] = fmaf(atom_sums[1] * columns.y, rows.even, sums[1]);
      sums[2] = fmaf(atom_sums[2] * columns.x, rows.odd, sums[2]);
      sums[3] = fmaf(atom_sums[3] * columns.y, rows.odd, sums[3]);
    }
  }
};

}  // namespace moesaic::gpu
