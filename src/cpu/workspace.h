// The scratch memory of a call, which takes its tokens a chunk at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/call.h"
#include "cpu/routing.h"
#include "format/block_scale.h"
#include "moesaic/plan.h"

namespace moesaic::cpu {

// Rows of FP32, each on its own cache lines.
struct FloatRows {
  float* data;
  int64_t width;

  float* operator[](int64_t row) const { return data + row * width; }
};

// A pair is a (token, slot) of the chunk, numbered token * top_k + slot.
struct Workspace {
  FloatRows tokens;       // [token or pair][H], in staged order.
  FloatRows activations;  // [pair][I], in natural and then in staged order. A linear layer has none.
  FloatRows results;      // [pair][H], before the routing weight. Nor these.
  FloatRows interleaved;  // For AMX: a tile's rows start at its first sorted pair.
  int* sorted_pairs;      // One for each pair.
  Tile* tiles;            // Likewise, since no tile is empty.
};

// Experts with their own stored scales each round a token in their own way, so every pair needs a copy.
constexpr bool may_stage_each_pair(const LayerSpec& spec) {
  return spec.has_expert_input_scales && has_stored_scale(spec.input_format);
}

int64_t workspace_bytes(const LayerSpec& spec, Batch batch);

// How many of the batch's tokens that workspace holds at once.
int chunk_tokens(const LayerSpec& spec, Batch batch);

Workspace divide_workspace(std::byte* memory, const LayerSpec& spec, Batch chunk);

}  // namespace moesaic::cpu
