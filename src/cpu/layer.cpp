// A call takes its tokens in chunks, and a chunk goes through five steps:
//
//   route   sorts the (token, slot) pairs into tiles of one expert each
//   stage   x -> FP32, in the order that the packed weights have
//   FC1     staged tokens x gate and up -> activation -> FP32, in that order again
//   FC2     activations x down -> a row for each pair
//   sum     a token's rows x their routing weights, in slot order -> out
//
// Threads share out rows of weights and never split K, so their number cannot change a bit.
#include "cpu/moe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>
#include <string>

#include "cpu/routing.h"
#include "cpu/strip.h"
#include "cpu/workspace.h"
#include "format/scalars.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace moesaic::cpu {
namespace {

constexpr int kSumColumns = 256;

// A task is a run of strips for one tile. A long run keeps the prefetches flowing and the tile's rows in
// cache, while short ones let the threads finish together.
int strips_per_task(int num_strips, int num_threads) {
  constexpr int kTasksPerThread = 16, kMaxStrips = 16;
  return std::clamp(num_strips / (kTasksPerThread * num_threads), 1, kMaxStrips);
}

float swiglu(float gate, float up) { return gate / (1 + std::exp(-gate)) * up; }

float routing_weight(const StridedMatrix& weights, int token, int slot) {
  switch (weights.dtype) {
    case DType::kBf16: return bf16_value(weights.at<uint16_t>(token, slot));
    case DType::kFp16: return fp16_value(weights.at<uint16_t>(token, slot));
    default: return weights.at<float>(token, slot);
  }
}

MoeCall slice_tokens(MoeCall call, int64_t first_token, int num_tokens) {
  call.num_tokens = num_tokens;
  for (StridedMatrix* matrix : {&call.x, &call.topk_ids, &call.topk_weights, &call.out}) {
    switch (matrix->dtype) {
      case DType::kInt64: matrix->data = &matrix->at<int64_t>(first_token, 0); break;
      case DType::kInt32: matrix->data = &matrix->at<int32_t>(first_token, 0); break;
      case DType::kFp32: matrix->data = &matrix->at<float>(first_token, 0); break;
      default: matrix->data = &matrix->at<uint16_t>(first_token, 0); break;
    }
  }
  return call;
}

// Every thread of the team calls each step, and a step ends when all have finished it.
class Chunk {
 public:
  Chunk(const ExpertLayout& layout, const MoeCall& call, const RunOptions& options)
      : layout_(layout),
        call_(call),
        options_(options),
        workspace_(divide_workspace(call.workspace, layout, {call.num_tokens, call.top_k})),
        tiles_(route(call, layout.num_experts, workspace_.sorted_pairs, workspace_.tiles)) {}

  void stage() const {
#pragma omp for schedule(static)
    for (int token = 0; token < call_.num_tokens; ++token) {
      float* staged = workspace_.tokens[token];
      for (int first_k = 0; first_k < layout_.hidden; first_k += kAtomK) {
#pragma GCC unroll 64
        for (int k = 0; k < kAtomK; ++k) {
          const bool is_padding = first_k + k >= layout_.hidden;
          staged[first_k + staged_index(k)] =
              is_padding ? 0 : bf16_value(call_.x.at<uint16_t>(token, first_k + k));
        }
      }
    }
  }

  void fc1() const {
    const auto input = [&](int pair) { return workspace_.tokens[pair / call_.top_k]; };
    multiply(layout_.fc1, input, [&](int pair, int first_row, const StripSums& sums) {
      float* activations = workspace_.activations[pair];
      // A strip gives eight activations, and staging permutes every aligned eight alike.
      float* first = activations + staged_index(first_row / 2);
      for (int idx = 0; idx < kRowPairs; ++idx) {
        first[staged_index(idx)] = swiglu(sums[2 * idx], sums[2 * idx + 1]);
      }
      if (first_row + kStripRows < layout_.fc1.num_rows) return;
      // The last strip clears the padding: its weights are zero, but zero times NaN is not.
      for (int k = layout_.intermediate; k < workspace_.activations.width; ++k) {
        activations[staged_index(k)] = 0;
      }
    });
  }

  void fc2() const {
    const auto input = [&](int pair) { return workspace_.activations[pair]; };
    multiply(layout_.fc2, input, [&](int pair, int first_row, const StripSums& sums) {
      std::memcpy(workspace_.results[pair] + first_row, sums.data(), sizeof sums);
    });
  }

  // All of the chunk's x has been staged by now, so `out` may be x.
  void sum() const {
#pragma omp for collapse(2) schedule(static) nowait
    for (int token = 0; token < call_.num_tokens; ++token) {
      for (int first_column = 0; first_column < layout_.hidden; first_column += kSumColumns) {
        sum_columns(token, first_column, std::min(kSumColumns, layout_.hidden - first_column));
      }
    }
  }

 private:
  // Multiplies each pair's row input(pair) by its expert's matrix, and gives `finish` a strip's sums
  // at a time. Tiles differ in size and cores in speed, so threads claim tasks as they go.
  void multiply(const GemmLayout& gemm, const auto& input, const auto& finish) const {
    const int num_strips = gemm.num_rows / kStripRows;
    const int num_tiles = static_cast<int>(tiles_.size());
    const int task_strips = strips_per_task(num_tiles * num_strips, options_.num_threads);
    const int tile_tasks = ceil_div(num_strips, task_strips);
#pragma omp for schedule(dynamic)
    for (int task_idx = 0; task_idx < num_tiles * tile_tasks; ++task_idx) {
      const int first_strip = task_idx % tile_tasks * task_strips;
      const int end_strip = std::min(first_strip + task_strips, num_strips);
      run_task(gemm, tiles_[task_idx / tile_tasks], first_strip, end_strip, input, finish);
    }
  }

  void run_task(const GemmLayout& gemm, const Tile& tile, int first_strip, int end_strip, const auto& input,
                const auto& finish) const {
    const std::byte* expert = call_.packed + tile.expert_idx * layout_.expert_bytes;
    const int* pairs = workspace_.sorted_pairs + tile.first_pair;
    std::array<const float*, kMaxTileTokens> rows;
    std::transform(pairs, pairs + tile.num_pairs, rows.begin(), input);

    std::array<StripSums, kMaxTileTokens> sums;
    for (int strip_idx = first_strip; strip_idx < end_strip; ++strip_idx) {
      options_.instruction_set->multiply_strip({
          .atoms = expert + gemm.atom_offset(strip_idx, 0, layout_.atom_bytes),
          .num_atoms = gemm.num_atoms,
          .scales = *reinterpret_cast<const RowScales*>(expert + gemm.scales_offset),
          .num_tokens = tile.num_pairs,
          .tokens = rows.data(),
          .sums = sums.data(),
      });
      for (int idx = 0; idx < tile.num_pairs; ++idx) finish(pairs[idx], strip_idx * kStripRows, sums[idx]);
    }
  }

  void sum_columns(int token, int first_column, int num_columns) const {
    std::array<float, kSumColumns> sums{};
    for (int slot = 0; slot < call_.top_k; ++slot) {
      if (!expert_of(call_.topk_ids, token, slot, layout_.num_experts)) continue;
      const float weight = routing_weight(call_.topk_weights, token, slot);
      const float* result = workspace_.results[token * call_.top_k + slot] + first_column;
      for (int idx = 0; idx < num_columns; ++idx) sums[idx] += weight * result[idx];
    }
    for (int idx = 0; idx < num_columns; ++idx) {
      call_.out.at<uint16_t>(token, first_column + idx) = bf16_code(sums[idx]);
    }
  }

  const ExpertLayout& layout_;
  const MoeCall call_;
  const RunOptions& options_;
  const Workspace workspace_;
  const std::span<const Tile> tiles_;
};

}  // namespace

int max_threads() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

DeviceSpec describe() {
  return {.name = "CPU (" + std::string(supported_instruction_sets().back().name) + ")",
          .type = DeviceType::kCpu,
          .num_sms = max_threads()};
}

Plan plan(const ExpertLayout& layout, Batch batch, const DeviceSpec& device) {
  const int64_t expert_tokens = ceil_div(batch.num_tokens * batch.top_k, layout.num_experts);
  return {.engine = Engine::kCpu,
          .tile = {.weight_rows = kStripRows,
                   .tokens = static_cast<int>(std::clamp<int64_t>(expert_tokens, 1, kMaxTileTokens)),
                   .k = kAtomK},
          .stages = 1,
          .num_blocks = device.num_sms,
          .workspace_bytes = workspace_bytes(layout, batch)};
}

void run_moe(const ExpertLayout& layout, const MoeCall& call, const RunOptions& options) {
  const int max_tokens = chunk_tokens(layout, {call.num_tokens, call.top_k});
  for (int64_t first_token = 0; first_token < call.num_tokens; first_token += max_tokens) {
    const int num_tokens = static_cast<int>(std::min<int64_t>(max_tokens, call.num_tokens - first_token));
    const Chunk chunk(layout, slice_tokens(call, first_token, num_tokens), options);
#pragma omp parallel num_threads(options.num_threads)
    {
      chunk.stage();
      chunk.fc1();
      chunk.fc2();
      chunk.sum();
    }
  }
}

}  // namespace moesaic::cpu
