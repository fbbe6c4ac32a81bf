#include "cpu/staging.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "cpu/elements.h"
#include "cpu/strip.h"
#include "format/block_scale.h"
#include "format/packings.h"
#include "format/scalars.h"

namespace moesaic::cpu {
namespace {

// Calls visit(block_idx, first_k, block) for each run of the row that shares a scale. The last may be short.
void for_each_block(InputFormat format, std::span<float> row, const auto& visit) {
  const int k = static_cast<int>(row.size());
  const int size = block_size(format) == kWholeRow ? k : block_size(format);
  for (int first_k = 0; first_k < k; first_k += size) {
    visit(first_k / size, first_k, row.subspan(first_k, std::min(size, k - first_k)));
  }
}

void read_quantized(const LayerCall& call, int token, InputFormat format, std::span<float> row) {
  const float global_scale = call.x_global_scale != nullptr ? *call.x_global_scale : 1;
  const auto code_value = [&](int k) {
    return has_fp4_codes(format) ? e2m1_value(call.x.at<uint8_t>(token, k / 2) >> (k % 2 * 4) & 15)
                                 : e4m3_value(call.x.at<uint8_t>(token, k));
  };
  for_each_block(format, row, [&](int block_idx, int k, std::span<float> block) {
    const float unit = value_at(call.x_scales, token, block_idx) * global_scale;
    for (float& value : block) value = code_value(k++) * unit;
  });
}

// Replaces each number by what its code and scale would stand for.
void round_to(InputFormat format, float stored_scale, std::span<float> row) {
  if (format == InputFormat::kNone) return;
  for_each_block(format, row, [&](int /*block_idx*/, int /*first_k*/, std::span<float> block) {
    uint32_t amax_bits = 0;  // Bits order as the magnitudes do, with NaN on top.
    for (const float value : block) amax_bits = std::max(amax_bits, magnitude_bits(value));
    const BlockScale scale = block_scale(format, std::bit_cast<float>(amax_bits), stored_scale);
    for (float& value : block) {
      const float scaled = scale.by_reciprocal ? value * (1 / scale.unit) : value / scale.unit;
      value = (has_fp4_codes(format) ? e2m1_value(e2m1_code(scaled)) : e4m3_value(e4m3_code(scaled))) *
              scale.unit;
    }
  });
}

template <Packing kPacking>
void permute_slice(float* slice) {
  std::array<float, kSliceK> natural;
  std::copy_n(slice, kSliceK, natural.begin());
#pragma GCC unroll 64
  for (int k = 0; k < kSliceK; ++k) slice[staged_index(kPacking, k)] = natural[k];
}

// `out` may be where the slice is, or before it.
template <Packing kPacking>
void narrow_slice(const float* slice, float* out) {
  std::array<uint16_t, kSliceK> natural, staged;
  std::transform(slice, slice + kSliceK, natural.begin(), [](float value) { return bf16_code(value); });
#pragma GCC unroll 32
  for (int k = 0; k < kSliceK; k += 2) std::copy_n(&natural[k], 2, &staged[staged_bf16_index(kPacking, k)]);
  std::memcpy(out, &staged, sizeof staged);
}

// The padding's weights are zero, but zero times NaN is not.
void pad_and_permute(Packing packing, const MainLoop& loop, std::span<float> row) {
  const auto padded_k = round_up(static_cast<int>(row.size()), kSliceK);
  std::fill(row.data() + row.size(), row.data() + padded_k, 0.0F);
  with_packing(packing, [&]<class Weights> {
    for (int k = 0; k < padded_k; k += kSliceK) {
      if (!loop.takes_bf16) {
        permute_slice<Weights::kPacking>(&row[k]);
      } else if constexpr (has_bf16_codes(Weights::kPacking)) {
        narrow_slice<Weights::kPacking>(&row[k], &row[k / 2]);
      }
    }
  });
}

}  // namespace

void stage_token(const LayerSpec& spec, const MainLoop& loop, const LayerCall& call, int token,
                 float stored_scale, std::span<float> row) {
  const AtomShape& atom = spec.layout.atom;
  if (call.has_quantized_tokens()) {
    read_quantized(call, token, spec.input_format, row);
  } else {
    read_values(call.x, token, 0, row);
    round_to(spec.input_format, stored_scale, row);
  }
  // A GPU decodes quantised weights to BF16, and so must convert FP16 tokens. We take the same tokens.
  if (call.x.dtype == DType::kFp16 && spec.input_format == InputFormat::kNone && !atom.is_row_major) {
    for (float& value : row) value = bf16_value(bf16_code(value));
  }
  pad_and_permute(atom.packing, loop, row);
}

void stage_activations(const LayerSpec& spec, const MainLoop& loop, float stored_scale,
                       std::span<float> row) {
  round_to(spec.input_format, stored_scale, row);
  pad_and_permute(spec.layout.atom.packing, loop, row);
}

}  // namespace moesaic::cpu
