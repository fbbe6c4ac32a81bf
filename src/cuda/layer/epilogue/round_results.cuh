// A strip engine's FC1 tile rounds its own gated results for FC2. A scale's block spans several warps'
// strips, so the results meet in the side buffer, and never go to global memory in FP32.
#pragma once

#include "cuda/layer/epilogue/activation.cuh"
#include "cuda/layer/rows/operand_rows.cuh"
#include "cuda/layer/rows/rounding.cuh"
#include "cuda/layer/shared_state.cuh"

namespace moesaic::gpu {

constexpr int kStripResults = kStripRows / 2;

template <size_t kOctets, BlockShape kShape>
__device__ void keep_results(SharedState<kShape>& shared, int strip_idx, int first_row, int num_rows,
                             const LaneResults<kOctets>& results) {
  const int lane = ptx::lane_idx();
  int row = first_row + lane % 4 * 2;
  float* to = reinterpret_cast<float*>(shared.side_buffer()) + row * kResultRowFloats +
              strip_idx * kStripResults + lane / 4;
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet, row += kOctetTokens, to += kOctetTokens * kResultRowFloats) {
    if (row < num_rows) to[0] = results[octet].x, to[kResultRowFloats] = results[octet].y;
  }
}

// For all the math warps. Each half of a warp takes a row, and a lane one strip's results.
template <class Weights, Operand kOperand, BlockShape kShape>
__device__ void round_results(const LayerParams& params, SharedState<kShape>& shared, const TaskSlot& slot) {
  static_assert(kStripResults == kLaneColumns && 2 * kMaxTileStrips == kWarpLanes);
  const Task& task = slot.task;
  const Gemm& next = params.gemms[1];
  const auto to = workspace_operands<kOperand>(next.input, task.rows.first);
  const int lane = ptx::lane_idx(), strip_idx = lane % kMaxTileStrips;
  const int column = (task.span.first + strip_idx) * kStripResults;
  const bool is_in_row = column < next.layout.num_atoms * atom_k(kOperand);
  MathBarrier<kShape>::sync();
#pragma unroll 1
  for (int first_row = 2 * ptx::warp_idx(); first_row < task.rows.count; first_row += 2 * kShape.math_warps) {
    const int row = first_row + lane / kMaxTileStrips;
    const auto* from =
        reinterpret_cast<const float4*>(shared.side_buffer()) + row * (kResultRowFloats / 4) + 2 * strip_idx;
    const bool has_row = row < task.rows.count, has_results = has_row && strip_idx < task.span.count;
    const float4 low = has_results ? from[0] : float4{}, high = has_results ? from[1] : float4{};
    LaneColumns values{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    const float scale =
        round_segment<kOperand>(input_format_of<Weights>(params.spec), values, 0, slot.scales[1].input);
    store_operand<Weights::kPacking>(to, row, column, has_row && is_in_row, values, scale);
  }
}

}  // namespace moesaic::gpu
