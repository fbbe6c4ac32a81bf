// The main loop for AMX.
//
//   packed weights -> vectors -> a ring of decoded slices in L1 -> tile registers --+
//   staged tokens -> interleaved, 16 to a group --------------> tile registers --+--> sums [row][token]
//
// The vector units decode a slice while the tile unit multiplies an earlier one. One token takes the same
// instructions as many, and so gets the same bits.
#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/amx.h"
#include "cpu/bf16_decoders.h"

namespace moesaic::cpu {
namespace {

constexpr int kGroupTokens = 16, kMaxGroups = kMaxTileTokens / kGroupTokens;
static_assert(kLanes == kGroupTokens && kStripRows == amx::kRows && kSliceWords == amx::kRows);

// The first register for each group's sums, for each group's tokens, and for each column of weights.
constexpr int kSumsTile = 0, kTokensTile = kMaxGroups, kWeightsTile = 2 * kMaxGroups;
static_assert(kWeightsTile + kBf16Columns <= 8);

// A tile's load cannot take data from stores that are still on their way to L1, so decoding keeps ahead.
constexpr int kLeadSlices = 2, kRingSlices = 4;

using Square = Floats[kLanes];

template <int kHalf>
constexpr int zip(int lane) {
  return (kHalf * kLanes + lane) / 2 + lane % 2 * kLanes;
}

// Four perfect shuffles.
void transpose(Square& rows) {
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Square next;
#pragma GCC unroll 8
    for (int idx = 0; idx < kLanes / 2; ++idx) {
      next[2 * idx] = shuffle<zip<0>>(rows[idx], rows[idx + kLanes / 2]);
      next[2 * idx + 1] = shuffle<zip<1>>(rows[idx], rows[idx + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int idx = 0; idx < kLanes; ++idx) rows[idx] = next[idx];
  }
}

// A group is [word][token]. The last is only as wide as its tokens, so the rest of each row of its register
// holds other words, whose sums are never read.
[[gnu::flatten]] void interleave(const float* const* tokens, int num_tokens, int num_words, float* out) {
  for (int first = 0; first < num_tokens; first += kGroupTokens) {
    const int width = std::min(kGroupTokens, num_tokens - first);
    for (int word = 0; word < num_words; word += kLanes) {
      Square square;
#pragma GCC unroll 16
      for (int idx = 0; idx < kLanes; ++idx)
        square[idx] = load<Floats>(tokens[first + std::min(idx, width - 1)] + word);
      transpose(square);
#pragma GCC unroll 16
      for (int idx = 0; idx < kLanes; ++idx, out += width) std::memcpy(out, &square[idx], sizeof(Floats));
    }
  }
}

struct DecodedSlice {
  Words weights[kBf16Columns][kStripRows];
  float scales[kBf16Columns][kStripRows];
};

// Calls body<idx>() for each idx under `count`.
template <int kMaxCount>
void for_each_index(int count, const auto& body) {
  [&]<int... kIdx>(std::integer_sequence<int, kIdx...>) {
    ((kIdx < count ? body.template operator()<kIdx>() : void()), ...);
  }(std::make_integer_sequence<int, kMaxCount>{});
}

// A strip's sums, in the tile registers. With scales, those hold only a run of columns that have the same
// ones, which is then scaled and added up in vectors.
template <int kScales>
class TileSums {
 public:
  TileSums(const StripProduct& product, int num_slices)
      : tokens_(product.tokens[0]),
        sums_(product.sums),
        num_tokens_(product.num_tokens),
        num_groups_(ceil_div(product.num_tokens, kGroupTokens)),
        group_words_(int64_t{num_slices} * kBf16Columns * kSliceWords * kGroupTokens) {
    for_each_group([&]<int kGroup> {
      amx::clear<kSumsTile + kGroup>();
      if (kScales > 0) std::fill_n(totals_[kGroup], kStripRows, Floats{});
    });
  }

  // For each column, the steps load its weights and then multiply each group.
  template <int kStep>
  void add(const DecodedSlice& slice, int slice_idx) {
    constexpr int kColumn = kStep / (1 + kMaxGroups), kGroup = kStep % (1 + kMaxGroups) - 1;
    const int64_t first_word = (int64_t{slice_idx} * kBf16Columns + kColumn) * kSliceWords;
    if constexpr (kGroup < 0) {
      if constexpr (kColumn < kScales) {
        const auto scales = load<Floats>(slice.scales[kColumn]);
        if (first_word > 0 && _mm512_cmpneq_ps_mask(scales, load<Floats>(scales_)) != 0) end_run();
        std::memcpy(scales_, &scales, sizeof scales);
      }
      amx::load<kWeightsTile + kColumn>(slice.weights[kColumn]);
    } else if (kGroup < num_groups_) {
      const float* group = tokens_ + kGroup * group_words_;
      amx::load<kTokensTile + kGroup>(group + first_word * width(kGroup), width(kGroup) * sizeof(float));
      amx::multiply_add<kSumsTile + kGroup, kWeightsTile + kColumn, kTokensTile + kGroup>();
    }
  }

  void finish() {
    if constexpr (kScales > 0) {
      end_run();
    } else {
      for_each_group([&]<int kGroup> { amx::store<kSumsTile + kGroup>(totals_[kGroup]); });
    }
    for (int group = 0; group < num_groups_; ++group)
      store_by_token(totals_[group], width(group), sums_ + group * kGroupTokens);
  }

 private:
  void end_run() {
    for_each_group([&]<int kGroup> {
      Square run;
      amx::store<kSumsTile + kGroup>(run);
      amx::clear<kSumsTile + kGroup>();
#pragma GCC unroll 16
      for (int row = 0; row < kStripRows; ++row) totals_[kGroup][row] += run[row] * scales_[row];
    });
  }

  static void store_by_token(Square& totals, int num_tokens, StripSums* sums) {
    transpose(totals);
    for (int token = 0; token < num_tokens; ++token)
      std::memcpy(&sums[token], &totals[token], sizeof(Floats));
  }

  void for_each_group(const auto& body) const { for_each_index<kMaxGroups>(num_groups_, body); }
  [[nodiscard]] int width(int group) const {
    return std::min(kGroupTokens, num_tokens_ - group * kGroupTokens);
  }

  const float* const tokens_;
  StripSums* const sums_;
  const int num_tokens_, num_groups_;
  const int64_t group_words_;
  alignas(Floats) float scales_[kStripRows] = {};  // Of the present run.
  Square totals_[kMaxGroups];
};

template <int kScales>
void decode_pair(const auto& decoder, int pair_idx, DecodedSlice& slice) {
  for_each_index<2 * kBf16Columns>(2 * kBf16Columns, [&]<int kIdx> {
    constexpr int kRow = kIdx % 2, kColumn = kIdx / 2;
    slice.weights[kColumn][2 * pair_idx + kRow] = decoder.weights(0, kRow, kColumn);
    if constexpr (kScales > 0) {  // Or clang looks for scale() before it knows the column.
      if constexpr (kColumn < kScales)
        slice.scales[kColumn][2 * pair_idx + kRow] = decoder.scale(kRow, kColumn);
    }
  });
}

// A tile's load is some fifty operations, so a core overlaps it with decoding only if the two alternate.
template <class Reader>
[[gnu::noinline, gnu::flatten]] void multiply(const StripProduct& product) {
  static_assert(kRowPairs == kBf16Columns * (1 + kMaxGroups), "A step of the sums for each pair.");
  const Reader reader(product.strip);
  constexpr int kScales = decltype(reader.decoder(0, 0))::kScales;
  const int num_slices = ceil_div(product.strip.k, kSliceK);
  TileSums<kScales> sums(product, num_slices);
  DecodedSlice ring[kRingSlices];
  for (int ahead = 0; ahead < num_slices + kLeadSlices; ++ahead) {
    const int behind = ahead - kLeadSlices;
    for_each_index<kRowPairs>(kRowPairs, [&]<int kPair> {
      if (behind >= 0) sums.template add<kPair>(ring[behind % kRingSlices], behind);
      if (ahead >= num_slices) return;
      reader.prefetch_beyond(ahead, kPair);
      decode_pair<kScales>(reader.decoder(ahead, kPair), kPair, ring[ahead % kRingSlices]);
    });
  }
  sums.finish();
}

template <class Weights>
using IntegerReader = AtomReader<Weights, IntegerCodeDecoder<Weights>>;

[[gnu::flatten]] void multiply_strip(const StripProduct& product) {
  const Packing packing = product.strip.packing;
  with_exact_bf16_reader(packing, [&]<class Reader> { multiply<Reader>(product); });
  if (packing == Packing::kFp8) multiply<AtomReader<Fp8, Fp8CodeDecoder>>(product);
  if (packing == Packing::kInt4) multiply<IntegerReader<Int4>>(product);
  if (packing == Packing::kInt4By32) multiply<IntegerReader<Int4By32>>(product);
  if (packing == Packing::kInt8) multiply<IntegerReader<Int8>>(product);
}

}  // namespace

const MainLoop kLoopAmx{.multiply_strip = multiply_strip,
                        .takes_bf16 = true,
                        .interleave = interleave,
                        .enter = amx::configure,
                        .leave = amx::release};

}  // namespace moesaic::cpu
