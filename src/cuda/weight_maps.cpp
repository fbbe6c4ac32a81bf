#include "cuda/weight_maps.h"

#include <cstdint>

#include "common/integers.h"
#include "cuda/tensor_map.h"

namespace moesaic::gpu {

WeightMaps weight_maps(const LayerCall& call, const ExpertLayout& layout, const GemmLayout& gemm,
                       WeightBox box) {
  if (box.strips == 0) return {};
  if (layout.borrows_matrix()) {
    const int64_t row_bytes =
        round_up<int64_t>(2 * (gemm.num_rows > 1 ? call.matrix.row_stride : gemm.k), 16);
    return {{},
            swizzled_tensor_map(
                {call.matrix.data, 1, gemm.num_rows, gemm.k, row_bytes * gemm.num_rows, row_bytes},
                box.strips * kStripRows)};
  }
  const auto map_of = [&](const std::byte* packed, int num_experts) {
    if (num_experts == 0) return CUtensorMap{};
    const std::byte* atoms = packed + gemm.atoms_offset;
    if (layout.atom.is_row_major)
      return swizzled_tensor_map(
          {atoms, num_experts, gemm.num_rows, gemm.k, layout.expert_bytes, gemm.row_bytes},
          box.strips * kStripRows);
    const int strip_bytes = gemm.num_atoms * layout.atom.bytes;
    return strips_tensor_map(
        {atoms, num_experts, gemm.num_strips, strip_bytes, layout.expert_bytes, strip_bytes}, box.strips,
        box.atoms * layout.atom.bytes);
  };
  return {map_of(call.shared_packed, call.num_shared),
          map_of(call.packed, layout.num_experts - call.num_shared)};
}

}  // namespace moesaic::gpu
