// A barrier of all ranks (plan/exchange.h). A rank's blocks count themselves in. The last to arrive speaks
// and listens for them all, so that they cannot disagree on whether a flag came before the deadline.
#pragma once

#include <cuda/atomic>
#include <cuda/ptx>

#include "cuda/layer/shared_state.cuh"
#include "plan/exchange.h"

namespace moesaic::gpu {

__device__ inline ExchangeHeader& header_of(const ExchangeSpec& exchange, int rank) {
  return *reinterpret_cast<ExchangeHeader*>(exchange.buffers[rank]);
}

template <cuda::thread_scope kScope>
__device__ Flag acquire(Flag& flag) {
  const cuda::atomic_ref<uint64_t, kScope> word(reinterpret_cast<uint64_t&>(flag));
  return __builtin_bit_cast(Flag, word.load(cuda::memory_order_acquire));
}

template <cuda::thread_scope kScope>
__device__ void release(Flag& flag, Flag value) {
  const cuda::atomic_ref<uint64_t, kScope> word(reinterpret_cast<uint64_t&>(flag));
  word.store(__builtin_bit_cast(uint64_t, value), cuda::memory_order_release);
}

// Lane r deals with rank r, here and below.
__device__ inline void raise_flags(const ExchangeSpec& exchange, RankBarrier barrier, Flag own) {
  if (const int rank = ptx::lane_idx(); rank < exchange.num_ranks)
    release<cuda::thread_scope_system>(header_of(exchange, rank).flags[barrier][exchange.rank], own);
}

__device__ inline Flag hear_flags(const ExchangeSpec& exchange, RankBarrier barrier, Flag own) {
  Flag heard = own;
  if (const int rank = ptx::lane_idx(); rank < exchange.num_ranks) {
    const uint64_t start_ns = cuda::ptx::get_sreg_globaltimer();
    do {
      heard = acquire<cuda::thread_scope_system>(header_of(exchange, exchange.rank).flags[barrier][rank]);
    } while (heard.epoch != own.epoch && heard.outcome == Outcome::kMet &&
             cuda::ptx::get_sreg_globaltimer() - start_ns < exchange.timeout_ns);
  }
  __syncwarp();
  const bool has_come = heard.epoch == own.epoch;
  // A rank that has given up passes on why, so that the blame does not fall on it. It may be a call ahead.
  heard.epoch = own.epoch;
  if (const uint32_t failed = __ballot_sync(ptx::kAllLanes, heard.outcome != Outcome::kMet)) {
    const int lane = __ffs(static_cast<int>(failed)) - 1;
    return __builtin_bit_cast(Flag, __shfl_sync(ptx::kAllLanes, __builtin_bit_cast(uint64_t, heard), lane));
  }
  if (const uint32_t missing = __ballot_sync(ptx::kAllLanes, !has_come))
    return {missing, 0, own.epoch, Outcome::kMissing};
  if (const uint32_t others = __ballot_sync(ptx::kAllLanes, heard.detail != own.detail))
    return {others, 0, own.epoch, Outcome::kOutOfStep};
  own.num_tokens = __reduce_max_sync(ptx::kAllLanes, unsigned{heard.num_tokens});
  return own;
}

// For a warp of the last block to arrive.
__device__ inline void speak_for_rank(const ExchangeSpec& exchange, RankBarrier barrier, Flag own) {
  ExchangeHeader& header = header_of(exchange, exchange.rank);
  raise_flags(exchange, barrier, own);
  const Flag verdict = hear_flags(exchange, barrier, own);
  const bool has_failed = verdict.outcome != Outcome::kMet;
  if (has_failed && barrier == kTokensSent) raise_flags(exchange, kResultsSent, verdict);
  if (ptx::lane_idx() != 0) return;
  header.num_arrived = 0, header.num_tokens_sent = own.num_tokens;
  if (has_failed) {
    release<cuda::thread_scope_system>(*exchange.failure, verdict);
    release<cuda::thread_scope_device>(header.verdicts[kResultsSent], verdict);
  }
  release<cuda::thread_scope_device>(header.verdicts[barrier], verdict);
}

// All that the threads of `Team` have written is seen by any rank that sees this one's flag, and they see
// all that the other ranks wrote before theirs. Leaves the outcome in shared.verdicts.
template <class Team, BlockShape kShape>
__device__ void sync_ranks(const LayerParams& params, SharedState<kShape>& shared, RankBarrier barrier,
                           Flag own) {
  const ExchangeSpec& exchange = params.exchange;
  ExchangeHeader& header = header_of(exchange, exchange.rank);
  Team::sync();
  if (ptx::warp_idx() == 0) {
    const bool is_first_lane = ptx::lane_idx() == 0;
    const cuda::atomic_ref<int, cuda::thread_scope_system> num_arrived(header.num_arrived);
    const int num_before = is_first_lane ? num_arrived.fetch_add(1, cuda::memory_order_acq_rel) : 0;
    __syncwarp();
    if (ptx::uniform(num_before) == params.plan.num_blocks - 1) speak_for_rank(exchange, barrier, own);
    // This wait ends: the launch is cooperative, so every block arrives, and the last has a deadline.
    if (is_first_lane) {
      do {
        shared.verdicts[barrier] = acquire<cuda::thread_scope_device>(header.verdicts[barrier]);
      } while (shared.verdicts[barrier].epoch != own.epoch);
    }
    __syncwarp();
  }
  Team::sync();
}

}  // namespace moesaic::gpu
