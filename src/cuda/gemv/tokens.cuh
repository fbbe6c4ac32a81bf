// Each block holds all of a GEMM's input in shared memory, laid out as a stage of the other kernel would hold
// it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/gemv/shared_state.cuh"
#include "cuda/layer/engines/operands.cuh"
#include "cuda/layer/rows/conversion.cuh"
#include "cuda/ptx/copy.cuh"

namespace moesaic::gpu {

template <Operand kOperand>
__device__ OperandRows<kOperand> input_rows(GemvShared& shared, const GemvGemm& gemm, int num_tokens,
                                            int first_atom) {
  const StageShape shape{.strips = 0, .token_rows = num_tokens, .atoms = 1, .k_split = 1};
  const int atom_bytes = shape.token_atom_bytes(kOperand),
            scale_atom_bytes = shape.scale_atom_bytes(kOperand);
  return {.values = {shared.at(gemm.tokens_offset + first_atom * atom_bytes), token_bytes(kOperand)},
          .scales = {shared.at(gemm.token_scales_offset + first_atom * scale_atom_bytes), sizeof(float)},
          .atom_bytes = atom_bytes,
          .scale_atom_bytes = scale_atom_bytes,
          .is_as_stage = true};
}

// FC1's, from x.
template <class Weights, bool kIsLinear>
__device__ void convert_tokens(const GemvParams& params, GemvShared& shared) {
  constexpr Operand kOperand = kOperandOf<Weights>;
  static_assert(atom_k(kOperand) == atom_shape(Weights::kPacking).k);
  const LayerCall& call = params.call;
  const GemmLayout& matrix = params.matrices[0];
  const int num_tokens = kIsLinear ? call.num_tokens : 1, item_columns = params.plan.item_columns;
  const int end_column = matrix.num_atoms * atom_k(kOperand),
            row_items = quotient(end_column + item_columns - 1, item_columns);
  const Conversion<kOperand> conversion{{call.x, call.x_scales, params.has_tokens_in_vectors},
                                        input_format_of<Weights>(params.spec),
                                        matrix.k,
                                        input_rows<kOperand>(shared, params.plan.gemms[0], num_tokens, 0)};
  const float stored_scale =
      has_stored_scale(conversion.format) ? reinterpret_cast<const GemmScales*>(call.packed)->input : 1;
#pragma unroll 1
  for (int idx = own_warp(); idx < num_tokens * row_items; idx += kGemvWarps) {
    const int token = kIsLinear ? quotient(idx, row_items) : 0,
              first_column = (idx - token * row_items) * item_columns;
    const InputItem item{token,        token, first_column, std::min(first_column + item_columns, end_column),
                         stored_scale, 0};
    if constexpr (kOperand == Operand::kE4m3) {
      if (item_columns != kSegmentColumns || conversion.format == InputFormat::kFp8Channel) {
        make_by_blocks(conversion, item);
        continue;
      }
    }
    make_by_segments<Weights>(conversion, item);
  }
}

// Two neighbouring lanes each read eight activations, four at a time. In this order they share whole sectors.
__device__ inline uint32_t& activation_word(const GemvParams& params, int idx) {
  return params.published->one_token.activations[(idx & ~12) | (idx & 4) << 1 | (idx & 8) >> 1];
}

// FC2's, from the activations that all blocks publish. Returns false if some have not come after so many
// trips.
template <class Weights>
__device__ bool convert_activations(const GemvParams& params, GemvShared& shared, int num_live,
                                    int patience) {
  constexpr Operand kOperand = kOperandOf<Weights>;
  constexpr int kBatch = 2;  // Segments in flight.
  const InputFormat format = input_format_of<Weights>(params.spec);
  const int num_atoms = params.matrices[1].num_atoms, end_column = num_atoms * atom_k(kOperand),
            width = params.plan.slot_activations;
  const int slot_items = ceil_div<unsigned>(end_column, kSegmentColumns), num_items = num_live * slot_items;
#pragma unroll 1
  for (int first = own_warp(); first < num_items; first += kBatch * kGemvWarps) {
    std::array<int, kBatch> live_idx, column;
    std::array<bool, kBatch> has_values;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int idx = first + i * kGemvWarps;
      live_idx[i] = quotient(idx, slot_items),
      column[i] = (idx - live_idx[i] * slot_items) * kSegmentColumns + own_lane() * kLaneColumns;
      has_values[i] = idx < num_items && column[i] < width;
    }
    std::array<std::array<uint4, 2>, kBatch> words{};
    const auto is_late = [&](int i) {
      const auto [x, y, z, w] = words[i / 2][i % 2];
      return has_values[i / 2] && std::min(std::min(x, y), std::min(z, w)) == 0;
    };
#pragma unroll 1
    for (bool has_all = false; !has_all; --patience) {
      if (patience <= 0) return false;
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        ptx::load_relaxed_if(is_late(i),
                             &activation_word(params, live_idx[i / 2] * width + column[i / 2] + i % 2 * 4),
                             words[i / 2][i % 2]);
      }
      has_all = true;
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) has_all &= !is_late(i);
      has_all = __all_sync(ptx::kAllLanes, has_all) != 0;
    }
    ++patience;  // The last trip was not in vain.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kGemvWarps >= num_items) break;
      auto values = __builtin_bit_cast(LaneColumns, words[i]);
      const float scale = format == InputFormat::kNone ? 1 : round_segment<kOperand>(format, values, 0, 1);
      store_operand<Weights::kPacking>(
          input_rows<kOperand>(shared, params.plan.gemms[1], 1, live_idx[i] * num_atoms), 0, column[i],
          column[i] < end_column, values, scale);
    }
  }
  return true;
}

}  // namespace moesaic::gpu
