// SM100's tensor memory, and the instructions that use it. The emulated build replaces these, and nothing
// else. CUDA 13.0's own wrappers do not build for sm_100f.
#pragma once

#include <array>
#include <cstdint>

#include "common/build_info.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/warp.cuh"
#include "format/tcgen05.h"

#if MOESAIC_EMULATED_FAMILY == 100
#include "cuda/ptx/tcgen05_emulated.cuh"
#else

namespace moesaic::ptx {

#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH__ / 100 == 10
constexpr bool kRunsTcgen05 = true;
#else
constexpr bool kRunsTcgen05 = false;
#endif

// A block's columns. A whole warp calls each function. Addresses come from at().
class TensorMemory {
 public:
  // Waits until the SM has so many to spare, and leaves their address in shared memory. The block may
  // allocate only once.
  static __device__ void allocate(uint32_t& address, int num_columns) {
    asm volatile(
        "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;\n"
        "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"r"(shared_address(&address)),
        "r"(num_columns)
        : "memory");
  }

  __device__ explicit TensorMemory(uint32_t address) : address_(address) {}
  [[nodiscard]] __device__ uint32_t at(int lane, int column) const {
    return address_ + tcgen05::address_of(lane, column);
  }

  // For the warp that allocated them, before it exits.
  __device__ void free(int num_columns) const {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address_), "r"(num_columns)
                 : "memory");
  }

  // These order tensor memory's instructions with an arrival at a barrier, and with a wait at one.
  static __device__ void fence_before_sync() {
    asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
  }
  static __device__ void fence_after_sync() {
    asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
  }

  // One step of a strip's weights: 16 lanes by 8 columns.
  __device__ void store_fragment(uint32_t to, const Fragment& words) const {
    asm volatile("tcgen05.st.sync.aligned.16x128b.x2.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }

  // Each thread's words go to four columns of its own lane.
  __device__ void store_lanes(uint32_t to, const Fragment& words) const {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }

  __device__ void wait_for_stores() const { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

  // 16 lanes by 16 columns, as the accumulators of two mma.sync. It waits for them.
  [[nodiscard]] __device__ std::array<float, 8> load_sums(uint32_t from) const {
    std::array<float, 8> sums;
    asm volatile(
        "tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];\n"
        "tcgen05.wait::ld.sync.aligned;"
        : "=f"(sums[0]), "=f"(sums[1]), "=f"(sums[2]), "=f"(sums[3]), "=f"(sums[4]), "=f"(sums[5]),
          "=f"(sums[6]), "=f"(sums[7])
        : "r"(from)
        : "memory");
    return sums;
  }

  // Starts an atom's MMAs. One thread issues them, and always the same one.
  template <tcgen05::Form kForm>
  __device__ void multiply(const tcgen05::AtomOperands& atom) const {
    if (!elect_one()) return;
#pragma unroll
    for (int step = 0; step < kForm.steps; ++step)
      issue<kForm.kind, kForm.source>(tcgen05::step_of(kForm, atom, step));
  }

  // Arrives once, when all the MMAs that the warp has started have ended.
  __device__ void commit(Barrier& barrier) const {
    if (!elect_one()) return;
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
                     shared_address(&barrier))
                 : "memory");
  }

 private:
  template <tcgen05::Kind kKind, tcgen05::Source kSource>
  static __device__ void issue(const tcgen05::Mma& mma) {
    using enum tcgen05::Kind;
    constexpr bool kIsShared = kSource == tcgen05::Source::kSharedMemory;
    // An instruction's name must be a literal.
#define MOESAIC_ISSUE(kind, weights_operand, scale_operands)                                            \
  asm volatile(                                                                                         \
      "{ .reg .pred adds; setp.ne.u32 adds, %7, 0;\n"                                                   \
      "  tcgen05.mma.cta_group::1.kind::" kind " [%0], " weights_operand ", %3, %4, " scale_operands    \
      "adds; }" ::"r"(mma.sums),                                                                        \
      "l"(mma.weights), "r"(static_cast<uint32_t>(mma.weights)), "l"(mma.tokens), "r"(mma.instruction), \
      "r"(mma.weight_scales), "r"(mma.token_scales), "r"(uint32_t{mma.adds})                            \
      : "memory")
    // NOLINTBEGIN(bugprone-branch-clone): the instructions differ.
    if constexpr (kKind == kF16 && kIsShared) {
      MOESAIC_ISSUE("f16", "%1", "");
    } else if constexpr (kKind == kF16) {
      MOESAIC_ISSUE("f16", "[%2]", "");
    } else if constexpr (kKind == kF8f6f4 && kIsShared) {
      MOESAIC_ISSUE("f8f6f4", "%1", "");
    } else if constexpr (kKind == kMxf8f6f4 && kIsShared) {
      MOESAIC_ISSUE("mxf8f6f4.block_scale.block32", "%1", "[%5], [%6], ");
    } else if constexpr (kKind == kMxf8f6f4) {
      MOESAIC_ISSUE("mxf8f6f4.block_scale.block32", "[%2]", "[%5], [%6], ");
    } else if constexpr (kKind == kMxf4 && !kIsShared) {
      MOESAIC_ISSUE("mxf4.block_scale.block32", "[%2]", "[%5], [%6], ");
    } else {
      static_assert(kKind == kMxf4Nvf4 && !kIsShared);
      MOESAIC_ISSUE("mxf4nvf4.block_scale.block16", "[%2]", "[%5], [%6], ");
    }
    // NOLINTEND(bugprone-branch-clone)
#undef MOESAIC_ISSUE
  }

  uint32_t address_;
};

}  // namespace moesaic::ptx

#endif
