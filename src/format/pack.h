// From matrices as checkpoints hold them to the packed layout, on the CPU and the GPU alike.
//
// A packed word holds bits of an even row and of the odd row after it, and those may come from different
// matrices. So the packed bytes start as zeros, which is also what padding is, and passes that follow one
// another each OR in rows of one parity from one matrix. Within a pass, no two rows share a word.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "format/layout.h"
#include "format/packings.h"
#include "format/stack.h"

namespace moesaic {

// One pass. At index (expert, i, atom), row first_row + i x row_step of `matrices` goes to the GEMM's row
// first_packed_row + 2i, along with its bias and scales.
struct PackRows {
  MatrixStack matrices;
  StridedStack biases, input_scales;
  int scale_offset;
  int first_row, row_step, first_packed_row;
  ExpertLayout layout;
  GemmLayout gemm;
  std::byte* packed;

  [[nodiscard]] constexpr StackIndex extent() const {
    return {matrices.shape.matrix, ceil_div(matrices.shape.row - first_row, row_step),
            layout.borrows_matrix() ? 1 : gemm.num_atoms};
  }

  constexpr void operator()(StackIndex index) const {
    const StackIndex first{index.matrix, first_row + index.row * row_step, index.column * layout.atom.k};
    const int packed_row = first_packed_row + 2 * static_cast<int>(index.row);
    if (index.column == 0) write_scales_and_bias(first, packed_row, /*with_header=*/index.row == 0);
    if (layout.borrows_matrix()) return;

    const int strip_idx = packed_row / kStripRows, atom_idx = static_cast<int>(index.column);
    if (layout.atom.has_scales_apart && packed_row % kStripRows < 2) {  // These speak for the strip.
      AtomScales& scales = *in_expert<AtomScales>(first, gemm.atom_scale_offset(strip_idx, atom_idx));
      (packed_row % 2 == 1 ? scales.odd : scales.even) =
          matrices.format == Format::kFp8Block ? matrices.scale(first) : 1;
    }
    with_packing(layout.atom.packing, [&]<WeightPolicy Weights> {
      if constexpr (Weights::kTraits.is_row_major) {
        copy_row(first, in_expert<uint16_t>(first, gemm.atoms_offset + int64_t{packed_row} * gemm.row_bytes));
      } else {
        const int64_t offset = gemm.atom_offset(strip_idx, atom_idx, layout.atom.bytes);
        Weights::pack(RowOfAtom(matrices, first, packed_row % kStripRows, scale_offset),
                      *in_expert<typename Weights::Atom>(first, offset));
      }
    });
  }

 private:
  template <class Value>
  [[nodiscard]] constexpr Value* in_expert(StackIndex weight, int64_t offset) const {
    return static_cast<Value*>(static_cast<void*>(packed + weight.matrix * layout.expert_bytes + offset));
  }

  constexpr void copy_row(StackIndex first, uint16_t* row) const {
    const int64_t end = std::min(first.column + kAtomK, matrices.shape.column);
    for (StackIndex weight = first; weight.column < end; ++weight.column)
      row[weight.column] = matrices.data.at<uint16_t>(weight);
  }

  constexpr void write_scales_and_bias(StackIndex first, int packed_row, bool with_header) const {
    const float matrix_scale = matrices.global_scale(first.matrix) * two_to_the(scale_offset);
    const bool has_row_scales = gemm.row_scales_offset != 0;
    if (has_row_scales) {
      in_expert<float>(first, gemm.row_scales_offset)[packed_row] =
          matrices.format == Format::kFp8Channel ? matrices.scale(first) : matrix_scale;
    }
    if (gemm.biases_offset != 0) {
      in_expert<float>(first, gemm.biases_offset)[packed_row] = biases.value_or(first, 0);
    }
    if (with_header) {
      GemmScales& header = *in_expert<GemmScales>(first, gemm.scales_offset);
      (packed_row % 2 == 1 ? header.odd : header.even) = has_row_scales ? 1 : matrix_scale;
      header.input = input_scales.value_or({first.matrix, 0, 0}, 1);
    }
  }
};

// The last pass, at index (expert, the GEMM's row), for the packings that have one.
struct FinishRows {
  ExpertLayout layout;
  GemmLayout gemm;
  std::byte* packed;

  [[nodiscard]] constexpr StackIndex extent() const { return {layout.num_experts, gemm.num_rows, 1}; }

  constexpr void operator()(StackIndex index) const {
    const PackedGemm matrix{packed + index.matrix * layout.expert_bytes, gemm};
    with_packing(layout.atom.packing, [&]<WeightPolicy Weights> {
      if constexpr (requires { Weights::finish_row(matrix, 0); })
        Weights::finish_row(matrix, static_cast<int>(index.row));
    });
  }
};

}  // namespace moesaic
