// What an engine is given: a warp's share of a stage.
#pragma once

#include <array>
#include <cstddef>
#include <utility>

#include "cuda/ptx/warp.cuh"
#include "format/packings.h"
#include "plan/task.h"

namespace moesaic::gpu {

constexpr int kOctetSums = 4;  // A lane's accumulators for eight tokens.

// A lane's accumulators, for each of its warp's strips.
template <size_t kStrips, size_t kNumSums>
using WarpSums = std::array<std::array<float, kNumSums>, kStrips>;

// With the engines that decode.
template <class Weights>
constexpr Operand kOperandOf = Weights::kTraits.operand;

template <class Weights>
concept HoldsAtomScales = requires(const typename Weights::Atom& atom) { Weights::atom_scales(atom, 0); };

// Whether an atom's sums take FP32 scales of their rows, from a table or from the atom itself.
template <class Weights>
constexpr bool kScalesAtomRows = Weights::kTraits.has_atom_scales || HoldsAtomScales<Weights>;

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
  const AtomScales* atom_scales;  // These two are of the warp's first strip.
  const Atom* weights;
  int num_strips;
  int first_atom, end_atom;
  StageShape shape;
  int lane;
  bool is_last;  // Of its tile's stages.

  [[nodiscard]] __device__ const Atom& atom(int atom_idx) const {
    return weights[atom_idx * (is_row_major(Weights::kPacking) ? num_strips : 1)];
  }

  // As if another of the warp's strips were its first.
  [[nodiscard]] __device__ StageOperands of_strip(int strip) const {
    StageOperands other = *this;
    other.atom_scales += strip, other.weights += strip * (is_row_major(Weights::kPacking) ? 1 : shape.atoms);
    return other;
  }

  [[nodiscard]] __device__ const std::byte* tokens(int atom_idx) const {
    return first_tokens + atom_idx * token_atom_bytes;
  }
  [[nodiscard]] __device__ const std::byte* token_scales(int atom_idx) const {
    return first_token_scales + atom_idx * scale_atom_bytes;
  }

  // Of the lane's two tokens in an octet.
  [[nodiscard]] __device__ float2 lane_token_scales(int atom_idx, int octet) const {
    if (kOperandOf<Weights> != Operand::kE4m3) return {1, 1};
    return reinterpret_cast<const float2*>(token_scales(atom_idx))[4 * octet + (lane & 3)];
  }

  // Where a token has one scale for all of K.
  template <int kOctets>
  __device__ void scale_by_tokens(float* sums) const {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet, sums += kOctetSums) {
      const float2 columns = lane_token_scales(0, octet);
      sums[0] *= columns.x, sums[1] *= columns.y, sums[2] *= columns.x, sums[3] *= columns.y;
    }
  }

  // sums += one atom's sums, times their FP32 scales.
  template <Span kOctets>
  __device__ void add_scaled(float* sums, const float* atom_sums, int atom_idx) const {
    AtomScales rows{};
    if constexpr (has_atom_scales(Weights::kPacking)) rows = atom_scales[atom_idx * num_strips];
    if constexpr (HoldsAtomScales<Weights>) rows = Weights::atom_scales(atom(atom_idx), ptx::lane_idx() >> 2);
    const auto add = [](float& sum, float term, float column, float row) {
      sum = kScalesAtomRows<Weights> ? fmaf(term, row * column, sum) : fmaf(term, column, sum);
    };
    sums += kOctets.first * kOctetSums;
#pragma unroll
    for (int octet = kOctets.first; octet < kOctets.end();
         ++octet, sums += kOctetSums, atom_sums += kOctetSums) {
      const float2 columns = lane_token_scales(atom_idx, octet);
      add(sums[0], atom_sums[0], columns.x, rows.even), add(sums[1], atom_sums[1], columns.y, rows.even);
      add(sums[2], atom_sums[2], columns.x, rows.odd), add(sums[3], atom_sums[3], columns.y, rows.odd);
    }
  }
};

}  // namespace moesaic::gpu
