#include "cpu/workspace.h"

#include <algorithm>

namespace moesaic::cpu {
namespace {

// Each chunk decodes the weights anew. At Qwen3-30B's shape, this gives an expert 170 tokens of it.
constexpr int64_t kBudgetBytes = int64_t{256} << 20;

int64_t padded_k(const GemmLayout& gemm) { return int64_t{gemm.num_atoms} * kAtomK; }

int64_t token_bytes(const ExpertLayout& layout, int64_t top_k) {
  const int64_t floats = padded_k(layout.fc1) + top_k * (padded_k(layout.fc2) + layout.hidden);
  return floats * sizeof(float) + top_k * (sizeof(int) + sizeof(Tile));
}

}  // namespace

int64_t workspace_bytes(const ExpertLayout& layout, Batch batch) {
  const int64_t bytes = token_bytes(layout, batch.top_k);
  return batch.num_tokens <= kBudgetBytes / bytes ? batch.num_tokens * bytes : std::max(kBudgetBytes, bytes);
}

int chunk_tokens(const ExpertLayout& layout, Batch batch) {
  const int64_t capacity = workspace_bytes(layout, batch) / token_bytes(layout, batch.top_k);
  return static_cast<int>(ceil_div(batch.num_tokens, ceil_div(batch.num_tokens, capacity)));
}

Workspace divide_workspace(std::byte* memory, const ExpertLayout& layout, Batch chunk) {
  const int64_t num_pairs = chunk.num_tokens * chunk.top_k;
  const FloatRows tokens{reinterpret_cast<float*>(memory), padded_k(layout.fc1)};
  const FloatRows activations{tokens[chunk.num_tokens], padded_k(layout.fc2)};
  const FloatRows results{activations[num_pairs], layout.hidden};
  auto* sorted_pairs = reinterpret_cast<int*>(results[num_pairs]);
  return {tokens, activations, results, sorted_pairs, reinterpret_cast<Tile*>(sorted_pairs + num_pairs)};
}

}  // namespace moesaic::cpu
