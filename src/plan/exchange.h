// How ranks trade tokens: what each one's buffer holds, and what they tell each other.
//
// A call has two *barriers*. At each, a rank raises a flag in every rank's buffer, and waits for theirs in
// its own.
//
//   send tokens --barrier--> run the layer on all that came, and send results --barrier--> add up the results
//
// No buffer needs a second copy. A rank sends its next tokens only after the second barrier, when all have
// finished with its last; and its next results only after the next first barrier, when all have finished with
// those. tests/protocol/exchange.pml checks that.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "common/call.h"
#include "common/integers.h"
#include "format/block_scale.h"
#include "format/layout.h"

namespace moesaic {

constexpr int kMaxRanks = kWarpLanes;  // A barrier gives each a lane.
constexpr int kMaxRankTokens = UINT16_MAX;
static_assert(kMaxRanks * kMaxRankTokens <= kMaxQuotientValue);

enum class Outcome : uint8_t { kMet, kMissing, kOutOfStep };

// What a rank says at a barrier, or makes of all that was said. It is written and read as one word.
struct alignas(8) Flag {
  uint32_t
      detail;  // If kMet, a tag that must be the same on all ranks. Otherwise a bit for each rank at fault.
  uint16_t num_tokens;  // The rank's own, or the most of any.
  uint8_t epoch;        // The call's number, from 1. Ranks are never two calls apart, so it may wrap.
  Outcome outcome;
};

enum RankBarrier : uint8_t { kTokensSent, kResultsSent };

// The start of a buffer. It is all zeros after a reset.
struct ExchangeHeader {
  // Peers write these two.
  std::array<std::array<Flag, kMaxRanks>, 2> flags;  // By barrier and by rank.
  std::array<uint8_t, kMaxRanks> greetings;

  int num_tokens_sent;  // In the last call.
  int num_arrived;      // Of this rank's blocks, at a barrier.
  // What the last of them made of each barrier. Between calls, the second says how the last call ended. All
  // blocks poll these, so they have a cache line.
  alignas(128) std::array<Flag, 2> verdicts;
};

// The rest of a buffer is four tables of *slots*. Slot t x num_ranks + r is for token t of rank r, or among
// the results for this rank's token t from rank r. So a sender need not know how many tokens the others have,
// and the slots up to the longest batch's are themselves a batch, in which those not in use have ids of -1.
struct ExchangeLayout {
  int64_t ids_offset = 0,
          weights_offset = 0;  // int32 and float, [slot][top_k]. Ids are among the rank's own experts.
  int64_t tokens_offset = 0, results_offset = 0;
  int64_t bytes = 0;
  // A row has 16-bit numbers, or codes and then their scales, and NVFP4 results a float for each segment too.
  int row_bytes = 0, scales_offset = 0, segment_scales_offset = 0;
};

constexpr ExchangeLayout exchange_layout(int64_t num_slots, int hidden, int top_k) {
  const int padded = round_up(hidden, kFp8AtomK);
  ExchangeLayout layout{.bytes = round_up<int64_t>(sizeof(ExchangeHeader), kWorkspaceAlignment),
                        .row_bytes = 2 * padded,
                        .scales_offset = padded,
                        .segment_scales_offset = padded + padded / 2};
  const auto take = [&](int slot_bytes) {
    const int64_t offset = layout.bytes;
    layout.bytes += round_up(num_slots * slot_bytes, kWorkspaceAlignment);
    return offset;
  };
  layout.ids_offset = take(top_k * int{sizeof(int32_t)}),
  layout.weights_offset = take(top_k * int{sizeof(float)});
  layout.tokens_offset = take(layout.row_bytes), layout.results_offset = take(layout.row_bytes);
  return layout;
}

constexpr bool has_byte_scales(InputFormat format) {
  return has_fp4_codes(format) || format == InputFormat::kMxfp8;
}

// One rank's part in a layer.
struct ExchangeSpec {
  int num_ranks = 0;  // Zero without expert parallelism.
  int rank = 0;
  ExchangeLayout layout{};
  std::array<std::byte*, kMaxRanks> buffers{};
  std::array<uint16_t, kMaxRanks + 1> first_experts{};
  InputFormat token_format = InputFormat::kNone, result_format = InputFormat::kNone;  // As they travel.
  uint32_t tag = 0;
  uint64_t timeout_ns = 0;
  Flag* failure = nullptr;  // In the host's memory.

  // One of this rank's tables of rows. They are of `dtype` unless they have a format.
  [[nodiscard]] constexpr StridedMatrix values(int64_t offset, InputFormat format, DType dtype) const {
    if (format == InputFormat::kNone) return {buffers[rank] + offset, layout.row_bytes / 2, 1, dtype};
    return {buffers[rank] + offset, layout.row_bytes, 1,
            has_fp4_codes(format) ? DType::kUint8 : DType::kFloat8E4m3};
  }
  [[nodiscard]] constexpr StridedMatrix scales(int64_t offset, InputFormat format) const {
    if (format == InputFormat::kNone) return {};
    std::byte* first = buffers[rank] + offset + layout.scales_offset;
    if (!has_byte_scales(format)) return {first, layout.row_bytes / 4, 1, DType::kFp32};
    return {first, layout.row_bytes, 1, format == InputFormat::kNvfp4 ? DType::kFloat8E4m3 : DType::kUint8};
  }
};

// The call as the layer's tasks see it: on the tokens that came. Only the kernel will know how many they are.
inline LayerCall call_on_arrivals(LayerCall call, const LayerSpec& spec, const ExchangeSpec& exchange) {
  const ExchangeLayout& layout = exchange.layout;
  std::byte* buffer = exchange.buffers[exchange.rank];
  call.x = exchange.values(layout.tokens_offset, exchange.token_format, spec.dtype);
  call.x_scales = exchange.scales(layout.tokens_offset, exchange.token_format);
  call.x_global_scale =
      &reinterpret_cast<const GemmScales*>(call.packed + spec.layout.fc1.scales_offset)->input;
  call.topk_ids = {buffer + layout.ids_offset, call.top_k, 1, DType::kInt32};
  call.topk_weights = {buffer + layout.weights_offset, call.top_k, 1, DType::kFp32};
  return call;
}

}  // namespace moesaic
