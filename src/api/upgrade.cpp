#include "api/upgrade.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "api/worker.h"
#include "format/pack.h"

namespace moesaic {
namespace {

// The first FP8 atom was in the order of the MMA's fragments.
void reorder_fp8(const PackedGemm& gemm) {
  using OldAtom = std::array<std::array<std::array<uint8_t, 16>, kWarpLanes>, kAtomSteps>;
#pragma omp parallel for
  for (int strip_idx = 0; strip_idx < gemm.layout.num_strips; ++strip_idx) {
    for (int atom_idx = 0; atom_idx < gemm.layout.num_atoms; ++atom_idx) {
      const OldAtom old_atom = gemm.atom<OldAtom>(strip_idx, atom_idx);
      auto& codes = gemm.atom<Fp8ForFp8::Atom>(strip_idx, atom_idx).codes;
      for (int word = 0; word < kAtomSteps * kWarpLanes * 4; ++word) {
        const int step = word / 4 / kWarpLanes, lane = word / 4 % kWarpLanes, reg = word % 4;
        const auto [row, k] = atom_position<4>(lane, step, reg, 0);
        std::memcpy(&codes[Fp8ForFp8::offset_of(row, k)], &old_atom[step][lane][4 * reg], 4);
      }
    }
  }
}

// A matrix as a checkpoint would hold it, with its padding.
struct Mxfp4Matrix {
  std::vector<uint8_t> codes, scales;
};

// MXFP4 for FP8 tokens was first packed as it is for 16-bit ones.
Mxfp4Matrix unpack_mxfp4(const PackedGemm& gemm) {
  const GemmLayout& layout = gemm.layout;
  const int64_t row_length = layout.num_atoms * kAtomK, size = layout.num_strips * kStripRows * row_length;
  Mxfp4Matrix matrix{std::vector<uint8_t>(size / 2), std::vector<uint8_t>(size / Mxfp4::kWeightsPerScale)};
#pragma omp parallel for
  for (int row = 0; row < layout.num_rows; ++row) {
    const int pair_idx = row % kStripRows / 2, parity = row % 2;
    const int exponent =
        std::ilogb(layout.row_scales_offset != 0 ? gemm.at<float>(layout.row_scales_offset)[row]
                   : parity == 0                 ? gemm.header().even
                                                 : gemm.header().odd);
    for (int k = 0; k < layout.k; k += 2) {
      const Mxfp4::Atom& atom = gemm.atom<Mxfp4::Atom>(row / kStripRows, k / kAtomK);
      const int step = k % kAtomK / kStepK, lane = pair_idx * RowOfAtom::kLanes + k % 8 / 2;
      const uint32_t pair = Mxfp4::unpack_codes({atom.codes[0][lane][step]})[k % kStepK / 8 * 2 + parity];
      const auto code = [&](int shift) { return (pair >> (shift + 12) & 8) | (pair >> (shift + 6) & 7); };
      const auto stored =
          static_cast<int>(Mxfp4::unpack_scales(atom.scales[pair_idx], step) >> (16 * parity + 7) & 0xFF);
      const int64_t idx = row * row_length + k;
      matrix.codes[idx / 2] = static_cast<uint8_t>(code(0) | code(16) << 4);
      matrix.scales[idx / Mxfp4::kWeightsPerScale] =
          static_cast<uint8_t>(std::clamp(stored - Mxfp4::kCodeShift + exponent, 0, 254));
    }
  }
  return matrix;
}

void repack_mxfp4(const PackedGemm& old_gemm, const ExpertLayout& layout, const PackedGemm& gemm) {
  Mxfp4Matrix matrix = unpack_mxfp4(old_gemm);
  const int64_t row_length = old_gemm.layout.num_atoms * kAtomK;
  const MatrixStack matrices{.format = Format::kMxfp4,
                             .shape = {1, gemm.layout.num_rows, gemm.layout.k},
                             .block = traits_of(Format::kMxfp4).block,
                             .data = {matrix.codes.data(), {0, row_length / 2, 1}},
                             .scales = {matrix.scales.data(), {0, row_length / Mxfp4::kWeightsPerScale, 1}}};
  const int64_t biases_offset = old_gemm.layout.biases_offset;
  const StridedStack biases{
      biases_offset != 0 ? old_gemm.at<float>(biases_offset) : nullptr, {0, 1, 0}, DType::kFp32};
  for (const int parity : {0, 1})
    Worker({}, nullptr)
        .run(PackRows{matrices, biases, {}, 0, parity, 2, parity, layout, gemm.layout, gemm.expert});
}

}  // namespace

ExpertLayout first_layout(const ExpertLayout& layout, bool had_row_scales) {
  if (!is_mxfp4_as_fp8(layout.atom.packing)) return layout;
  return expert_layout({layout.kind, atom_shape(Packing::kMxfp4), layout.hidden, layout.intermediate,
                        layout.num_experts, had_row_scales, layout.fc1.biases_offset != 0,
                        layout.fc2.biases_offset != 0});
}

void upgrade(const ExpertLayout& old_layout, const std::byte* old_packed, const ExpertLayout& layout,
             std::byte* packed) {
  const bool is_fp8 = layout.atom.packing == Packing::kFp8ForFp8;
  if (is_fp8) {
    std::memcpy(packed, old_packed, layout.num_experts * layout.expert_bytes);
  } else {
    std::memset(packed, 0, layout.num_experts * layout.expert_bytes);
  }
  for (const auto member : {&ExpertLayout::fc1, &ExpertLayout::fc2}) {
    if ((layout.*member).num_rows == 0) continue;
    for (int expert_idx = 0; expert_idx < layout.num_experts; ++expert_idx) {
      const PackedGemm gemm{packed + expert_idx * layout.expert_bytes, layout.*member};
      std::byte* old_expert = const_cast<std::byte*>(old_packed) + expert_idx * old_layout.expert_bytes;
      is_fp8 ? reorder_fp8(gemm) : repack_mxfp4({old_expert, old_layout.*member}, layout, gemm);
    }
    Worker({}, nullptr).run(FinishRows{layout, layout.*member, packed});
  }
}

}  // namespace moesaic
