#include "cpu/workspace.h"

#include <algorithm>

#include "cpu/strip.h"

namespace moesaic::cpu {
namespace {

// Each chunk decodes the weights anew. At Qwen3-30B's shape, this gives an expert 128 tokens of it.
constexpr int64_t kBudgetBytes = int64_t{256} << 20;

int64_t padded_k(const GemmLayout& gemm) { return round_up(gemm.k, kSliceK); }
int64_t padded_rows(const GemmLayout& gemm) { return round_up(gemm.num_rows, kStripRows); }
int64_t token_copies(const LayerSpec& spec, int64_t top_k) { return may_stage_each_pair(spec) ? top_k : 1; }

// BF16 numbers, and the cache line that interleaving may overwrite.
int64_t interleaved_width(const ExpertLayout& layout) {
  if (!has_bf16_codes(layout.atom.packing)) return 0;
  return std::max(padded_k(layout.fc1), padded_k(layout.fc2)) / 2 + kSliceWords;
}

int64_t token_bytes(const LayerSpec& spec, int64_t top_k) {
  const ExpertLayout& layout = spec.layout;
  const int64_t floats = token_copies(spec, top_k) * padded_k(layout.fc1) +
                         top_k * (padded_k(layout.fc2) + padded_rows(layout.fc2) + interleaved_width(layout));
  return floats * sizeof(float) + top_k * (sizeof(int) + sizeof(Tile));
}

}  // namespace

int64_t workspace_bytes(const LayerSpec& spec, Batch batch) {
  const int64_t bytes = token_bytes(spec, batch.top_k);
  return batch.num_tokens <= kBudgetBytes / bytes ? batch.num_tokens * bytes : std::max(kBudgetBytes, bytes);
}

int chunk_tokens(const LayerSpec& spec, Batch batch) {
  const int64_t capacity = workspace_bytes(spec, batch) / token_bytes(spec, batch.top_k);
  return static_cast<int>(ceil_div(batch.num_tokens, ceil_div(batch.num_tokens, capacity)));
}

Workspace divide_workspace(std::byte* memory, const LayerSpec& spec, Batch chunk) {
  const ExpertLayout& layout = spec.layout;
  const int64_t num_pairs = chunk.num_tokens * chunk.top_k;
  const FloatRows tokens{reinterpret_cast<float*>(memory), padded_k(layout.fc1)};
  const FloatRows activations{tokens[chunk.num_tokens * token_copies(spec, chunk.top_k)],
                              padded_k(layout.fc2)};
  const FloatRows results{activations[num_pairs], padded_rows(layout.fc2)};
  const FloatRows interleaved{results[num_pairs], interleaved_width(layout)};
  auto* sorted_pairs = reinterpret_cast<int*>(interleaved[num_pairs]);
  return {tokens,      activations,  results,
          interleaved, sorted_pairs, reinterpret_cast<Tile*>(sorted_pairs + num_pairs)};
}

}  // namespace moesaic::cpu
