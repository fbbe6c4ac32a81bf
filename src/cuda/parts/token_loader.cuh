// The token loaders: gather a tile's rows of a GEMM's input into the ring of stages.
// A bulk copy can neither gather nor swizzle rows, so each lane copies 16 bytes at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/engines/operands.cuh"
#include "cuda/parts/block.cuh"
#include "cuda/parts/dependencies.cuh"
#include "cuda/parts/route.cuh"
#include "cuda/ptx/copy.cuh"

namespace moesaic::gpu {

constexpr int kRowVectors = kTokenAtomBytes / kVectorBytes;
static_assert(kNumTokenThreads == kOctetTokens * kRowVectors);

// The loaders are eight teams of eight threads, and a team copies one atom's K of one row at a time. Each
// team has a row in every octet; where there are few rows, teams share one and take turns along K.
// Rows past the tile's last are left as they are: their columns of the MMA are never stored.
template <TileRules kRules, int kMaxOctets>
__device__ void gather_rows(const LayerParams& params, Block& block, const Task& task, Cursor& ring) {
  const int loader_idx = ptx::thread_idx() % kNumTokenThreads;
  const int team_idx = loader_idx / kRowVectors, vector_idx = loader_idx % kRowVectors;
  const Span rows = task.rows, atoms = task.atoms;
  const StageShape shape = task.stage;
  const int row_bits = kMaxOctets == 1 ? 32 - __clz(rows.count - 1) : 3;
  const int first_row = team_idx & ((1 << row_bits) - 1);
  const int first_atom = team_idx >> row_bits, atom_step = kOctetTokens >> row_bits;
  const auto has_row = [&](int octet) { return first_row + octet * kOctetTokens < rows.count; };

  const GemmInput& input = params.gemm(task.kind).input;
  const uint16_t* token_of_row = routes_of(params, block).token_of_row;
  const auto source_row = [&](int tile_row) {
    const int row = rows.first + tile_row;
    return input.is_by_token && tile_row < rows.count ? token_of_row[row] : row;
  };
  const Rows vectors{input.values.row(input.is_batch ? task.chunk.first : 0) + vector_idx * kVectorBytes,
                     input.values.row_bytes};
  std::array<const std::byte*, kMaxOctets> sources;
#pragma unroll
  for (int octet = 0; octet < kMaxOctets; ++octet)
    sources[octet] = vectors.row(source_row(first_row + octet * kOctetTokens));
  const int end_offset = input.valid_bytes - vector_idx * kVectorBytes;

  // Thread v of a team also copies the scale of the team's row in octet v.
  static_assert(!kRules.has_token_scales || kMaxOctets <= kRowVectors);
  const int scale_row = first_row + vector_idx * kOctetTokens;
  const auto* scales = kRules.has_token_scales
                           ? reinterpret_cast<const float*>(input.scales.row(source_row(scale_row)))
                           : nullptr;
  const int scales_offset = shape.token_scales_offset(kRules, task.span.count) + scale_row * sizeof(float);

  if (starts_early(params)) ptx::wait_for_earlier_kernels();
  if (task.kind == TaskKind::kFc2) wait_for_group(params, task);  // Last, so that the loads follow at once.
#pragma unroll 1
  for (int stage_atom = atoms.first; stage_atom < atoms.end(); stage_atom += shape.atoms) {
    auto& [full, empty] = block.stages[ring.idx()];
    std::byte* stage = block.stage(params.plan, ring.idx());
    const int num_atoms = std::min(shape.atoms, atoms.end() - stage_atom);
    empty.wait(ring.previous_parity());
#pragma unroll 1
    for (int atom = first_atom; atom < num_atoms; atom += atom_step) {
      const uint32_t offset = (stage_atom + atom) * kTokenAtomBytes;
      std::byte* to = stage + swizzled_offset(first_row, vector_idx) + atom * shape.token_atom_bytes();
      // Past the end of K the weights are zero, but zero times NaN is not.
      const bool is_padding = static_cast<int>(offset) >= end_offset;
#pragma unroll
      for (int octet = 0; octet < kMaxOctets; ++octet) {
        ptx::copy_16_bytes(to + octet * kOctetTokens * kTokenAtomBytes, sources[octet] + offset,
                           has_row(octet), is_padding);
      }
      if constexpr (kRules.has_token_scales) {
        ptx::copy_4_bytes(stage + scales_offset + atom * shape.scale_atom_bytes(), scales + stage_atom + atom,
                          scale_row < rows.count);
      }
    }
    full.arrive_after_copies();
    ring.advance(params.plan.num_stages);
  }
}

template <TileRules kRules>
__device__ void gather_tokens(const LayerParams& params, Block& block, const Task& task, Cursor& ring) {
  constexpr int kMaxOctets = kRules.max_tokens / kOctetTokens, kFew = ceil_div(kMaxOctets, 4),
                kMost = kMaxOctets * 3 / 4;
  const int num_rows = task.rows.count;
  if (num_rows <= kOctetTokens) {
    gather_rows<kRules, 1>(params, block, task, ring);
  } else if (num_rows <= kFew * kOctetTokens) {
    gather_rows<kRules, kFew>(params, block, task, ring);
  } else if (num_rows <= kMost * kOctetTokens) {
    gather_rows<kRules, kMost>(params, block, task, ring);
  } else {
    gather_rows<kRules, kMaxOctets>(params, block, task, ring);
  }
}

}  // namespace moesaic::gpu
