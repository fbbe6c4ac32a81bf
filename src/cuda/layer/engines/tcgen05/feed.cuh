// Feeding: weights and scales go from a stage, through registers, to a buffer in tensor memory.
//
// A strip's fragments are stored as mma.sync would take them, so lanes g and g + 8 get its rows 2g and 2g
// + 1.
#pragma once

#include <bit>
#include <cstdint>

#include "cuda/layer/engines/lane_weights.cuh"
#include "cuda/layer/engines/tcgen05/queues.cuh"

namespace moesaic::gpu::tensor {

template <class Weights>
__device__ const typename Weights::Atom& atom_in(const StageParts<Weights>& stage, const Tile& tile,
                                                 int strip_idx, int atom_idx) {
  return reinterpret_cast<const typename Weights::Atom*>(
      stage.weights)[strip_idx * tile.shape.atoms + atom_idx];
}

template <class Weights>
__device__ __forceinline__ void feed_strip(TensorMemory memory, uint32_t to,
                                           const typename Weights::Atom& atom, int lane) {
  if constexpr (is_block_scaled(Weights::kPacking)) {
    const auto operands = Weights::mma_operands(atom, lane);
#pragma unroll
    for (int step = 0; step < kFormOf<Weights>.steps; ++step)
      memory.store_fragment(to + step * tcgen05::kStepColumns, operands.codes[step]);
  } else {
    const LaneWeights<Weights> weights(atom, lane);
#pragma unroll
    for (int step = 0; step < kAtomSteps; ++step)
      memory.store_fragment(to + step * tcgen05::kStepColumns, weights.fragment(step));
  }
}

// Of a power of two: its UE8M0 byte, once for each step.
__device__ inline uint32_t scale_bytes(float scale) {
  return (__float_as_uint(scale) >> 23 & 255) * 0x01010101;
}

// `line` is the row's place among its strip's lanes.
template <class Weights>
__device__ uint32_t weight_scales(const StageParts<Weights>& stage, const Tile& tile, int strip_idx,
                                  int atom_idx, int line) {
  const int parity = line / (kStripRows / 2);
  if constexpr (is_block_scaled(Weights::kPacking)) {
    return std::bit_cast<typename Weights::RowScaleBits>(
        atom_in(stage, tile, strip_idx, atom_idx).scales[line % (kStripRows / 2) * 2 + parity]);
  } else {
    return scale_bytes((&stage.atom_scales[atom_idx * tile.shape.strips + strip_idx].even)[parity]);
  }
}

template <class Weights>
__device__ uint32_t token_scales(const StageParts<Weights>& stage, const Tile& tile, int token,
                                 int atom_idx) {
  constexpr Operand kOperand = kRules<Weights>.operand;
  const uint32_t word = reinterpret_cast<const uint32_t*>(
      stage.token_scales + atom_idx * tile.shape.scale_atom_bytes(kOperand))[scale_slot(kOperand, token)];
  return has_scale_bytes(kOperand) ? word : scale_bytes(__uint_as_float(word));
}

// A tensor warp's share of one atom: its own quarter's strips, and its own quarter's copy of all the scales.
// Absent strips and tokens get scales of zero, since not every byte is a valid one.
template <class Weights, Form kForm>
__device__ __forceinline__ void feed_quarter(TensorMemory memory, const StageParts<Weights>& stage,
                                             const Tile& tile, int warp_idx, int atom_idx, int buffer_column,
                                             int buffer_atom) {
  constexpr tcgen05::BufferLayout kBuffer(kForm);
  const int lane = ptx::lane_idx(), first_lane = lane_of_strip(warp_idx, 0);
  const auto store_scales = [&](int column, auto word_of_row) {
    Fragment words;
#pragma unroll
    for (int i = 0; i < tcgen05::kScaleColumns; ++i) words[i] = word_of_row(i * kWarpLanes + lane);
    memory.store_lanes(memory.at(first_lane, buffer_column + column), words);
  };
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    if (half * kMmaStrips >= tile.num_strips) break;
    if constexpr (kForm.source == tcgen05::Source::kTensorMemory) {
      const int first_strip = half * kMmaStrips + first_lane / kStripRows;
      if (first_strip < tile.num_strips) {  // Strips come four at a time.
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          feed_strip<Weights>(
              memory,
              memory.at(lane_of_strip(warp_idx, which), buffer_column + kBuffer.weights(buffer_atom, half)),
              atom_in(stage, tile, first_strip + which, atom_idx), lane);
        }
      }
    }
    if constexpr (has_scales(kForm.kind)) {
      store_scales(kBuffer.weight_scales(buffer_atom, half), [&](unsigned row) -> uint32_t {
        const int strip_idx = half * kMmaStrips + row / kStripRows;
        return strip_idx < tile.num_strips ? weight_scales(stage, tile, strip_idx, atom_idx, row % kStripRows)
                                           : 0;
      });
    }
  }
  if constexpr (has_scales(kForm.kind)) {
    store_scales(kBuffer.token_scales(buffer_atom), [&](int token) -> uint32_t {
      return token < tile.num_tokens ? token_scales(stage, tile, token, atom_idx) : 0;
    });
  }
}

// Calls store() once the buffer's last MMAs have ended, and then hands it to the issuer.
template <class Store>
__device__ __forceinline__ void fill_buffer(TensorMemory memory, Queues& queues, const Cursor& place,
                                            Store store) {
  Buffer& buffer = queues.buffers[place.idx()];
  take_over(buffer.consumed, place.previous_parity());
  store();
  memory.wait_for_stores();
  hand_over(buffer.fed);
}

}  // namespace moesaic::gpu::tensor
