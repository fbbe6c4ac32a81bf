// The layer kernel, as its launcher sees it.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "common/call.h"
#include "cuda/counters.h"
#include "cuda/prefetch.h"
#include "cuda/weight_maps.h"
#include "format/layout.h"
#include "plan/exchange.h"
#include "plan/launch_plan.h"
#include "plan/task.h"
#include "route/in_launch.h"

namespace moesaic::gpu {

struct Rows {
  std::byte* data = nullptr;
  uint32_t row_bytes = 0;

  [[nodiscard]] constexpr std::byte* row(uint32_t row_idx) const {
    return data + uint64_t{row_idx} * row_bytes;
  }
};

// Where a GEMM's tokens come from.
struct GemmInput {
  Rows values, scales;
  int valid_bytes;   // Of a row. Beyond them, zeros are supplied.
  bool is_by_token;  // And not by row.
  bool is_batch;     // Its rows are those of the whole batch, and not of one chunk.
  int box_rows = 0;  // Of its tensor map, if it has one.
};

// kRounded is to the next GEMM's input format.
enum class Store : uint8_t { kBf16, kFp16, kFp32, kStridedOut, kAdded, kRounded };

enum class Activates : uint8_t { kNo, kUngated, kGated };

// Where a GEMM's results go.
struct GemmOutput {
  Rows rows;
  int k_part_bytes;
  Store store;
  Activates activates;
  bool is_batch;
};

struct Gemm {
  GemmLayout layout;
  GemmInput input;
  GemmOutput output;
};

// Rows that are to be rounded, sent or added: 16-bit, FP32, or codes with their scales.
struct SourceRows {
  StridedMatrix values, scales;
  bool is_in_vectors;  // Eight neighbouring values can be read at once.
};

// A rank's own batch, and where its results come to. LayerParams::call has the tokens that come to this rank.
struct OwnBatch {
  SourceRows x, results;
  StridedMatrix topk_ids, topk_weights;
  int num_tokens;
};

struct LayerParams {
  LayerCall call;
  LayerSpec spec;
  LaunchPlan plan;
  std::array<Gemm, 2> gemms;
  Counters* counters;  // Null if no task waits for another, and none is claimed.
  int* row_tile_counters;
  bool is_out_in_vectors;             // Its rows can be written 16 bytes at a time.
  std::array<SourceRows, 2> sources;  // Of each GEMM's input, if that has to be made.
  Published* published;               // Null unless the launch routes for itself.
  EarlyPrefetches prefetches;
  routing::InLaunch router;
  std::array<WeightMaps, 2> weight_maps;  // Of each GEMM.
  ExchangeSpec exchange;
  OwnBatch own;
  std::array<CUtensorMap, 2> token_maps;

  [[nodiscard]] constexpr bool is_expert_parallel() const { return exchange.num_ranks > 0; }
  [[nodiscard]] constexpr bool routes() const { return published != nullptr; }
  static constexpr int gemm_idx(TaskKind kind) { return kind == TaskKind::kFc1 ? 0 : 1; }
  [[nodiscard]] constexpr const Gemm& gemm(TaskKind kind) const { return gemms[gemm_idx(kind)]; }

  template <class Element>
  [[nodiscard]] constexpr Element* workspace(int offset) const {
    return static_cast<Element*>(static_cast<void*>(call.workspace + offset));
  }
  [[nodiscard]] constexpr Rows rows(Buffer buffer) const {
    return {call.workspace + buffer.offset, static_cast<uint32_t>(buffer.row_bytes)};
  }
  // Atomic sums have no partial rows, and these take their place.
  [[nodiscard]] constexpr RowTarget* row_targets() const {
    return workspace<RowTarget>(plan.workspace.partials.offset);
  }
  [[nodiscard]] constexpr const std::byte* expert(int expert_idx) const {
    return call.expert(expert_idx, spec.layout);
  }
  [[nodiscard]] constexpr const CUtensorMap& weight_map(const Task& tile) const {
    return weight_maps[gemm_idx(tile.kind)].of(call, tile.expert_idx);
  }
};

// Without counters a block's tasks follow from the plan alone, so its loaders get ready while the kernel
// before is ending.
constexpr bool starts_early(const LayerParams& params) { return params.counters == nullptr; }

// Each engine's kernel for a packing, if has_engine().
const void* mma_kernel(Packing packing);
const void* mma_fp8_kernel(Packing packing);
const void* wgmma_kernel(Packing packing);
const void* wgmma_wide_kernel();
const void* block_scaled_kernel(Packing packing);
const void* tcgen05_kernel(Packing packing);

}  // namespace moesaic::gpu
