// The GPU's workspace: what it holds for one chunk of tokens, and so how long a chunk may be.
#pragma once

#include <cstdint>

#include "common/call.h"
#include "moesaic/plan.h"

namespace moesaic {

constexpr int kMaxChunkPairs = 65535;                              // Rows and tokens are numbered in 16 bits.
constexpr int64_t kMaxWorkspaceBytes = (int64_t{1} << 30) - 4096;  // Leaves room to align it.

// A matrix in the workspace. Its rows are padded to whole atoms of the widest kind.
struct Buffer {
  int offset = 0;
  int row_bytes = 0;
};

// The input of a GEMM, in its operand type.
struct OperandBuffers {
  Buffer values;
  Buffer scales;  // A word for each atom, unless the operand has 16 bits.
};

struct WorkspaceLayout {
  int row_tile_counters = 0;      // int [row tile]
  int token_of_row = 0;           // uint16 [row]
  int row_of_pair = 0;            // uint16 [token][slot]
  OperandBuffers input{};         // x, by token or by row.
  Buffer activations{};           // FP32 [row][I], if they are yet to be rounded.
  OperandBuffers intermediate{};  // [row][I]
  Buffer partials{};              // BF16 [row][H], or for a linear layer FP32 [token][part of K][N].
  int64_t bytes = 0;
};

// Each row has its own rounding of x, where experts have their own scales for it.
constexpr bool quantizes_each_row(const LayerSpec& spec) { return spec.has_expert_input_scales; }

int64_t max_chunk_tokens(const LayerSpec& spec, int64_t top_k);

// It does not shrink as `chunk` grows.
WorkspaceLayout lay_out_workspace(const LayerSpec& spec, Batch chunk, int num_blocks);

// For a whole batch, which may be several chunks.
int64_t workspace_bytes(const LayerSpec& spec, Batch batch, int num_blocks);

}  // namespace moesaic
