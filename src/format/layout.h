// The packed layout: one copy of the weights for every engine, tile and batch size.
//
//   expert   its global scales, then FC1's strips, then FC2's
//   strip    16 rows over the whole of K, as atoms one after another
//   atom     16 rows x 64 of K, codes with their scales, in the order that a warp's MMAs take them
//
// FC1's row 2i is gate's row i and its row 2i + 1 is up's, so one lane ends up with both. FC2 is
// down. Rows and K are padded with zero weights.
#pragma once

#include <array>
#include <cstdint>

#include "common/integers.h"

namespace moesaic {

constexpr int kWarpLanes = 32;
constexpr int kStripRows = 16;
constexpr int kAtomK = 64;
constexpr int kStepK = 16;  // One MMA.
constexpr int kAtomSteps = kAtomK / kStepK;
constexpr int kWarpgroupStrips = 4;  // A warpgroup's MMA takes this many strips at once.

// Four registers of two BF16 numbers: one lane's share of a 16 x 16 operand.
using Fragment = std::array<uint32_t, 4>;

struct AtomPosition {
  int row, k;
};

// For each step, a lane holds four registers of two weights. This is the A operand of an m16n8k16
// MMA, whose rows g and g + 8 are the strip's rows 2g and 2g + 1. K keeps its natural order, so that
// tokens can be copied to shared memory as they are.
constexpr AtomPosition atom_position(int lane, int step, int reg, int half) {
  return {.row = lane / 4 * 2 + reg % 2, .k = step * kStepK + reg / 2 * 8 + lane % 4 * 2 + half};
}

// What the accumulators of a strip's even and odd rows are multiplied by, apart from the format's
// kDecodeFactor. FC1 has gate's global scale and up's; FC2 has down's twice.
struct alignas(8) RowScales {
  float even, odd;
};

// One of an expert's two matrices. Offsets are in bytes from the start of the expert.
struct GemmLayout {
  int num_rows, k;  // Without padding.
  int num_strips, num_atoms;
  int64_t scales_offset, atoms_offset;

  [[nodiscard]] constexpr int64_t atom_offset(int strip_idx, int atom_idx, int atom_bytes) const {
    return atoms_offset + (int64_t{strip_idx} * num_atoms + atom_idx) * atom_bytes;
  }
};

struct ExpertLayout {
  int hidden, intermediate, num_experts;
  int atom_bytes;
  GemmLayout fc1, fc2;
  int64_t expert_bytes;
};

constexpr ExpertLayout expert_layout(int hidden, int intermediate, int num_experts, int atom_bytes) {
  constexpr int64_t kHeaderBytes = 128;  // Keeps the atoms on cache lines.
  const auto gemm = [](int num_rows, int k, int64_t scales_offset, int64_t atoms_offset) {
    return GemmLayout{.num_rows = num_rows,
                      .k = k,
                      .num_strips = round_up(ceil_div(num_rows, kStripRows), kWarpgroupStrips),
                      .num_atoms = ceil_div(k, kAtomK),
                      .scales_offset = scales_offset,
                      .atoms_offset = atoms_offset};
  };
  const GemmLayout fc1 = gemm(2 * intermediate, hidden, 0, kHeaderBytes);
  const GemmLayout fc2 =
      gemm(hidden, intermediate, sizeof(RowScales), fc1.atom_offset(fc1.num_strips, 0, atom_bytes));
  return {hidden,
          intermediate,
          num_experts,
          atom_bytes,
          fc1,
          fc2,
          fc2.atom_offset(fc2.num_strips, 0, atom_bytes)};
}

}  // namespace moesaic
