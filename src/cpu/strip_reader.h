// Finds a strip's slices in memory, and hands each pair of rows to the packing's decoder.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/decoders.h"
#include "cpu/strip.h"

namespace moesaic::cpu {
inline namespace MOESAIC_CPU_TARGET {

constexpr int kPrefetchSlices = 4;

// A prefetch cannot fault, so it may go beyond the weights.
template <int kBytes>
void prefetch(const void* base, int64_t offset) {
  constexpr int kCacheLineBytes = 64;
  for (int line = 0; line < kBytes; line += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset + line));
  }
}

template <class Weights, class Decoder>
class AtomReader {
 public:
  explicit AtomReader(const Strip& strip)
      : atoms_(reinterpret_cast<const Atom*>(strip.data)),
        scales_(strip.atom_scales),
        scales_stride_(strip.atom_scales_stride) {}

  // A pair's share, since a burst would fill the core's queue of misses and stall it. Strips follow one
  // another in memory, so this runs on into the next.
  void prefetch_beyond(int slice_idx, int pair_idx) const {
    constexpr int kPairBytes = kSliceBytes / kRowPairs;
    prefetch<kPairBytes>(atoms_, int64_t{slice_idx + kPrefetchSlices} * kSliceBytes + pair_idx * kPairBytes);
  }

  [[nodiscard]] Decoder decoder(int slice_idx, int pair_idx) const {
    const int64_t atom_idx = slice_idx / kAtomSlices;
    if constexpr (!has_atom_scales(Weights::kPacking) && kAtomSlices == 1) {
      return {atoms_[atom_idx], pair_idx};
    } else if constexpr (!has_atom_scales(Weights::kPacking)) {
      return {atoms_[atom_idx], pair_idx, slice_idx % kAtomSlices};
    } else if constexpr (kAtomSlices == 1) {
      return {atoms_[atom_idx], scales_[atom_idx * scales_stride_], pair_idx};
    } else {
      return {atoms_[atom_idx], scales_[atom_idx * scales_stride_], pair_idx, slice_idx % kAtomSlices};
    }
  }

 private:
  using Atom = typename Weights::Atom;
  static constexpr int kAtomSlices = atom_shape(Weights::kPacking).k / kSliceK;
  static constexpr int kSliceBytes = sizeof(Atom) / kAtomSlices;

  const Atom* atoms_;
  const AtomScales* scales_;
  int scales_stride_;
};

// Reads nothing beyond the matrix's rows and columns, which may be the caller's. The last row stands in for
// those that the strip lacks, and a last slice that is not whole is copied and padded with zeros.
template <class Decoder>
class RowReader {
 public:
  explicit RowReader(const Strip& strip) : row_bytes_(strip.row_bytes), num_whole_slices_(strip.k / kSliceK) {
    const size_t tail_bytes = strip.k % kSliceK * sizeof(uint16_t);
    for (int row = 0; row < kStripRows; ++row) {
      rows_[row] = strip.data + std::min(row, strip.num_rows - 1) * strip.row_bytes;
      if (tail_bytes == 0) continue;
      std::memset(tails_[row], 0, kSliceBytes);
      std::memcpy(tails_[row], rows_[row] + num_whole_slices_ * kSliceBytes, tail_bytes);
    }
  }

  // At the end of the rows, this goes on to the next strip's.
  void prefetch_beyond(int slice_idx, int pair_idx) const {
    const int ahead = slice_idx + kPrefetchSlices;
    const int64_t offset = ahead < num_whole_slices_
                               ? ahead * kSliceBytes
                               : kStripRows * row_bytes_ + (ahead - num_whole_slices_) * kSliceBytes;
    prefetch<kSliceBytes>(rows_[2 * pair_idx], offset);
    prefetch<kSliceBytes>(rows_[2 * pair_idx + 1], offset);
  }

  [[nodiscard]] Decoder decoder(int slice_idx, int pair_idx) const {
    return {slice(2 * pair_idx, slice_idx), slice(2 * pair_idx + 1, slice_idx)};
  }

 private:
  static constexpr int64_t kSliceBytes = kSliceK * sizeof(uint16_t);

  [[nodiscard]] const std::byte* slice(int row, int slice_idx) const {
    return slice_idx < num_whole_slices_ ? rows_[row] + slice_idx * kSliceBytes : tails_[row];
  }

  int64_t row_bytes_;
  int num_whole_slices_;
  const std::byte* rows_[kStripRows];
  std::byte tails_[kStripRows][kSliceBytes];
};

// Calls visit.operator()<the packing's reader>().
void with_fp32_reader(Packing packing, const auto& visit) {
  switch (packing) {
    case Packing::kNvfp4: return visit.template operator()<AtomReader<Nvfp4, Fp4Decoder<Nvfp4>>>();
    case Packing::kMxfp4: return visit.template operator()<AtomReader<Mxfp4, Fp4Decoder<Mxfp4>>>();
    case Packing::kMxfp8: return visit.template operator()<AtomReader<Mxfp8, Mxfp8Decoder>>();
    case Packing::kFp8: return visit.template operator()<AtomReader<Fp8, Fp8Decoder>>();
    case Packing::kFp8ForFp8: return visit.template operator()<AtomReader<Fp8ForFp8, Fp8ForFp8Decoder>>();
    case Packing::kNvfp4ForFp4:
      return visit.template operator()<AtomReader<Nvfp4ForFp4, DealtDecoder<Nvfp4ForFp4>>>();
    case Packing::kMxfp4ForFp8:  // Its atoms are the same.
    case Packing::kMxfp4ForFp4:
      return visit.template operator()<AtomReader<Mxfp4ForFp4, DealtDecoder<Mxfp4ForFp4>>>();
    case Packing::kMxfp8ForFp8:
      return visit.template operator()<AtomReader<Mxfp8ForFp8, DealtDecoder<Mxfp8ForFp8>>>();
    case Packing::kMxfp4AsFp8ByRow:  // Its atoms are the same.
    case Packing::kMxfp4AsFp8: return visit.template operator()<AtomReader<Mxfp4AsFp8, Mxfp4AsFp8Decoder>>();
    case Packing::kInt4: return visit.template operator()<AtomReader<Int4, IntegerDecoder<Int4>>>();
    case Packing::kInt4By32:
      return visit.template operator()<AtomReader<Int4By32, IntegerDecoder<Int4By32>>>();
    case Packing::kInt8: return visit.template operator()<AtomReader<Int8, IntegerDecoder<Int8>>>();
    case Packing::kInt4AsFp8: return visit.template operator()<AtomReader<Int4AsFp8, Int4AsFp8Decoder>>();
    case Packing::kBf16: return visit.template operator()<RowReader<RowDecoder<Packing::kBf16>>>();
    case Packing::kFp16: return visit.template operator()<RowReader<RowDecoder<Packing::kFp16>>>();
  }
}

}  // namespace MOESAIC_CPU_TARGET
}  // namespace moesaic::cpu
