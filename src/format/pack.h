// From NVFP4 as checkpoints hold it to the packed layout, a lane at a time, on the CPU and the GPU alike.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "format/layout.h"
#include "format/nvfp4.h"
#include "format/scalars.h"
#include "format/stack.h"

namespace moesaic {

static_assert(kStepK == Nvfp4::kWeightsPerScale, "A step is one block of each of its rows.");

// The scales of a block that cannot be packed.
struct BadBlock {
  StackIndex block;
  uint8_t scale;
  float global_scale;
};

// Zero is a scale, whichever its sign.
constexpr bool is_block_scale(uint32_t scale) { return scale < 0x7F || scale == 0x80; }

// The back ends fold kDecodeFactor into it.
constexpr bool is_global_scale(float global_scale) { return is_finite(global_scale * Nvfp4::kDecodeFactor); }

struct IsBadBlock {
  Nvfp4Stack weights;

  constexpr bool operator()(StackIndex block) const {
    const uint32_t scale = weights.scale(block);
    const float global_scale = weights.global_scale(block.matrix);
    if (!is_block_scale(scale) || !is_global_scale(global_scale)) return true;

    const auto fits_bf16 = [&](float value) {
      return is_finite(bf16_value(bf16_code(value * global_scale)));
    };
    if (fits_bf16(kE2m1Max * kE4m3Max)) return false;  // Nearly always, and then no code need be read.
    for (int idx = 0; idx < Nvfp4Stack::kBlockWeights; ++idx) {
      if (!fits_bf16(Nvfp4::value(weights.code(block, idx), scale))) return true;
    }
    return false;
  }
};

// Writes one lane's share of one atom. Its index is (expert, strip, atom x kWarpLanes + lane).
struct PackLane {
  // Packed row r is row r / 2 of the source of its parity if they are interleaved, and otherwise row r.
  Nvfp4Stack even_rows, odd_rows;
  bool interleaved;
  GemmLayout gemm;
  std::byte* packed;
  int64_t expert_bytes;

  [[nodiscard]] constexpr StackIndex extent() const {
    return {even_rows.num_blocks.matrix, gemm.num_strips, int64_t{gemm.num_atoms} * kWarpLanes};
  }

  constexpr void operator()(StackIndex index) const {
    const auto strip_idx = static_cast<int>(index.row);
    const auto atom_idx = static_cast<int>(index.column / kWarpLanes);
    const auto lane = static_cast<int>(index.column % kWarpLanes);
    const int row_pair = atom_position(lane, 0, 0, 0).row / 2;

    Nvfp4::LaneCodes codes{};
    Nvfp4::LaneScales scales{};
    for (int step = 0; step < kAtomSteps; ++step) {
      const int row = strip_idx * kStripRows + 2 * row_pair, block_idx = atom_idx * kAtomSteps + step;
      const Block even = find_block(even_rows, index.matrix, row, block_idx);
      const Block odd = find_block(odd_rows, index.matrix, row + 1, block_idx);
      Fragment pairs{};
      for (int reg = 0; reg < 4; ++reg) {
        const AtomPosition position = atom_position(lane, step, reg, 0);
        pairs[reg] = (position.row % 2 == 0 ? even : odd).pair_at(position.k % kStepK);
      }
      codes[step] = Nvfp4::pack_codes(pairs);
      scales[step / 2] |= Nvfp4::pack_scales(even.scale, odd.scale, step);
    }

    void* destination =
        packed + index.matrix * expert_bytes + gemm.atom_offset(strip_idx, atom_idx, sizeof(Nvfp4::Atom));
    auto& atom = *static_cast<Nvfp4::Atom*>(destination);
    atom.codes[lane] = codes;
    if (lane % 4 == 0) atom.scales[row_pair] = scales;
  }

 private:
  // Padding, and a block whose scale is zero, have no codes to read.
  struct Block {
    uint32_t scale = 0;
    const uint8_t* codes = nullptr;
    int64_t stride = 0;

    // The two halves of a register are neighbours along K, so they come from one byte.
    [[nodiscard]] constexpr uint32_t pair_at(int k) const {
      if (scale == 0) return 0;
      const uint32_t byte = codes[k / 2 * stride];
      return Nvfp4::code_as_bf16(byte & 15) | Nvfp4::code_as_bf16(byte >> 4) << 16;
    }
  };

  [[nodiscard]] constexpr Block find_block(const Nvfp4Stack& source, int64_t expert_idx, int row,
                                           int block_idx) const {
    if (row >= gemm.num_rows || block_idx >= source.num_blocks.column) return {};
    const StackIndex block{expert_idx, interleaved ? row / 2 : row, block_idx};
    return {source.scale(block) & 0x7FU, &source.code_pair(block, 0), source.data.strides.column};
  }
};

// Writes all that comes before an expert's first atom, a RowScales at a time. Its index is (expert, 0, slot).
struct PackHeader {
  ExpertStacks weights;
  ExpertLayout layout;
  std::byte* packed;

  [[nodiscard]] constexpr StackIndex extent() const {
    return {layout.num_experts, 1, layout.fc1.atoms_offset / int64_t{sizeof(RowScales)}};
  }

  constexpr void operator()(StackIndex index) const {
    const int64_t expert_idx = index.matrix, offset = index.column * int64_t{sizeof(RowScales)};
    RowScales scales{};
    if (offset == layout.fc1.scales_offset) {
      scales = {weights.gate.global_scale(expert_idx), weights.up.global_scale(expert_idx)};
    } else if (offset == layout.fc2.scales_offset) {
      scales = {weights.down.global_scale(expert_idx), weights.down.global_scale(expert_idx)};
    }
    void* destination = packed + expert_idx * layout.expert_bytes + offset;
    *static_cast<RowScales*>(destination) = scales;
  }
};

// Writes every byte of `packed`. for_each(extent, work) calls work(index) for every index, in any order.
template <class ForEach>
void pack_experts(const ExpertStacks& weights, const ExpertLayout& layout, std::byte* packed,
                  ForEach for_each) {
  const PackHeader header{weights, layout, packed};
  const PackLane fc1{weights.gate, weights.up, /*interleaved=*/true, layout.fc1, packed, layout.expert_bytes};
  const PackLane fc2{weights.down, weights.down, /*interleaved=*/false,
                     layout.fc2,   packed,       layout.expert_bytes};
  for_each(header.extent(), header);
  for_each(fc1.extent(), fc1);
  for_each(fc2.extent(), fc2);
}

}  // namespace moesaic
