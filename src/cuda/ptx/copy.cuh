// Moving data: asynchronous copies from global to shared memory, prefetches, and predicated stores.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/ptx/barrier.cuh"

namespace moesaic::ptx {

enum class L2Policy : uint64_t {};

__device__ inline L2Policy l2_policy(bool evict_first) {
  uint64_t first = 0, normal = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return L2Policy{evict_first ? first : normal};
}

// CCCL's form of this takes no cache policy.
__device__ inline void copy_bulk(void* to, const void* from, int bytes, Barrier& landed, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&landed)),
        "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// The box of `map` that starts at `place`, whose x runs along the rows.
__device__ inline void copy_box(void* to, const CUtensorMap& map, int3 place, Barrier& landed,
                                L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.tile.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(place.x), "r"(place.y), "r"(place.z),
        "r"(shared_address(&landed)), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// If `is_wanted`, copies 16 bytes past L1, or writes zeros without reading if `as_zeros`.
__device__ inline void copy_16_bytes(void* to, const void* from, bool is_wanted, bool as_zeros) {
  asm volatile(
      "{ .reg .pred wanted, zeros;\n"
      "  setp.ne.u32 wanted, %2, 0;\n"
      "  setp.ne.u32 zeros, %3, 0;\n"
      "  @wanted cp.async.cg.shared.global [%0], [%1], 16, zeros; }"
      :
      : "r"(shared_address(to)), "l"(from), "r"(uint32_t{is_wanted}), "r"(uint32_t{as_zeros})
      : "memory");
}

// For weights: L2 fetches what follows too, while the DRAM page is open. The offset, of both addresses, takes
// no register.
template <int kOffset>
__device__ void stream_16_bytes(uint32_t to, const void* from, bool is_wanted) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "  setp.ne.u32 wanted, %2, 0;\n"
      "  @wanted cp.async.cg.shared.global.L2::256B [%0 + %3], [%1 + %3], 16; }"
      :
      : "r"(to), "l"(from), "r"(uint32_t{is_wanted}), "n"(kOffset)
      : "memory");
}

// The same, but it reads only the first `bytes`, and the rest are zeros.
__device__ inline void stream_up_to_16_bytes(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

__device__ inline void copy_4_bytes(void* to, const void* from, bool is_wanted) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "  setp.ne.u32 wanted, %2, 0;\n"
      "  @wanted cp.async.ca.shared.global [%0], [%1], 4; }"
      :
      : "r"(shared_address(to)), "l"(from), "r"(uint32_t{is_wanted})
      : "memory");
}

// For this thread's copy_4_bytes() and copy_16_bytes().
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Before Hopper a thread would have to ask for each line, which takes longer than is gained.
__device__ inline void prefetch_to_l2(const void* from, int bytes) {
  if constexpr (!kIsBeforeHopper)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Four words that other blocks may be writing with store_if(). Each comes whole. If they are not wanted,
// `words` stay as they are.
__device__ inline void load_relaxed_if(bool is_wanted, const void* from, uint4& words) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "  setp.ne.u32 wanted, %5, 0;\n"
      "  @wanted ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(uint32_t{is_wanted})
      : "memory");
}

// One word or two, and otherwise a zero for the second. If they are not wanted, the first is all ones.
__device__ inline uint2 load_words_if(bool is_wanted, bool has_two, const uint32_t* from) {
  uint2 words{UINT32_MAX, 0};
  asm volatile(
      "{ .reg .pred one, two;\n"
      "  setp.ne.u32 one, %3, 0;\n"
      "  setp.ne.u32 two, %4, 0;\n"
      "  @one ld.global.u32 %0, [%2];\n"
      "  @two ld.global.v2.u32 {%0, %1}, [%2]; }"
      : "+r"(words.x), "+r"(words.y)
      : "l"(from), "r"(uint32_t{is_wanted && !has_two}), "r"(uint32_t{is_wanted && has_two})
      : "memory");
  return words;
}

// Adds 1 to a count in shared memory.
__device__ inline void count_if(bool is_wanted, int* count) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %1, 0; @wanted red.shared.add.u32 [%0], 1; }"
               :
               : "r"(shared_address(count)), "r"(uint32_t{is_wanted})
               : "memory");
}

// As a plain `if`, this becomes a branch around the store and all that leads to it. Nothing in the thread
// reads these stores back, so they do not make the compiler reload other memory.
__device__ inline void store_if(bool is_wanted, void* to, uint32_t word) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "  setp.ne.u32 wanted, %2, 0;\n"
      "  @wanted st.relaxed.gpu.global.u32 [%0], %1; }"
      :
      : "l"(to), "r"(word), "r"(uint32_t{is_wanted}));
}

__device__ inline void store_if(bool is_wanted, void* to, uint4 words) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "  setp.ne.u32 wanted, %5, 0;\n"
      "  @wanted st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4}; }"
      :
      : "l"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(uint32_t{is_wanted}));
}

__device__ inline void store_if(bool is_wanted, void* to, float2 pair) {
  asm volatile(
      "{ .reg .pred wanted;\n"
      "  setp.ne.u32 wanted, %3, 0;\n"
      "  @wanted st.global.v2.f32 [%0], {%1, %2}; }"
      :
      : "l"(to), "f"(pair.x), "f"(pair.y), "r"(uint32_t{is_wanted}));
}

// Adds a pair of 16-bit numbers, atomically and with no reply.
template <bool kIsFp16>
__device__ void add_pair_if(bool is_wanted, void* to, uint32_t pair) {
  if constexpr (kIsFp16) {  // NOLINT(bugprone-branch-clone): the instructions differ.
    asm volatile(
        "{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted red.global.add.noftz.f16x2 [%0], %1; }"
        :
        : "l"(to), "r"(pair), "r"(uint32_t{is_wanted}));
  } else {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted red.global.add.noftz.bf16x2 [%0], %1; }"
        :
        : "l"(to), "r"(pair), "r"(uint32_t{is_wanted}));
  }
}

}  // namespace moesaic::ptx
