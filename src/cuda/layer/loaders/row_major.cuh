// Copies 16-bit weights as their tensor map would, for chips that have none: swizzled, with zeros beyond the
// matrix.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/call.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/warp.cuh"
#include "plan/task.h"

namespace moesaic::gpu {

struct RowMajorMatrix {
  const std::byte* data;
  int64_t row_bytes;
  int num_rows, k;

  // One atom of each strip. The whole warp calls this, and takes four rows at a time.
  __device__ void copy_atoms(uint32_t to, Span strips, int atom) const {
    constexpr int kRowLanes = kLineBytes / kVectorBytes, kWarpRows = kWarpLanes / kRowLanes;
    const int lane = ptx::lane_idx(), lane_row = lane / kRowLanes, vector_idx = lane % kRowLanes;
    const int offset = atom * kLineBytes + vector_idx * kVectorBytes;
    const int first_row = strips.first * kStripRows + lane_row;
    const std::byte* from = data + first_row * row_bytes + offset;
    // Filling in zeros takes ten times the instructions, so only the matrix's edges do it.
    if (strips.end() * kStripRows <= num_rows && (atom + 1) * kAtomK <= k) {
#pragma unroll 4
      for (int strip = 0; strip < strips.count;
           ++strip, to += kStripRows * kLineBytes, from += kStripRows * row_bytes) {
#pragma unroll
        for (int row = 0; row < kStripRows; row += kWarpRows)
          ptx::stream_16_bytes<0>(to + swizzled_offset(lane_row + row, vector_idx), from + row * row_bytes,
                                  true);
      }
      return;
    }
    const int bytes = std::clamp(2 * k - offset, 0, int{kVectorBytes});
#pragma unroll 2
    for (int row = 0; row < strips.count * kStripRows; row += kWarpRows) {
      ptx::stream_up_to_16_bytes(to + swizzled_offset(lane_row + row, vector_idx), from + row * row_bytes,
                                 first_row + row < num_rows ? bytes : 0);
    }
  }
};

__device__ inline RowMajorMatrix row_major_matrix(const LayerCall& call, const ExpertLayout& layout,
                                                  const GemmLayout& gemm, int expert_idx) {
  if (layout.borrows_matrix())
    return {static_cast<const std::byte*>(call.matrix.data), 2 * call.matrix.row_stride, gemm.num_rows,
            gemm.k};
  return {call.expert(expert_idx, layout) + gemm.atoms_offset, gemm.row_bytes, gemm.num_rows, gemm.k};
}

}  // namespace moesaic::gpu
