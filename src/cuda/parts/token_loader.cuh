// The token loaders: gather a tile's rows of x, or of the intermediate, into the ring of stages.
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

struct TokenRows {
  const std::byte* data;
  uint32_t row_bytes;
};

__device__ inline TokenRows input_of(const LayerParams& params, Span chunk, TaskKind kind) {
  const auto rows = [](const uint16_t* data, int64_t stride) {
    return TokenRows{reinterpret_cast<const std::byte*>(data), static_cast<uint32_t>(stride * 2)};
  };
  const WorkspaceLayout& workspace = params.plan.workspace;
  if (kind == TaskKind::kFc2) {
    return rows(params.workspace<uint16_t>(workspace.intermediate), params.layout.intermediate);
  }
  if (params.stages_tokens)
    return rows(params.workspace<uint16_t>(workspace.staged_tokens), params.layout.hidden);
  return rows(&params.call.x.at<uint16_t>(chunk.first, 0), params.call.x.row_stride);
}

constexpr int kRowVectors = kTokenAtomBytes / kVectorBytes;
static_assert(kNumTokenThreads == kOctetTokens * kRowVectors);

// The loaders are eight teams of eight threads, and a team copies 64 of K of one row at a time. Each
// team has a row in every octet; where there are few rows, teams share one and take turns along K.
// Rows past the tile's last are left as they are: their columns of the MMA are never stored.
template <int kMaxOctets>
__device__ void gather_rows(const LayerParams& params, Block& block, const Task& task, Cursor& ring) {
  const int team_idx = ptx::thread_idx() % kNumTokenThreads / kRowVectors;
  const int vector_idx = ptx::thread_idx() % kRowVectors;
  const Span rows = task.rows;
  const StageShape shape = task.stage;
  const int row_bits = kMaxOctets == 1 ? 32 - __clz(rows.count - 1) : 3;
  const int first_row = team_idx & ((1 << row_bits) - 1);
  const int first_atom = team_idx >> row_bits, atom_step = kOctetTokens >> row_bits;
  const auto has_row = [&](int octet) { return first_row + octet * kOctetTokens < rows.count; };

  const TokenRows input = input_of(params, task.chunk, task.kind);
  const uint16_t* token_of_row = routes_of(params, block).token_of_row;
  std::array<const std::byte*, kMaxOctets> sources;
#pragma unroll
  for (int octet = 0; octet < kMaxOctets; ++octet) {
    const int row = rows.first + first_row + octet * kOctetTokens;
    const uint32_t source_row = task.kind == TaskKind::kFc1 && has_row(octet) ? token_of_row[row] : row;
    sources[octet] = input.data + vector_idx * kVectorBytes + uint64_t{source_row} * input.row_bytes;
  }

  const GemmLayout& gemm = params.gemm(task.kind);
  const int num_atoms = gemm.num_atoms, end_offset = 2 * gemm.k - vector_idx * kVectorBytes;
  if (task.kind == TaskKind::kFc2) wait_for_fc1(params, task);  // Last, so that the loads follow at once.
#pragma unroll 1
  for (int stage_atom = 0; stage_atom < num_atoms; stage_atom += shape.atoms) {
    auto& [full, empty] = block.stages[ring.idx()];
    std::byte* stage = block.stage(params.plan, ring.idx()) + token_vector_offset(first_row, vector_idx);
    const int atoms = std::min(shape.atoms, num_atoms - stage_atom);
    empty.wait(ring.previous_parity());
#pragma unroll 1
    for (int atom = first_atom; atom < atoms; atom += atom_step) {
      const uint32_t offset = (stage_atom + atom) * kTokenAtomBytes;
      std::byte* to = stage + atom * shape.token_atom_bytes();
      // Past the end of K the weights are zero, but zero times NaN is not.
      const bool is_padding = static_cast<int>(offset) >= end_offset;
#pragma unroll
      for (int octet = 0; octet < kMaxOctets; ++octet) {
        ptx::copy_16_bytes(to + octet * kOctetTokens * kTokenAtomBytes, sources[octet] + offset,
                           has_row(octet), is_padding);
      }
    }
    full.arrive_after_copies();
    ring.advance(params.plan.num_stages);
  }
}

template <TileRules kRules>
__device__ void gather_tokens(const LayerParams& params, Block& block, const Task& task, Cursor& ring) {
  constexpr int kMaxOctets = kRules.max_tokens / kOctetTokens;
  const int num_rows = task.rows.count;
  if (num_rows <= kOctetTokens) {
    gather_rows<1>(params, block, task, ring);
  } else if (num_rows <= kRules.max_tokens / 4) {
    gather_rows<kMaxOctets / 4>(params, block, task, ring);
  } else if (num_rows <= kRules.max_tokens * 3 / 4) {
    gather_rows<kMaxOctets * 3 / 4>(params, block, task, ring);
  } else {
    gather_rows<kMaxOctets>(params, block, task, ring);
  }
}

}  // namespace moesaic::gpu
