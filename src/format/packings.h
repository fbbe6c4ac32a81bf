// Every way of storing weights, and which one a layer takes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "format/block_scaled.h"
#include "format/fp8.h"
#include "format/int.h"
#include "format/layout.h"
#include "format/mx.h"
#include "format/mxfp4_as_fp8.h"
#include "format/nvfp4.h"
#include "moesaic/formats.h"

namespace moesaic {

// 16-bit weights stay row-major. An atom is only what a GPU copies at a time.
template <Packing kPackingName>
struct RowMajor {
  static constexpr Packing kPacking = kPackingName;
  static constexpr PackingTraits kTraits{
      .operand = kPacking == Packing::kFp16 ? Operand::kFp16 : Operand::kBf16, .is_row_major = true};
  static constexpr float kDecodeFactor = 1;
  using Atom = std::array<uint16_t, std::size_t{kStripRows} * kAtomK>;
};
using Bf16Rows = RowMajor<Packing::kBf16>;
using Fp16Rows = RowMajor<Packing::kFp16>;

// Returns visit.operator()<the policy type>().
template <class Visitor>
constexpr decltype(auto) with_packing(Packing packing, Visitor visit) {
  switch (packing) {
    case Packing::kNvfp4: return visit.template operator()<Nvfp4>();
    case Packing::kMxfp4: return visit.template operator()<Mxfp4>();
    case Packing::kMxfp8: return visit.template operator()<Mxfp8>();
    case Packing::kFp8: return visit.template operator()<Fp8>();
    case Packing::kFp8ForFp8: return visit.template operator()<Fp8ForFp8>();
    case Packing::kNvfp4ForFp4: return visit.template operator()<Nvfp4ForFp4>();
    case Packing::kMxfp4ForFp4: return visit.template operator()<Mxfp4ForFp4>();
    case Packing::kMxfp4ForFp8: return visit.template operator()<Mxfp4ForFp8>();
    case Packing::kMxfp8ForFp8: return visit.template operator()<Mxfp8ForFp8>();
    case Packing::kMxfp4AsFp8: return visit.template operator()<Mxfp4AsFp8>();
    case Packing::kMxfp4AsFp8ByRow: return visit.template operator()<Mxfp4AsFp8ByRow>();
    case Packing::kInt4: return visit.template operator()<Int4>();
    case Packing::kInt4By32: return visit.template operator()<Int4By32>();
    case Packing::kInt8: return visit.template operator()<Int8>();
    case Packing::kInt4AsFp8: return visit.template operator()<Int4AsFp8>();
    case Packing::kBf16: return visit.template operator()<Bf16Rows>();
    case Packing::kFp16: return visit.template operator()<Fp16Rows>();
  }
  __builtin_unreachable();
}

constexpr PackingTraits traits_of(Packing packing) {
  return with_packing(packing, [&]<WeightPolicy Weights> {
    constexpr PackingTraits kCopy = Weights::kTraits;  // A GPU cannot read the constant itself.
    return kCopy;
  });
}
constexpr bool is_row_major(Packing packing) { return traits_of(packing).is_row_major; }
constexpr bool has_atom_scales(Packing packing) { return traits_of(packing).has_atom_scales; }
constexpr bool is_block_scaled(Packing packing) {
  return traits_of(packing).block_scaled_operand.has_value();
}
constexpr bool is_mxfp4_as_fp8(Packing packing) {
  return packing == Packing::kMxfp4AsFp8 || packing == Packing::kMxfp4AsFp8ByRow;
}
constexpr bool has_fp8_operands(Packing packing) { return traits_of(packing).operand == Operand::kE4m3; }
constexpr bool decodes_to_fp8(Packing packing) { return traits_of(packing).decodes_to_fp8; }
// Whether each atom's products are summed apart, and then scaled in FP32.
constexpr bool has_second_sums(Packing packing) {
  const PackingTraits traits = traits_of(packing);
  return traits.has_atom_scales || (traits.operand == Operand::kE4m3 && !traits.sums_all_of_k);
}
constexpr bool takes_rounded_inputs(Packing packing) { return traits_of(packing).takes_rounded_inputs; }

constexpr AtomShape atom_shape(Packing packing) {
  return {.packing = packing,
          .k = atom_k(traits_of(packing).operand),
          .bytes = with_packing(packing, [&]<class Weights> { return int{sizeof(typename Weights::Atom)}; }),
          .is_row_major = is_row_major(packing),
          .has_scales_apart = has_atom_scales(packing),
          .has_row_scales = traits_of(packing).has_row_scales};
}

// `k` is the layer's longest.
constexpr Packing packing_for(Format format, InputFormat input_format, int64_t k = 0,
                              bool has_small_groups = false) {
  const bool is_rounded = input_format != InputFormat::kNone;
  switch (format) {
    case Format::kNvfp4: return is_rounded ? Packing::kNvfp4ForFp4 : Packing::kNvfp4;
    case Format::kMxfp4:
      if (input_format == InputFormat::kMxfp4) return Packing::kMxfp4ForFp4;
      if (input_format == InputFormat::kMxfp8) return Packing::kMxfp4ForFp8;
      if (input_format == InputFormat::kFp8Channel && k <= kMaxSummedK) return Packing::kMxfp4AsFp8ByRow;
      return is_rounded ? Packing::kMxfp4AsFp8 : Packing::kMxfp4;
    case Format::kMxfp8: return is_rounded ? Packing::kMxfp8ForFp8 : Packing::kMxfp8;
    case Format::kInt4:
      if (is_rounded) return Packing::kInt4AsFp8;
      return has_small_groups ? Packing::kInt4By32 : Packing::kInt4;
    case Format::kInt8: return Packing::kInt8;
    case Format::kBf16: return Packing::kBf16;
    case Format::kFp16: return Packing::kFp16;
    case Format::kFp8Block:
    case Format::kFp8Channel:
    case Format::kFp8Tensor: return is_rounded ? Packing::kFp8ForFp8 : Packing::kFp8;
  }
  __builtin_unreachable();
}

}  // namespace moesaic
