#include "plan/workspace.h"

#include <algorithm>

#include "common/integers.h"
#include "plan/task.h"

namespace moesaic {
namespace {

constexpr int kFloatBytes = sizeof(float), k16BitBytes = 2;

// `split_bytes` is for a linear layer's parts of K.
WorkspaceLayout lay_out(const LayerSpec& spec, Batch chunk, int64_t split_bytes) {
  const ExpertLayout& layout = spec.layout;
  const int64_t num_pairs = chunk.num_tokens * chunk.top_k;
  WorkspaceLayout workspace;
  const auto take = [&](int64_t bytes) {
    const int64_t offset = workspace.bytes;
    workspace.bytes += round_up(bytes, kWorkspaceAlignment);
    return static_cast<int>(offset);
  };
  const auto buffer = [&](int64_t num_rows, int width, int element_bytes) {
    const int row_bytes = round_up(width, kFp8AtomK) * element_bytes;
    return Buffer{take(num_rows * row_bytes), row_bytes};
  };
  const auto operands = [&](int64_t num_rows, int k) {
    if (traits_of(layout.atom.packing).operand != Operand::kE4m3) {
      // Codes take at most half of a 16-bit row, and their scales follow. So the size is the same for every
      // engine.
      const Buffer rows = buffer(num_rows, k, k16BitBytes);
      return OperandBuffers{rows, {rows.offset + rows.row_bytes / 2, rows.row_bytes}};
    }
    const int scale_bytes = ceil_div(k, kFp8AtomK) * kFloatBytes;
    return OperandBuffers{buffer(num_rows, k, 1), {take(num_rows * scale_bytes), scale_bytes}};
  };

  workspace.input = operands(quantizes_each_row(spec) ? num_pairs : chunk.num_tokens, layout.hidden);
  if (layout.is_linear()) {
    workspace.partials = {take(split_bytes), layout.fc1.num_strips * kStripRows * kFloatBytes};
    return workspace;
  }
  workspace.row_tile_counters =
      take((layout.num_experts + num_pairs / kFewestMaxTokens) * int64_t{sizeof(int)});
  workspace.token_of_row = take(num_pairs * k16BitBytes);
  workspace.row_of_pair = take(num_pairs * k16BitBytes);
  if (spec.input_format != InputFormat::kNone) {
    workspace.activations = buffer(num_pairs, layout.intermediate, kFloatBytes);
  }
  workspace.intermediate = operands(num_pairs, layout.intermediate);
  workspace.partials = buffer(num_pairs, layout.hidden, k16BitBytes);
  return workspace;
}

}  // namespace

int64_t max_chunk_tokens(const LayerSpec& spec, int64_t top_k) {
  constexpr int64_t kFixedBytes = int64_t{32} << 20;  // More than the parts of K take on any GPU.
  constexpr int64_t kSampleTokens = 16;
  const int64_t token_bytes = ceil_div(lay_out(spec, {kSampleTokens, top_k}, 0).bytes, kSampleTokens);
  const int64_t token_items =
      ceil_div(spec.layout.hidden, kSegmentColumns) * (quantizes_each_row(spec) ? top_k : 1);
  return std::min({kMaxChunkPairs / top_k, (kMaxWorkspaceBytes - kFixedBytes) / token_bytes,
                   kMaxQuotientValue / token_items});
}

WorkspaceLayout lay_out_workspace(const LayerSpec& spec, Batch chunk, int num_blocks) {
  // K is split only as far as there is a block for each part of each tile, and only if there are two.
  const int num_strips = spec.layout.fc1.num_strips;
  const bool may_split = 2 * ceil_div(num_strips, kMaxTileStrips) <= num_blocks;
  const int64_t tile_sums = int64_t{std::min(num_strips, kMaxTileStrips)} * kStripRows *
                            std::min<int64_t>(chunk.num_tokens, kFullTileTokens);
  return lay_out(spec, chunk, may_split ? num_blocks * tile_sums * kFloatBytes : 0);
}

int64_t workspace_bytes(const LayerSpec& spec, Batch batch, int num_blocks) {
  return lay_out_workspace(
             spec, {std::min(batch.num_tokens, max_chunk_tokens(spec, batch.top_k)), batch.top_k}, num_blocks)
      .bytes;
}

}  // namespace moesaic
