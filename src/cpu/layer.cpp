// A call takes its tokens in chunks, and a chunk goes through these steps:
//
//   route   sorts the (token, slot) pairs into tiles of one expert each
//   stage   x -> the input format's values, as FP32, in the order that the packed weights have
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
#include <optional>
#include <span>
#include <string>

#include "cpu/activation.h"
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
        pairs_per_staged_token_(may_stage_each_pair(spec) && !call.has_quantized_tokens() ? 1 : call.top_k),
        workspace_(divide_workspace(call.workspace, spec, {call.num_tokens, call.top_k})),
        tiles_(route(layout_, call, workspace_.sorted_pairs, workspace_.tiles)) {}

  void run() const {
    stage_tokens();
    if (layout_.is_linear()) return linear();
    fc1();
    stage_intermediate();
    fc2();
    sum();
  }

 private:
  void stage_tokens() const {
#pragma omp for schedule(static)
    for (int pair = 0; pair < num_pairs(); pair += pairs_per_staged_token_) {
      // Where a token's slots share a row, all experts have the same stored scale.
      const std::optional<int> expert_idx = pairs_per_staged_token_ == 1 ? expert_of_pair(pair) : 0;
      if (!expert_idx) continue;
      const float stored_scale = matrix(layout_.fc1, *expert_idx).scales().input;
      stage_token(spec_, call_, pair / call_.top_k, stored_scale,
                  std::span(staged_token(pair), layout_.fc1.k));
    }
  }

  void linear() const {
    const auto input = [&](int token) { return staged_token(token); };
    multiply(layout_.fc1, input, [&](int token, int first_row, std::span<const float> results) {
      store_rounded(results, call_.out, token, first_row);
    });
  }

  void fc1() const {
    const auto input = [&](int pair) { return staged_token(pair); };
    multiply(layout_.fc1, input, [&](int pair, int first_row, std::span<const float> results) {
      if (layout_.kind == LayerKind::kGatedExperts) {
        float* activation = workspace_.activations[pair] + first_row / 2;
        for (size_t row = 0; row < results.size(); row += 2) {
          *activation++ = activate_gated(spec_.activation, results[row], results[row + 1]);
        }
      } else {
        float* activation = workspace_.activations[pair] + first_row;
        for (const float up : results) *activation++ = activate_ungated(spec_.activation, up);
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
      stage_activations(spec_, stored_scale, std::span(workspace_.activations[pair], layout_.fc2.k));
    }
  }

  void fc2() const {
    const auto input = [&](int pair) { return workspace_.activations[pair]; };
    multiply(layout_.fc2, input, [&](int pair, int first_row, std::span<const float> results) {
      std::ranges::copy(results, workspace_.results[pair] + first_row);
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
  // at a time. Tiles differ in size and cores in speed, so threads claim tasks as they go.
  void multiply(const GemmLayout& gemm, const auto& input, const auto& finish) const {
    const int num_strips = ceil_div(gemm.num_rows, kStripRows);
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
    const ExpertMatrix weights = matrix(gemm, tile.expert_idx);
    const int* pairs = workspace_.sorted_pairs + tile.first_pair;
    std::array<const float*, kMaxTileTokens> rows;
    std::transform(pairs, pairs + tile.num_pairs, rows.begin(), input);

    std::array<StripSums, kMaxTileTokens> sums;
    for (int strip_idx = first_strip; strip_idx < end_strip; ++strip_idx) {
      const Strip strip = weights.strip(strip_idx);
      options_.instruction_set->multiply_strip(
          {.strip = strip, .num_tokens = tile.num_pairs, .tokens = rows.data(), .sums = sums.data()});
      weights.scale_and_add_biases(strip_idx, std::span(sums).first(tile.num_pairs));
      for (int idx = 0; idx < tile.num_pairs; ++idx) {
        finish(pairs[idx], strip_idx * kStripRows, std::span(sums[idx]).first(strip.num_rows));
      }
    }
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
