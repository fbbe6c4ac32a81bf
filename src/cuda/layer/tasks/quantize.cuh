// Makes a GEMM's input from x, whenever that cannot be gathered as it is, or from FC1's FP32 results. The
// quantize tasks do so once for all tiles. In a small batch, each tile does so for itself instead.
//
// A warp takes an item at a time: some segments of a row, or the whole row if one scale spans it.
#pragma once

#include <algorithm>

#include "common/integers.h"
#include "cuda/layer/rows/conversion.cuh"
#include "cuda/layer/rows/operand_rows.cuh"
#include "cuda/layer/rows/rounding.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/layer/tasks/sort.cuh"
#include "format/block_scale.h"

namespace moesaic::gpu {

// Calls visit(a function that makes an item, whether its source is plain). The general code is a chain of
// branches, each of which waits for its instructions. So the usual FP8 cases get copies in which the types
// and formats are constants. Single segments share one short copy, which FC2 then finds in the cache.
template <class Weights, Operand kOperand, class Visitor>
__device__ __forceinline__ void with_maker(const Conversion<kOperand>& conversion, bool has_single_segments,
                                           Visitor visit) {
  if constexpr (kOperand == Operand::kE4m3) {
    const SourceRows& source = conversion.source;
    const auto by_blocks = [&](const Conversion<kOperand>& known,
                               bool is_plain) __attribute__((always_inline)) {
      visit([&](const InputItem& item) __attribute__((always_inline)) { make_by_blocks(known, item); },
            is_plain);
    };
    const auto visit_if = [&](DType dtype, InputFormat format) __attribute__((always_inline)) {
      if (source.values.dtype != dtype || conversion.format != format || !source.is_in_vectors) return false;
      by_blocks({{{source.values.data, source.values.row_stride, 1, dtype}, {}, true},
                 format,
                 conversion.k,
                 conversion.to},
                true);
      return true;
    };
    if (!has_single_segments || conversion.format == InputFormat::kFp8Channel) {
      if (!visit_if(DType::kBf16, InputFormat::kFp8Block) &&
          !visit_if(DType::kFp32, InputFormat::kFp8Block) &&
          !visit_if(DType::kBf16, InputFormat::kFp8Channel) &&
          !visit_if(DType::kFp32, InputFormat::kFp8Channel))
        by_blocks(conversion, false);
      return;
    }
  }
  visit([&](const InputItem& item)
            __attribute__((always_inline)) { make_by_segments<Weights>(conversion, item); },
        false);
}

template <class Weights>
__device__ bool makes_input(const LayerParams& params, TaskKind kind) {
  if (is_tile(kind)) return takes_rounded_inputs(Weights::kPacking) && params.plan.rounds_in_tiles;
  return kind == TaskKind::kQuantizeInput || kind == TaskKind::kQuantizeHidden;
}

template <class Weights, Operand kOperand, class Wait, BlockShape kShape>
__device__ __forceinline__ void make_input(const LayerParams& params, SharedState<kShape>& shared,
                                           const Task& task, TaskKind kind, Wait wait_until_ready) {
  constexpr bool kRounds = takes_rounded_inputs(Weights::kPacking);
  const bool is_own = kRounds && is_tile(kind);
  const bool is_x = !kRounds || kind == TaskKind::kQuantizeInput || kind == TaskKind::kFc1;
  const bool is_routed = is_x && (is_own ? !params.spec.layout.is_linear() : params.plan.quantizes_each_row);
  const Gemm& gemm = params.gemms[is_x ? 0 : 1];
  const auto to = is_own ? tile_operands<kOperand>(shared, task)
                         : workspace_operands<kOperand>(gemm.input, task.rows.first);
  const int row_items = is_x ? params.plan.row_items.input : params.plan.row_items.hidden;
  const Span items = is_own ? Span{0, task.rows.count * row_items} : task.span;
  const int end_column = gemm.layout.num_atoms * atom_shape(Weights::kPacking).k;
  const int item_columns =
      quotient(ceil_div(end_column, kSegmentColumns) + row_items - 1, row_items) * kSegmentColumns;

  const Conversion<kOperand> conversion{params.sources[is_x ? 0 : 1], input_format_of<Weights>(params.spec),
                                        gemm.layout.k, to};
  const int first_row = task.rows.first, first_token = is_x ? task.chunk.first : 0;
  const int rows_ahead = quotient(2 * kShape.math_warps + row_items - 1, row_items);

  if (is_own) MathBarrier<kShape>::sync();  // A slower warp may still be reading the last tile's tokens.
  wait_until_ready();
  const bool has_single_segments = is_own && item_columns == kSegmentColumns;
  with_maker<Weights>(
      conversion, has_single_segments, [&](auto make_item, bool is_plain) __attribute__((always_inline)) {
#pragma unroll 1
        for (int item_idx = items.first + ptx::warp_idx(); item_idx < items.end();
             item_idx += kShape.math_warps) {
          const int item_row = quotient(item_idx, row_items), row = first_row + item_row;
          const int first_column = (item_idx - item_row * row_items) * item_columns;
          float stored_scale = 1;
          if (has_stored_scale(conversion.format)) {
            const int expert_idx = is_routed && !is_own ? expert_of_row(shared, row) : task.expert_idx;
            stored_scale =
                reinterpret_cast<const GemmScales*>(params.expert(expert_idx) + gemm.layout.scales_offset)
                    ->input;
          }
          const bool looks_ahead = is_plain && !is_routed && item_idx + rows_ahead * row_items < items.end();
          make_item(
              {.source_row = first_token + (is_routed ? routes_of(params, shared).token_of_row[row] : row),
               .row = item_row,
               .first_column = first_column,
               .end_column = std::min(first_column + item_columns, end_column),
               .stored_scale = stored_scale,
               .rows_ahead = looks_ahead ? rows_ahead : 0});
        }
      });
  if (!is_own) return;
  ptx::fence_async_proxy();
  MathBarrier<kShape>::sync();
}

}  // namespace moesaic::gpu
