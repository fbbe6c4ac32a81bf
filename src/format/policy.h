// What a packing's policy type must hold. format/packings.h lists them.
#pragma once

#include <concepts>
#include <optional>

#include "format/layout.h"
#include "format/operand.h"
#include "format/row_of_atom.h"

namespace moesaic {

struct PackingTraits {
  Operand operand = Operand::kBf16;  // With the engines that decode weights in registers.
  // With the block-scaled MMAs, if the atoms are laid out for those.
  std::optional<Operand> block_scaled_operand{};
  bool takes_rounded_inputs = false;
  bool is_row_major = false;
  bool has_atom_scales = false;  // In a table of AtomScales.
  bool has_row_scales = false;   // Whatever the format.
  bool sums_all_of_k = false;    // In the FP8 tensor cores, which keep fewer bits than FP32 has.
  bool decodes_to_fp8 = false;   // In registers. Such a policy has bare_step(), for irregular matrices.
  int least_group = 0;           // Of integer weights.
  int layout_version = 1;        // Packed bytes are stored data, so this rises whenever they change.
};

// A lane's share of one step: E4M3 codes, and the FP32 scales of their sums.
struct BareStep {
  Fragment codes;
  float even_scale, odd_scale;
};

// pack() ORs a row into an atom. A policy may also have finish_row(), for when a whole matrix has been
// packed.
template <class Weights>
concept WeightPolicy = requires(const RowOfAtom& row, typename Weights::Atom& atom) {
  { Weights::kPacking } -> std::convertible_to<Packing>;
  { Weights::kTraits } -> std::convertible_to<PackingTraits>;
  { Weights::kDecodeFactor } -> std::convertible_to<float>;
  requires Weights::kTraits.is_row_major || requires { Weights::pack(row, atom); };
};

}  // namespace moesaic
