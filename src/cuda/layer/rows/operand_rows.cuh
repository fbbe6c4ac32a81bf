// Stores a GEMM's input in its operand type. 16-bit operands hold code x scale. The others hold the codes,
// with a word of scales for each atom beside them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/layer/rows/columns.cuh"
#include "cuda/layer/rows/rounding.cuh"
#include "cuda/layer/shared_state.cuh"
#include "cuda/ptx/block_scaled.cuh"
#include "format/block_scale.h"

namespace moesaic::gpu {

// In the workspace, or in the side buffer as a stage would hold them.
template <Operand kOperand>
struct OperandRows {
  static constexpr int kTokenBytes = token_bytes(kOperand);

  Rows values, scales;               // Of the first atom.
  int atom_bytes, scale_atom_bytes;  // From one atom to the next.
  bool is_as_stage;

  [[nodiscard]] __device__ std::byte* value(int row, unsigned offset) const {
    const int swizzle = is_as_stage ? swizzled_offset(row, 0, kTokenBytes) & (kTokenBytes - 1) : 0;
    return values.row(row) + (offset / kTokenBytes * atom_bytes + (offset % kTokenBytes ^ swizzle));
  }
  [[nodiscard]] __device__ std::byte* scale(int row, unsigned atom_idx) const {
    return scales.row(is_as_stage ? scale_slot(kOperand, row) : row) + atom_idx * scale_atom_bytes;
  }
};

template <Operand kOperand>
__device__ OperandRows<kOperand> workspace_operands(const GemmInput& input, int first_row) {
  return {.values = {input.values.row(first_row), input.values.row_bytes},
          .scales = {input.scales.row(first_row), input.scales.row_bytes},
          .atom_bytes = token_bytes(kOperand),
          .scale_atom_bytes = sizeof(float),
          .is_as_stage = false};
}

template <Operand kOperand, BlockShape kShape>
__device__ OperandRows<kOperand> tile_operands(SharedState<kShape>& shared, const Task& tile) {
  const StageShape shape = tile.stage;
  return {
      .values = {shared.side_buffer(), token_bytes(kOperand)},
      .scales = {shared.side_buffer() + tile.atoms.count * shape.token_atom_bytes(kOperand), sizeof(float)},
      .atom_bytes = shape.token_atom_bytes(kOperand),
      .scale_atom_bytes = shape.scale_atom_bytes(kOperand),
      .is_as_stage = true};
}

// A lane's columns. Aligned, so that they are a single store.
template <int kNumWords>
struct alignas(4 * kNumWords) OperandWords : std::array<uint32_t, kNumWords> {};
// nvcc 12.8 casts only to a type that is already instantiated.
static_assert(sizeof(OperandWords<2>) == sizeof(uint2) && sizeof(OperandWords<4>) == sizeof(uint4));

template <Operand kOperand>
__device__ OperandWords<bits_of(kOperand) / 4> encode(LaneColumns values, float scale) {
  if constexpr (bits_of(kOperand) == 16) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) values[i] *= scale;
    return __builtin_bit_cast(OperandWords<4>, round_columns(values, kOperand == Operand::kFp16));
  } else if constexpr (bits_of(kOperand) == 8) {
    return __builtin_bit_cast(OperandWords<2>, fp8_codes(values));
  } else {
    // The MMA reads no sign in a scale. Only tokens that arrive quantised can have one.
    return {{ptx::fp4_codes(values) ^ (kOperand == Operand::kNvfp4 && scale < 0 ? 0x88888888 : 0)}};
  }
}

// Lane i's word j changes places with lane j's word i, in each run of kNumWords lanes.
template <int kNumWords>
__device__ void transpose_words(OperandWords<kNumWords>& words, unsigned lane) {
#pragma unroll
  for (int distance = 1; distance < kNumWords; distance *= 2) {
    const bool is_upper = (lane & distance) != 0;
#pragma unroll
    for (int low = 0; low < kNumWords; ++low) {
      if ((low & distance) != 0) continue;
      const uint32_t other =
          __shfl_xor_sync(ptx::kAllLanes, is_upper ? words[low] : words[low + distance], distance);
      words[low] = is_upper ? other : words[low];
      words[low + distance] = is_upper ? words[low + distance] : other;
    }
  }
}

// The whole warp calls this. `values` have been divided by the scale, and rounded to codes too if the operand
// has 16 bits. Beside weights laid out for the block-scaled MMAs, they go where dealt_column() says.
template <Packing kPacking, Operand kOperand>
__device__ void store_operand(const OperandRows<kOperand>& to, int row, unsigned column, bool is_stored,
                              const LaneColumns& values, float scale) {
  constexpr int kNumWords = bits_of(kOperand) / 4, kWordColumns = kLaneColumns / kNumWords;
  constexpr bool kIsDealt = is_block_scaled(kPacking);
  LaneColumns ordered = values;
#pragma unroll
  for (int i = 0; kIsDealt && i < kLaneColumns; ++i)
    ordered[i % kNumWords * kWordColumns + i / kNumWords] = values[i];
  OperandWords<kNumWords> words = encode<kOperand>(ordered, scale);
  unsigned place = column / kLaneColumns;
  if constexpr (kIsDealt) transpose_words(words, place);
  if constexpr (kIsDealt && kNumWords == 2) place = (place & ~3) | (place & 1) << 1 | (place >> 1 & 1);
  if (!is_stored) return;
  *reinterpret_cast<OperandWords<kNumWords>*>(to.value(row, place * sizeof(words))) = words;

  if constexpr (kOperand == Operand::kE4m3) {
    if (column % kFp8AtomK == 0) *reinterpret_cast<float*>(to.scale(row, column / kFp8AtomK)) = scale;
  } else if constexpr (has_scale_bytes(kOperand)) {
    constexpr int kBlock =
        block_size(kOperand == Operand::kNvfp4 ? InputFormat::kNvfp4 : InputFormat::kMxfp8);
    const std::byte byte = scale_byte(kOperand == Operand::kNvfp4, scale);
    std::byte* word = to.scale(row, column / kAtomK);
    if (column % kBlock == 0) word[column % kAtomK / kBlock] = byte;
    // The MMA ignores the rest of the word, but it is copied too.
    if (kOperand != Operand::kNvfp4 && column % kAtomK == 0) reinterpret_cast<uint16_t*>(word)[1] = 0;
  }
}

}  // namespace moesaic::gpu
