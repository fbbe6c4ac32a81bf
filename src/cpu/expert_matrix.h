// One matrix of one expert: where its strips are, and what makes results of their sums.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/call.h"
#include "cpu/strip.h"
#include "format/packings.h"

namespace moesaic::cpu {

class ExpertMatrix {
 public:
  ExpertMatrix(const ExpertLayout& layout, const GemmLayout& gemm, const LayerCall& call, int expert_idx)
      : layout_(layout),
        gemm_(gemm),
        borrowed_(call.matrix),
        expert_(call.packed + expert_idx * layout.expert_bytes) {}

  [[nodiscard]] const GemmScales& scales() const { return *at<GemmScales>(gemm_.scales_offset); }

  [[nodiscard]] Strip strip(int strip_idx) const {
    const int first_row = strip_idx * kStripRows;
    Strip strip{.packing = layout_.atom.packing,
                .data = expert_ + gemm_.atom_offset(strip_idx, 0, layout_.atom.bytes),
                .k = gemm_.k,
                .num_rows = std::min(kStripRows, gemm_.num_rows - first_row),
                .row_bytes = gemm_.row_bytes};
    if (layout_.atom.has_scales_apart) {
      strip.atom_scales =
          reinterpret_cast<const AtomScales*>(expert_ + gemm_.atom_scale_offset(strip_idx, 0));
      strip.atom_scales_stride = gemm_.num_strips;
    }
    if (layout_.borrows_matrix()) {
      strip.data = reinterpret_cast<const std::byte*>(&borrowed_.at<uint16_t>(first_row, 0));
      strip.row_bytes = borrowed_.row_stride * int64_t{sizeof(uint16_t)};
    }
    return strip;
  }

  // Staging has put the input's scale into the tokens.
  [[nodiscard]] StripFactors factors(int strip_idx) const {
    const double decode_factor =
        with_packing(layout_.atom.packing, []<class Weights> { return Weights::kDecodeFactor; });
    StripFactors strip;
    auto& [factors, biases] = strip;
    for (int idx = 0; idx < kStripRows; ++idx) {
      const int row = strip_idx * kStripRows + idx;
      factors[idx] = decode_factor * (idx % 2 == 0 ? scales().even : scales().odd);
      if (gemm_.row_scales_offset != 0) factors[idx] *= at<float>(gemm_.row_scales_offset)[row];
      biases[idx] = gemm_.biases_offset != 0 ? at<float>(gemm_.biases_offset)[row] : 0;
    }
    return strip;
  }

 private:
  template <class Element>
  [[nodiscard]] const Element* at(int64_t offset) const {
    return reinterpret_cast<const Element*>(expert_ + offset);
  }

  const ExpertLayout& layout_;
  const GemmLayout& gemm_;
  const StridedMatrix& borrowed_;
  const std::byte* expert_;
};

}  // namespace moesaic::cpu
