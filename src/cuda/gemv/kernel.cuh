// A linear layer with up to eight tokens, or a whole block with one. Such a launch is mostly latency, so
// every warp loads and multiplies its own pieces of the weights, and there is as little as can be between the
// steps.
//
//   linear   x --> the block's strips --> out
//   experts  x --route--> FC1: the block's strips of some experts --publish--> all the activations
//                    --> FC2: the block's strips of the output, for every expert --> out
//
// A block has all that its outputs add up, so nothing follows FC2.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cuda/atomic>

#include "cuda/gemv/pieces.cuh"
#include "cuda/gemv/slots.cuh"
#include "cuda/gemv/tokens.cuh"
#include "cuda/layer/epilogue/activation.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/ptx/launch.cuh"

namespace moesaic::gpu {

constexpr int kStripPairs = kStripRows / 2;
constexpr int kFc2Threads = warps_of_gemm(1) * kWarpLanes;

__device__ inline void store_pair(const GemvParams& params, int token, int column, float2 results) {
  const StridedMatrix& out = params.call.out;
  const uint32_t pair = round_pair(results.x, results.y, out.dtype == DType::kFp16);
  const int num_columns = params.spec.layout.output_columns();
  if (column < num_columns) out.at<uint16_t>(token, column) = pair;
  if (column + 1 < num_columns) out.at<uint16_t>(token, column + 1) = pair >> 16;
}

template <class Weights>
__device__ void start_launch(const GemvParams& params) {
  if (params.call.beside != Beside::kNextLaunch) ptx::allow_next_kernel();
  prefetch_early(params.prefetches, kGemvThreads - 1 - threadIdx.x);
  if (!ptx::kIsBeforeHopper && is_row_major(Weights::kPacking) && threadIdx.x == 0)
    ptx::prefetch_map(params.weight_maps[0].routed);
}

template <class Weights>
__global__ void __launch_bounds__(kGemvThreads, 1) linear_gemv(const __grid_constant__ GemvParams params) {
  start_launch<Weights>(params);
  GemvShared& shared = gemv_shared();
  const BlockShare share = BlockShare::of<true>(params.plan, static_cast<int>(blockIdx.x), 1);
  Pieces<Weights, true> pieces(params, shared);
  pieces.deal(share);
  ptx::wait_for_earlier_kernels();
  if (share.fc1.num_strips == 0) return;
  convert_tokens<Weights, true>(params, shared);  // First, or x would queue behind the weights.
  pieces.start();
  __syncwarp();
  GemvBarrier::sync();
  pieces.template multiply<0>();
  GemvBarrier::sync();

  const int num_tokens = params.call.num_tokens, pair_idx = static_cast<int>(threadIdx.x % kStripPairs);
#pragma unroll 1
  for (int idx = threadIdx.x / kStripPairs; idx < share.fc1.num_strips * num_tokens;
       idx += kGemvThreads / kStripPairs) {
    const int own_strip = quotient(idx, num_tokens), token = idx - own_strip * num_tokens;
    store_pair(params, token, (share.fc1.first + own_strip) * kStripRows + 2 * pair_idx,
               add_parts<Weights, 0>(params, shared, share.fc1, own_strip, num_tokens, token, pair_idx));
  }
}

// A live slot's strips follow one another, and so do their activations.
__device__ inline int first_activation(const GemvParams& params, int strip_idx) {
  return strip_idx * (params.spec.layout.kind == LayerKind::kGatedExperts ? kStripPairs : kStripRows);
}

template <class Weights>
__device__ void publish_activations(const GemvParams& params, GemvShared& shared, const GemmShare& share) {
  const int pair_idx = static_cast<int>(threadIdx.x % kStripPairs);
  const auto as_word = [](float value) { return __float_as_uint(value == 0 ? -0.0F : value); };
#pragma unroll 1
  for (int own_strip = threadIdx.x / kStripPairs; own_strip < share.num_strips;
       own_strip += kGemvThreads / kStripPairs) {
    const float2 pair = add_parts<Weights, 0>(params, shared, share, own_strip, 1, 0, pair_idx);
    LaneResults<1> results{float4{pair.x, 0, pair.y, 0}};
    activate(params.spec.activation, results);
    const bool is_gated = params.spec.layout.kind == LayerKind::kGatedExperts;
    const int idx = first_activation(params, share.first + own_strip) + (is_gated ? pair_idx : 2 * pair_idx);
    publish(activation_word(params, idx), as_word(results[0].x));
    if (!is_gated) publish(activation_word(params, idx + 1), as_word(results[0].z));
  }
}

// Every warp gets the same: a block that has published no activations, or else the count of blocks.
__device__ inline int missing_block(const GemvParams& params, GemvShared& shared, int num_live) {
  if (own_warp() == kLastWarp) {
    const int missing = missing_share(params.plan.num_blocks, [&](int block_idx) {
      const Span strips =
          even_part(num_live * params.plan.gemms[0].num_strips, params.plan.num_blocks, block_idx);
      return strips.count > 0 && peek(activation_word(params, first_activation(params, strips.first))) == 0;
    });
    if (own_lane() == 0) shared.missing = missing;
  }
  GemvBarrier::sync();
  return shared.missing;
}

// For a warp, once its block has read and published all that it will.
__device__ inline void clear_if_last(const GemvParams& params, int num_live) {
  Counters& counters = *params.counters;
  const int lane = own_lane();
  const cuda::atomic_ref<int, cuda::thread_scope_device> departed(counters.num_departed);
  if (ptx::uniform(lane == 0 ? departed.fetch_add(1, cuda::memory_order_acq_rel) + 1 : 0) <
      params.plan.num_blocks)
    return;
  __syncwarp();
  const int num_words =
      kMaxRoutedTokens + kMaxExperts + round_up(num_live * params.plan.slot_activations, 2 * kLaneColumns);
#pragma unroll 4
  for (int idx = lane; 4 * idx < num_words; idx += kWarpLanes)
    reinterpret_cast<uint4*>(params.published)[idx] = {};
  __syncwarp();
  if (lane == 0) counters.num_departed = 0, ptx::add_release(&counters.num_launches, 1);
}

// Sixteen lanes take a pair of the output's columns, a live slot each.
template <class Weights>
__device__ void add_slots(const GemvParams& params, GemvShared& shared, const BlockShare& share) {
  const LayerCall& call = params.call;
  const int live_idx = static_cast<int>(threadIdx.x % kMaxGemvSlots);
  const Span strips =
      even_part(params.plan.gemms[1].num_strips, params.plan.num_blocks, static_cast<int>(blockIdx.x));
  if (call.shared_results.data != nullptr)
    ptx::wait_for_earlier_kernels();  // Their launch may be running beside this one.
#pragma unroll 1
  for (unsigned item = threadIdx.x / kMaxGemvSlots; item < strips.count * kStripPairs;
       item += kFc2Threads / kMaxGemvSlots) {
    const int idx = static_cast<int>(item / kStripPairs), pair_idx = static_cast<int>(item % kStripPairs);
    const int column = (strips.first + idx) * kStripRows + 2 * pair_idx;
    float2 sum{};
    if (live_idx == 0 && call.shared_results.data != nullptr && column < params.spec.layout.hidden) {
      const float2 given =
          widen_pair(*reinterpret_cast<const uint32_t*>(&call.shared_results.at<uint16_t>(0, column)), false);
      sum = {given.x * shared.slot_weights[call.top_k], given.y * shared.slot_weights[call.top_k]};
    }
    if (live_idx < share.num_live) {
      const float weight = shared.slot_weights[shared.live[live_idx].slot];
      const float2 pair =
          add_parts<Weights, 1>(params, shared, share.fc2, idx * share.num_live + live_idx, 1, 0, pair_idx);
      sum = {fmaf(weight, pair.x, sum.x), fmaf(weight, pair.y, sum.y)};
    }
#pragma unroll
    for (int distance = 1; distance < kMaxGemvSlots; distance *= 2)
      sum = {sum.x + __shfl_xor_sync(ptx::kAllLanes, sum.x, distance),
             sum.y + __shfl_xor_sync(ptx::kAllLanes, sum.y, distance)};
    if (live_idx == 0) store_pair(params, 0, column, sum);
  }
}

template <class Weights>
__global__ void __launch_bounds__(kGemvThreads, 1) experts_gemv(const __grid_constant__ GemvParams params) {
  start_launch<Weights>(params);
  GemvShared& shared = gemv_shared();
  Pieces<Weights, false> pieces(params, shared);
  BlockShare share = BlockShare::of<false>(params.plan, static_cast<int>(blockIdx.x), params.call.top_k);
  if (params.call.beside != Beside::kLaunchBefore) ptx::wait_for_earlier_kernels();
  // The launch beside this one starts only now, and so need not wait for earlier kernels itself.
  if (params.call.beside == Beside::kNextLaunch) ptx::allow_next_kernel();
  Slots slots(params, shared);
  slots.find([&] {
    convert_tokens<Weights, false>(params, shared);
    pieces.deal(share);  // Usually every slot is live.
  });

  // This ends however few blocks are running: one that has waited for long does a missing block's share of
  // FC1 itself.
#pragma unroll 1
  for (int block_idx = blockIdx.x, patience = kPatience;; patience = 1) {
    if (const int num_live = shared.num_live; num_live != share.num_live || patience < kPatience) {
      share = BlockShare::of<false>(params.plan, block_idx, num_live);
      if (block_idx == params.plan.num_blocks) share.fc1 = {};
      pieces.deal(share);
    }
    pieces.start();
    __syncwarp();
    pieces.template multiply<0>();
    GemvBarrier::sync();
    publish_activations<Weights>(params, shared, share.fc1);
    __syncwarp();
    if (patience == kPatience) slots.weigh();
    if (GemvBarrier::all(share.fc2.num_strips == 0 ||
                         convert_activations<Weights>(params, shared, share.num_live, 2 * patience)))
      break;
    pieces.drain();
    block_idx = missing_block(params, shared, share.num_live);
  }
  if (own_warp() == kLastWarp) return clear_if_last(params, share.num_live);
  pieces.template multiply<1>();
  ptx::NamedBarrier<1, kFc2Threads>::sync();
  add_slots<Weights>(params, shared, share);
}

template <class Weights>
const void* gemv_kernel_of(const ExpertLayout& layout) {
  return reinterpret_cast<const void*>(layout.is_linear() ? linear_gemv<Weights> : experts_gemv<Weights>);
}

}  // namespace moesaic::gpu
