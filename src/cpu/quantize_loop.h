// Quantises a piece of a row at a time: one source for every instruction set.
//
//   values of any type and stride -> FP32 in L1 -> each block's scale -> codes
//
// The compiler vectorises the plain loops over src/format's functions. The encoder is written in vectors, and
// tests hold it to those functions.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "cpu/convert_steps.h"
#include "cpu/vectors.h"
#include "format/quantize.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

constexpr int kPieceLength = 512;
// Of integers, short of a whole row. It fills whole vectors of codes.
constexpr int kLongestGroup = kGroupBlocks[1].columns();

using Integers [[gnu::vector_size(kLanes * 4)]] = int32_t;  // SSE2 compares only signed ones.

struct Piece {
  int length;
  int padded_length;  // With zeros, to whole vectors of codes and of scales.
  alignas(Floats) std::array<float, kPieceLength> values;
  std::array<float, kPieceLength / kRunLength> units;  // That of each run's BlockScale.
  bool by_reciprocal;
};

// Calls visit(idx, value) for each value of the part.
void for_each_value(const StridedStack& values, RowPart part, const auto& visit) {
  const int64_t stride = values.strides.column;
  values.with_element(part.first, [&]<class Element>(const Element& first, auto value_of) {
    if constexpr (sizeof(Element) > 1) {  // Bytes are never quantised again.
      if (stride == 1) {
        for (int64_t idx = 0; idx < part.length; ++idx)
          visit(idx, static_cast<float>(value_of((&first)[idx])));
      } else {
        for (int64_t idx = 0; idx < part.length; ++idx) {
          visit(idx, static_cast<float>(value_of((&first)[idx * stride])));
        }
      }
    }
  });
}

[[gnu::flatten]] inline uint32_t find_amax_bits(const StridedStack& values, RowPart part) {
  uint32_t bits = 0;
  for_each_value(values, part, [&](int64_t, float value) { bits = std::max(bits, magnitude_bits(value)); });
  return bits;
}

inline void store_bytes(const uint8_t* bytes, int count, uint8_t& first, int64_t stride) {
  if (stride == 1) {
    std::memcpy(&first, bytes, count);
  } else {
    for (int idx = 0; idx < count; ++idx) (&first)[idx * stride] = bytes[idx];
  }
}

inline Integers maximum(Integers first, Integers second) { return first > second ? first : second; }

// Lane i of the result is the largest magnitude of the i-th block from `values` on.
template <int kBlockSize, int kCount = kLanes>
Floats amax_of_each(const float* values) {
  const auto larger = [](Floats first, Floats second) {  // As bits, so that a NaN is never lost.
    return bits_as<Floats>(maximum(bits_as<Integers>(first), bits_as<Integers>(second)));
  };
  if constexpr (kCount == 1) {
    const auto magnitudes = [&](int idx) { return bits_as<Floats>(load<Words>(values + idx) & 0x7FFFFFFF); };
    Floats amax = magnitudes(0);
    for (int idx = kLanes; idx < kBlockSize; idx += kLanes) amax = larger(amax, magnitudes(idx));
    return amax;
  } else {  // The tree of sum_each().
    constexpr auto kEven = kCount <= 4 ? two_of_each<0, 2> : alternate_groups<0>;
    constexpr auto kOdd = kCount <= 4 ? two_of_each<1, 2> : alternate_groups<1>;
    const Floats first = amax_of_each<kBlockSize, kCount / 2>(values);
    const Floats second = amax_of_each<kBlockSize, kCount / 2>(values + kCount / 2 * kBlockSize);
    return larger(shuffle<kEven>(first, second), shuffle<kOdd>(first, second));
  }
}

// For the rules whose blocks lie within a piece, and whose scales are bytes. It writes those.
template <InputFormat kRule>
void scale_blocks(const MatrixStack& out, StackIndex first, Piece& piece) {
  constexpr int kBlockSize = block_size(kRule), kBlockRuns = kBlockSize / kRunLength;
  const int num_blocks = piece.padded_length / kBlockSize;
  const float matrix_scale = out.global_scale(first.matrix);
  std::array<float, kPieceLength / kBlockSize> amaxes;
  std::array<uint32_t, kPieceLength / kBlockSize> codes;
  std::array<uint8_t, kPieceLength / kBlockSize> bytes;
  for (int idx = 0; idx < num_blocks; idx += kLanes) {
    const Floats each = amax_of_each<kBlockSize>(&piece.values[idx * kBlockSize]);
    std::memcpy(&amaxes[idx], &each, sizeof each);
  }
  for (int idx = 0; idx < num_blocks; ++idx) {
    const BlockScale scale = block_scale(kRule, amaxes[idx], matrix_scale);
    codes[idx] = scale.code;
    for (int run = 0; run < kBlockRuns; ++run) piece.units[idx * kBlockRuns + run] = scale.unit;
  }
  for (int idx = 0; idx < num_blocks; ++idx) bytes[idx] = static_cast<uint8_t>(codes[idx]);
  store_bytes(bytes.data(), piece.length / kBlockSize, out.scales.at<uint8_t>(out.block_of(first)),
              out.scales.strides.column);
  piece.by_reciprocal = block_scale(kRule, 1, 1).by_reciprocal;
}

// For groups of integers that lie within a piece. It writes their scales.
inline void scale_groups(const Quantizer& quantizer, StackIndex first, Piece& piece) {
  const MatrixStack& out = quantizer.out;
  const int size = static_cast<int>(out.block.columns());
  piece.units.fill(1), piece.by_reciprocal = false;
  for (int k = 0; k < piece.length; k += size) {
    uint32_t bits = 0;
    for (int idx = k; idx < k + size; ++idx) bits = std::max(bits, magnitude_bits(piece.values[idx]));
    const BlockScale scale = integer_scale(out.middle_code(), std::bit_cast<float>(bits));
    quantizer.write_scale({first.matrix, first.row, first.column + k}, scale);
    std::fill_n(&piece.units[k / kRunLength], size / kRunLength, scale.unit);
  }
}

// integer_code().
template <int kMiddleCode>
Integers encode_integers(Floats values) {
  constexpr float kRounder = 0x1.8p23F, kMiddle = kMiddleCode;
  const Floats least = Floats{} - kMiddle, above_least = values > least ? values : least;
  const Floats rounded = minimum(above_least, Floats{} + (kMiddle - 1)) + kRounder;
  return bits_as<Integers>(rounded) - (std::bit_cast<int32_t>(kRounder) - kMiddleCode);
}

// e2m1_code() or e4m3_code(). Adding a power of two whose last bit is worth one step of the value's binade
// does the rounding, and leaves the count of steps in the low bits. Subnormals have the first binade's step.
template <bool kIsFp4>
Integers encode_floats(Floats values) {
  constexpr int kMantissaBits = kIsFp4 ? 1 : 3, kSignBit = kIsFp4 ? 3 : 7, kDropped = 23 - kMantissaBits;
  constexpr auto kLargest = std::bit_cast<int32_t>(kIsFp4 ? kE2m1Max : kE4m3Max);
  constexpr auto kLeastNormal = std::bit_cast<int32_t>(kIsFp4 ? 1.0F : 0x1p-6F);
  constexpr int32_t kExponent = 0x7F800000;
  const Integers magnitudes = bits_as<Integers>(values) & 0x7FFFFFFF, is_nan = magnitudes > kExponent;
  const Integers sizes = minimum(magnitudes, Integers{} + kLargest);
  const Integers binades = maximum(sizes & kExponent, Integers{} + kLeastNormal);
  const Integers addends = binades + (kDropped << 23);
  const Integers steps = bits_as<Integers>(bits_as<Floats>(sizes) + bits_as<Floats>(addends)) - addends;
  const Integers codes = steps + ((binades - kLeastNormal) >> kDropped);
  const Integers signs = bits_as<Integers>(bits_as<Words>(values) >> 31 << kSignBit) & ~is_nan;
  return (kIsFp4 ? codes : codes - is_nan) | signs;  // E4M3's NaN follows its largest number.
}

constexpr int even_lane(int lane) { return 2 * lane; }

// The low half of each lane of both.
template <class Narrow, class Wide>
Narrow narrowed(Wide first, Wide second) {
  return shuffle<even_lane>(bits_as<Narrow>(first), bits_as<Narrow>(second));
}

// The piece's units become what in_units() multiplies or divides by.
template <Integers (*kEncode)(Floats), bool kHasNibbles, bool kByReciprocal>
void write_codes(const MatrixStack& out, StackIndex first, Piece& piece) {
  for (int run = 0; run < piece.padded_length / kRunLength; ++run) {
    const float unit = piece.units[run];
    piece.units[run] = kByReciprocal ? 1 / unit : unit == 0 ? 0x1p-149F : unit;
  }
  const auto codes = [&](int run, int k) {
    const auto values = load<Floats>(&piece.values[run * kRunLength + k]);
    const float unit = piece.units[run + k / kRunLength];
    return kEncode(kByReciprocal ? values * unit : values / unit);
  };
  const auto as_bytes = [&](int run, int k) {
    return narrowed<Bytes>(narrowed<Halves>(codes(run, k), codes(run, k + kLanes)),
                           narrowed<Halves>(codes(run, k + 2 * kLanes), codes(run, k + 3 * kLanes)));
  };
  constexpr int kByteCodes = kHasNibbles ? 2 : 1, kVectorCodes = kByteCodes * int{sizeof(Bytes)};
  std::array<uint8_t, kPieceLength> bytes;
  for (int idx = 0; idx < ceil_div(piece.length, kVectorCodes); ++idx) {
    const int run = idx * (kVectorCodes / kRunLength);
    Bytes vector = as_bytes(run, 0);
    if constexpr (kHasNibbles) {
      const auto low = bits_as<Halves>(vector), high = bits_as<Halves>(as_bytes(run, sizeof(Bytes)));
      vector = narrowed<Bytes>(low | low >> 4, high | high >> 4);
    }
    std::memcpy(&bytes[idx * sizeof vector], &vector, sizeof vector);
  }
  store_bytes(bytes.data(), piece.length / kByteCodes, out.byte_of(first), out.data.strides.column);
}

inline void write_any_codes(const MatrixStack& out, StackIndex first, Piece& piece) {
  switch (out.format) {
    case Format::kInt4: return write_codes<encode_integers<8>, true, false>(out, first, piece);
    case Format::kInt8: return write_codes<encode_integers<128>, false, false>(out, first, piece);
    case Format::kNvfp4: return write_codes<encode_floats<true>, true, false>(out, first, piece);
    case Format::kMxfp4: return write_codes<encode_floats<true>, true, true>(out, first, piece);
    default:
      return piece.by_reciprocal ? write_codes<encode_floats<false>, false, true>(out, first, piece)
                                 : write_codes<encode_floats<false>, false, false>(out, first, piece);
  }
}

[[gnu::flatten]] inline void quantize_part(const Quantizer& quantizer, RowPart part,
                                           const BlockScale& scale) {
  const MatrixStack& out = quantizer.out;
  const bool has_inner_scales = !has_outer_scales(quantizer);
  const int padding_step =
      has_inner_scales && !is_integer(out.format) ? kLanes * block_size(quantizer.rule) : kLongestGroup;
  Piece piece;
  for (int64_t done = 0; done < part.length; done += kPieceLength) {
    const StackIndex first{part.first.matrix, part.first.row, part.first.column + done};
    piece.length = static_cast<int>(std::min(part.length - done, int64_t{kPieceLength}));
    piece.padded_length = (piece.length + padding_step - 1) & -padding_step;
    for_each_value(quantizer.values, {first, piece.length},
                   [&](int64_t idx, float value) { piece.values[idx] = value; });
    std::fill(piece.values.begin() + piece.length, piece.values.begin() + piece.padded_length, 0.0F);

    if (!has_inner_scales) {
      piece.units.fill(scale.unit), piece.by_reciprocal = scale.by_reciprocal;
    } else if (is_integer(out.format)) {
      scale_groups(quantizer, first, piece);
    } else if (out.format == Format::kNvfp4) {
      scale_blocks<InputFormat::kNvfp4>(out, first, piece);
    } else if (out.format == Format::kMxfp4) {
      scale_blocks<InputFormat::kMxfp4>(out, first, piece);
    } else {
      scale_blocks<InputFormat::kMxfp8>(out, first, piece);
    }
    write_any_codes(out, first, piece);
  }
}

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
