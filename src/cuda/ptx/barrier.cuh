// Barriers and fences.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "common/build_info.h"
#include "cuda/ptx/chip.cuh"

namespace moesaic::ptx {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An mbarrier in shared memory. A phase ends when all its arrivals, and any bytes expected, are in.
class Barrier {
 public:
  __device__ void init(uint32_t num_arrivals) { cuda::ptx::mbarrier_init(&state_, num_arrivals); }
  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state_); }
  __device__ void arrive(uint32_t count) { cuda::ptx::mbarrier_arrive(&state_, count); }
  __device__ void arrive_expecting(uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state_, bytes);
  }
  __device__ void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&state_)),
                 "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's copy_16_bytes() so far have landed. CUDA 12.8's CCCL has no form of this.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&state_)) : "memory");
  }
  // Whether that phase has ended. It never sleeps.
  __device__ bool test(uint32_t parity) { return cuda::ptx::mbarrier_test_wait_parity(&state_, parity); }
  __device__ void wait(uint32_t parity) {
    while (!has_passed(parity)) {
    }
  }

 private:
  // From Hopper on, this may sleep until it has.
  __device__ bool has_passed(uint32_t parity) {
    return kIsBeforeHopper ? test(parity) : cuda::ptx::mbarrier_try_wait_parity(&state_, parity);
  }

  uint64_t state_;
};

// One of the block's numbered barriers, for kNumThreads of its threads that all wait at one place in the
// code.
template <int kId, int kNumThreads>
struct NamedBarrier {
  static __device__ void sync() { asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kNumThreads) : "memory"); }
  // The same, and tells whether all of them have brought true.
  static __device__ bool all(bool is_true) {
    uint32_t result = 0;
    asm volatile(
        "{ .reg .pred own, all;\n"
        "  setp.ne.u32 own, %1, 0;\n"
        "  bar.red.and.pred all, %2, %3, own;\n"
        "  selp.u32 %0, 1, 0, all; }"
        : "=r"(result)
        : "r"(uint32_t{is_true}), "n"(kId), "n"(kNumThreads)
        : "memory");
    // Otherwise ptxas may take a loop that this ends for divergent, and all that follows it.
    return __shfl_sync(UINT32_MAX, result, 0) != 0;
  }
};

// The same for warps that come to it from different places, which that form does not allow.
template <int kId, int kNumThreads>
struct UnalignedBarrier {
  static __device__ void sync() {
    // Now and then, racecheck misses a warp's part in a single one.
    for (int pass = 0; pass < (build::kForRacecheck ? 2 : 1); ++pass)
      asm volatile("barrier.sync %0, %1;" ::"n"(kId), "n"(kNumThreads) : "memory");
  }
  static __device__ bool all(bool is_true) {
    uint32_t result = 0;
    asm volatile(
        "{ .reg .pred own, all;\n"
        "  setp.ne.u32 own, %1, 0;\n"
        "  barrier.red.and.pred all, %2, %3, own;\n"
        "  selp.u32 %0, 1, 0, all; }"
        : "=r"(result)
        : "r"(uint32_t{is_true}), "n"(kId), "n"(kNumThreads)
        : "memory");
    return result != 0;
  }
};

// Orders ordinary accesses to shared memory with those of bulk copies and wgmma.
__device__ inline void fence_async_proxy() {
  if constexpr (!kIsBeforeHopper) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

// The same, for global memory too.
__device__ inline void fence_all_async_proxy() { cuda::ptx::fence_proxy_async(); }

// Adds to a counter in global memory, after all the writes that this thread has made or has waited
// for. Unlike an atomic_ref's fetch_add, it asks for no reply.
__device__ inline void add_release(int* counter, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

// The same in two steps, so that several additions can share one fence.
__device__ inline void fence_release() {
  if constexpr (kIsBeforeHopper) {
    __threadfence();
  } else {
    asm volatile("fence.release.gpu;" ::: "memory");
  }
}
__device__ inline void add_relaxed(int* counter, int value) {
  asm volatile("red.relaxed.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

}  // namespace moesaic::ptx
