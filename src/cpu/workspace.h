// The scratch memory of a call, which takes its tokens a chunk at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/routing.h"
#include "format/layout.h"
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
  FloatRows tokens;       // [token][H], in staged order.
  FloatRows activations;  // [pair][I], in staged order.
  FloatRows results;      // [pair][H], before the routing weight.
  int* sorted_pairs;      // One for each pair.
  Tile* tiles;            // Likewise, since no tile is empty.
};

int64_t workspace_bytes(const ExpertLayout& layout, Batch batch);

// How many of the batch's tokens that workspace holds at once.
int chunk_tokens(const ExpertLayout& layout, Batch batch);

Workspace divide_workspace(std::byte* memory, const ExpertLayout& layout, Batch chunk);

}  // namespace moesaic::cpu
