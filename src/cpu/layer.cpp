// A call takes its tokens in chunks, and a chunk goes through these steps:
//
//   route   sorts the (token, slot) pairs into tiles of one expert each
//   stage   x -> the input format's values, as FP32 or BF16, in the order that the packed weights have
//   FC1     staged tokens x gate and up -> activation -> FP32
//   stage   the activations, likewise
//   FC2     staged activations x down -> a row for each pair
//   sum     a token's rows x their routing weights, in slot order -> out
//
// A linear layer ends with FC1, which writes its results to `out`.
//
// Threads share out rows of weights and never split K, so their number cannot change a bit.
#include "cpu/layer.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <span>
#include <string>

#include "cpu/elements.h"
#include "cpu/expert_matrix.h"
#include "cpu/routing.h"
#include "cpu/staging.h"
#include "cpu/strip.h"
#include "cpu/workspace.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace moesaic::cpu {
namespace {

constexpr int kSumColumns = 256;

struct Range {
  int first, count;
};

// A task is a run of strips for one tile. A long run keeps the prefetches flowing and the tile's rows in
// cache, while short ones let the threads finish together.
int strips_per_task(int num_strips, int num_threads) {
  constexpr int kTasksPerThread = 16, kMaxStrips = 16;
  return std::clamp(num_strips / (kTasksPerThread * num_threads), 1, kMaxStrips);
}

LayerCall slice_tokens(LayerCall call, int64_t first_token, int num_tokens) {
  call.num_tokens = num_tokens;
  for (StridedMatrix* matrix :
       {&call.x, &call.x_scales, &call.topk_ids, &call.topk_weights, &call.shared_results, &call.out}) {
    if (matrix->data == nullptr) continue;
    switch (matrix->dtype) {
      case DType::kInt64: matrix->data = &matrix->at<int64_t>(first_token, 0); break;
      case DType::kInt32:
      case DType::kFp32: matrix->data = &matrix->at<uint32_t>(first_token, 0); break;
      case DType::kBf16:
      case DType::kFp16: matrix->data = &matrix->at<uint16_t>(first_token, 0); break;
      default: matrix->data = &matrix->at<uint8_t>(first_token, 0); break;
    }
  }
  return call;
}

// Every thread of the team calls each step, and a step ends when all have finished it.
class Chunk {
 public:
  Chunk(const LayerSpec& spec, const LayerCall& call, const RunOptions& options)
      : spec_(spec),
        layout_(spec.layout),
        call_(call),
        options_(options),
        loop_(options.instruction_set->main_loop(layout_.atom.packing)),
        pairs_per_staged_token_(may_stage_each_pair(spec) && !call.has_quantized_tokens() ? 1 : call.top_k),
        workspace_(divide_workspace(call.workspace, spec, {call.num_tokens, call.top_k})),
        tiles_(route(layout_, call, workspace_.sorted_pairs, workspace_.tiles)) {}

  void run() const {
    if (loop_.enter != nullptr) loop_.enter();
    stage_tokens();
    if (layout_.is_linear()) {
      linear();
    } else {
      fc1();
      stage_intermediate();
      fc2();
      sum();
    }
    if (loop_.leave != nullptr) loop_.leave();
  }

 private:
  void stage_tokens() const {
#pragma omp for schedule(static)
    for (int pair = 0; pair < num_pairs(); pair += pairs_per_staged_token_) {
      // Where a token's slots share a row, all experts have the same stored scale.
      const std::optional<int> expert_idx = pairs_per_staged_token_ == 1 ? expert_of_pair(pair) : 0;
      if (!expert_idx) continue;
      const float stored_scale = matrix(layout_.fc1, *expert_idx).scales().input;
      stage_token(spec_, loop_, call_, pair / call_.top_k, stored_scale,
                  std::span(staged_token(pair), layout_.fc1.k));
    }
  }

  void linear() const {
    const auto input = [&](int token) { return staged_token(token); };
    const auto place = [&](int token, int row) { return &call_.out.at<uint16_t>(token, row); };
    multiply(layout_.fc1, input, place, [&](const int* tokens, Range rows, std::span<StripSums> results) {
      for (const StripSums& sums : results)
        store_rounded(std::span(sums).first(rows.count), call_.out, *tokens++, rows.first);
    });
  }

  // Rows of the workspace have room for whole strips.
  void fc1() const {
    const bool is_gated = layout_.kind == LayerKind::kGatedExperts;
    const auto input = [&](int pair) { return staged_token(pair); };
    const auto place = [&](int pair, int row) {
      return workspace_.activations[pair] + (is_gated ? row / 2 : row);
    };
    multiply(layout_.fc1, input, place, [&](const int* pairs, Range rows, std::span<StripSums> results) {
      options_.instruction_set->epilogue.activate(spec_.activation, results.data(), std::ssize(results));
      for (const StripSums& sums : results) {
        float* activations = place(*pairs++, rows.first);
        std::memcpy(activations, &sums, sizeof sums / 2);
        if (!is_gated) std::memcpy(activations + kRowPairs, &sums[kRowPairs], sizeof sums / 2);
      }
    });
  }

  // A step of its own, since a block's scale may depend on the whole row.
  void stage_intermediate() const {
#pragma omp for schedule(static)
    for (int pair = 0; pair < num_pairs(); ++pair) {
      const std::optional<int> expert_idx = expert_of_pair(pair);
      if (!expert_idx) continue;
      const float stored_scale = matrix(layout_.fc2, *expert_idx).scales().input;
      stage_activations(spec_, loop_, stored_scale, std::span(workspace_.activations[pair], layout_.fc2.k));
    }
  }

  void fc2() const {
    const auto input = [&](int pair) { return workspace_.activations[pair]; };
    const auto place = [&](int pair, int row) { return workspace_.results[pair] + row; };
    multiply(layout_.fc2, input, place, [&](const int* pairs, Range rows, std::span<StripSums> results) {
      for (const StripSums& sums : results) std::memcpy(place(*pairs++, rows.first), &sums, sizeof sums);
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

  // Multiplies each pair's row input(pair) by its expert's matrix, and gives `finish` a strip's results
  // at a time, for place(pair, row). Tiles differ in size and cores in speed, so threads claim tasks as they
  // go.
  void multiply(const GemmLayout& gemm, const auto& input, const auto& place, const auto& finish) const {
    if (std::ranges::any_of(tiles_, [&](const Tile& tile) { return is_interleaved(tile); }))
      interleave(gemm, input);
    const int num_strips = ceil_div(gemm.num_rows, kStripRows);
    const int num_tiles = static_cast<int>(tiles_.size());
    const int task_strips = strips_per_task(num_tiles * num_strips, options_.num_threads);
    const int tile_tasks = ceil_div(num_strips, task_strips);
#pragma omp for schedule(dynamic)
    for (int task_idx = 0; task_idx < num_tiles * tile_tasks; ++task_idx) {
      const int first_strip = task_idx % tile_tasks * task_strips;
      const int end_strip = std::min(first_strip + task_strips, num_strips);
      run_task(gemm, tiles_[task_idx / tile_tasks], first_strip, end_strip, input, place, finish);
    }
  }

  void interleave(const GemmLayout& gemm, const auto& input) const {
#pragma omp for schedule(dynamic)
    for (const Tile& tile : tiles_) {
      if (!is_interleaved(tile)) continue;
      loop_.interleave(rows_of(tile, input).data(), tile.num_pairs, round_up(gemm.k, kSliceK) / 2,
                       workspace_.interleaved[tile.first_pair]);
    }
  }

  void run_task(const GemmLayout& gemm, const Tile& tile, int first_strip, int end_strip, const auto& input,
                const auto& place, const auto& finish) const {
    const ExpertMatrix weights = matrix(gemm, tile.expert_idx);
    const int* const pairs = workspace_.sorted_pairs + tile.first_pair;
    TileRows rows = rows_of(tile, input);
    if (is_interleaved(tile)) rows[0] = workspace_.interleaved[tile.first_pair];

    alignas(kWorkspaceAlignment) std::array<StripSums, kMaxTileTokens> sums;
    for (int strip_idx = first_strip; strip_idx < end_strip; ++strip_idx) {
      const Strip strip = weights.strip(strip_idx);
      // Each pair's results go to a line of their own. Stores wait in order, so their misses would add up.
      for (int idx = 0; idx < tile.num_pairs; ++idx)
        __builtin_prefetch(place(pairs[idx], strip_idx * kStripRows), /*rw=*/0, /*locality=*/2);
      loop_.multiply_strip(
          {.strip = strip, .num_tokens = tile.num_pairs, .tokens = rows.data(), .sums = sums.data()});
      options_.instruction_set->epilogue.scale(weights.factors(strip_idx), sums.data(), tile.num_pairs);
      finish(pairs, Range{strip_idx * kStripRows, strip.num_rows}, std::span(sums).first(tile.num_pairs));
    }
  }

  using TileRows = std::array<const float*, kMaxTileTokens>;
  [[nodiscard]] TileRows rows_of(const Tile& tile, const auto& input) const {
    TileRows rows;
    std::ranges::transform(std::span(workspace_.sorted_pairs + tile.first_pair, tile.num_pairs), rows.begin(),
                           input);
    return rows;
  }
  [[nodiscard]] bool is_interleaved(const Tile& tile) const {
    return loop_.interleave != nullptr && tile.num_pairs > 1;
  }

  void sum_columns(int token, int first_column, int num_columns) const {
    std::array<float, kSumColumns> sums{};
    for (int idx = 0; call_.shared_results.data != nullptr && idx < num_columns; ++idx) {
      sums[idx] = value_at(call_.topk_weights, token, call_.top_k) *
                  value_at(call_.shared_results, token, first_column + idx);
    }
    for (int slot = 0; slot < call_.top_k; ++slot) {
      if (!expert_of(layout_, call_, token, slot)) continue;
      const float weight = call_.topk_weights.data != nullptr ? value_at(call_.topk_weights, token, slot) : 1;
      const float* result = workspace_.results[token * call_.top_k + slot] + first_column;
      for (int idx = 0; idx < num_columns; ++idx) sums[idx] += weight * result[idx];
    }
    store_rounded(std::span(sums).first(num_columns), call_.out, token, first_column);
  }

  [[nodiscard]] int num_pairs() const { return call_.num_tokens * call_.top_k; }
  [[nodiscard]] std::optional<int> expert_of_pair(int pair) const {
    return expert_of(layout_, call_, pair / call_.top_k, pair % call_.top_k);
  }
  [[nodiscard]] float* staged_token(int pair) const {
    return workspace_.tokens[pair / pairs_per_staged_token_];
  }
  [[nodiscard]] ExpertMatrix matrix(const GemmLayout& gemm, int expert_idx) const {
    return {layout_, gemm, call_, expert_idx};
  }

  const LayerSpec& spec_;
  const ExpertLayout& layout_;
  const LayerCall call_;
  const RunOptions& options_;
  const MainLoop& loop_;
  const int pairs_per_staged_token_;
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

Plan plan(const LayerSpec& spec, Batch batch, const DeviceSpec& device) {
  const int64_t expert_tokens = ceil_div(batch.num_tokens * batch.top_k, spec.layout.num_experts);
  return {.engine = Engine::kCpu,
          .tile = {.weight_rows = kStripRows,
                   .tokens = static_cast<int>(std::clamp<int64_t>(expert_tokens, 1, kMaxTileTokens)),
                   .k = kSliceK},
          .stages = 1,
          .num_blocks = device.num_sms,
          .workspace_bytes = workspace_bytes(spec, batch)};
}

void run_layer(const LayerSpec& spec, const LayerCall& call, const RunOptions& options) {
  const int max_tokens = chunk_tokens(spec, {call.num_tokens, call.top_k});
  for (int64_t first_token = 0; first_token < call.num_tokens; first_token += max_tokens) {
    const int num_tokens = static_cast<int>(std::min<int64_t>(max_tokens, call.num_tokens - first_token));
    const Chunk chunk(spec, slice_tokens(call, first_token, num_tokens), options);
#pragma omp parallel num_threads(options.num_threads)
    chunk.run();
  }
}

}  // namespace moesaic::cpu
