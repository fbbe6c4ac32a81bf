// Hopper's stand-in for ptx/tcgen05.cuh, which says what each function does.
//
// Tensor memory is larger than shared memory, so a block borrows it from a pool in global memory, full of
// NaNs. The bits of an address above its lane say which. Work is put off for as long as the ISA allows:
// stores until their wait, and MMAs until a commit. So a missing wait, or an operand that is overwritten
// early, gives wrong sums. Whatever the ISA forbids traps. Only the fences go unchecked.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/warp.cuh"
#include "format/tcgen05_model.h"

namespace moesaic::ptx {

constexpr bool kRunsTcgen05 = true;

namespace emulation {

using tcgen05::Cell;
using tcgen05::kLanes;
using tcgen05::Shape;

constexpr int kPoolShift = 23;
constexpr int kPoolSize = 144;  // A Hopper's SMs.
constexpr int kMaxWarps = 32, kMaxTokens = 256;
constexpr int kMaxPendingStores = 16, kMaxPendingMmas = 64;  // More than these trap too.
constexpr int kRunK = 16;  // Numbers along K that share a scale in every kind.

__device__ inline void require(bool holds) {
  if (!holds) __trap();
}

struct PendingStore {
  std::array<Fragment, kWarpLanes> words;
  uint32_t address;
  Shape shape;
};

struct PendingMma {
  tcgen05::Mma operands;
  tcgen05::Kind kind;
  tcgen05::Source source;
};

struct Memory {
  alignas(16) std::array<std::array<uint32_t, kLanes>, tcgen05::kColumns> cells;
  alignas(16) std::array<std::array<float, kRunK>, kMaxTokens> token_values;
  std::array<float, kMaxTokens> token_scales;
  std::array<std::array<PendingStore, kMaxPendingStores>, kMaxWarps> stores;
  std::array<int, kMaxWarps> num_stores;
  std::array<PendingMma, kMaxPendingMmas> mmas;
  int num_mmas;
  int num_columns;  // Zero while no block has it.
  int owner_warp;
};

static __device__ Memory pool[kPoolSize];  // NOLINT(modernize-avoid-c-arrays)

__device__ inline Memory& memory_of(uint32_t address) {
  require(address >> kPoolShift < kPoolSize);
  return pool[address >> kPoolShift];
}

__device__ inline Cell cell_at(uint32_t address, Cell offset = {}) {
  return {static_cast<int>(tcgen05::field(address, 16, kPoolShift - 16)) + offset.lane,
          static_cast<int>(tcgen05::field(address, 0, 16)) + offset.column};
}

__device__ inline uint32_t& word_at(uint32_t address, Cell offset) {
  Memory& memory = memory_of(address);
  const auto [lane, column] = cell_at(address, offset);
  require(lane < kLanes && column < memory.num_columns);
  return memory.cells[column][lane];
}

// For a load or a store, which a converged warp makes at one address, and in its own quarter.
__device__ inline uint32_t& own_word(uint32_t address, Shape shape, int reg) {
  const Cell offset = tcgen05::cell_of(shape, lane_idx(), reg);
  require(address == uniform(address) && cell_at(address).lane % kStripRows == 0 &&
          cell_at(address, offset).lane / kWarpLanes == warp_idx() % tcgen05::kQuarters);
  return word_at(address, offset);
}

__device__ inline uint32_t shared_word(uint32_t address) {
  const void* word = __cvta_shared_to_generic(address);
  extern __shared__ __align__(1024) std::byte shared_memory[];
  uint32_t num_bytes = 0;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(num_bytes));
  require(address - shared_address(shared_memory) < num_bytes);
  return *static_cast<const volatile uint32_t*>(word);
}

// Of a run of K from `first_k` on. word_of(idx) gives the words of the operand's row.
template <class WordOf>
__device__ void decode_run(const tcgen05::Instruction& instruction, tcgen05::Element element, int first_k,
                           WordOf word_of, float* values) {
  const int word_elements = 32 / instruction.element_bits();
#pragma unroll 1
  for (int k = 0; k < kRunK; k += word_elements) {
    const uint32_t word = word_of((first_k + k) / word_elements);
#pragma unroll 1
    for (int idx = 0; idx < word_elements; ++idx) values[k + idx] = instruction.value(element, word, idx);
  }
}

__device__ inline float scale_of(const tcgen05::Instruction& instruction, uint32_t address, int row,
                                 int first_byte, int k) {
  if (!has_scales(instruction.kind)) return 1;
  require(cell_at(address).lane == 0 && cell_at(address).column % tcgen05::kScaleColumns == 0);
  const uint32_t word = word_at(address, tcgen05::scales_cell(row, 0));
  for (int quarter = 1; quarter < tcgen05::kQuarters; ++quarter)
    require(word_at(address, tcgen05::scales_cell(row, quarter)) == word);
  const auto scale = instruction.scale(word, first_byte, k);
  require(scale.has_value());
  return *scale;
}

// A lane's row of sums += its run of weights times every token's, which have been decoded.
__device__ inline void add_run(const Memory& memory, const std::array<float, kRunK>& weights,
                               float weight_scale, int num_tokens, bool adds, uint32_t* sums) {
  constexpr int kBatch = 4;  // Their loads overlap.
#pragma unroll 1
  for (int first = 0; first < num_tokens; first += kBatch) {
    std::array<float, kBatch> totals;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) totals[i] = adds ? __uint_as_float(sums[(first + i) * kLanes]) : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float sum = 0;
#pragma unroll
      for (int k = 0; k < kRunK; ++k) sum = fmaf(weights[k], memory.token_values[first + i][k], sum);
      // In FP32, two scales' product could overflow where the result does not.
      totals[i] += static_cast<float>(double{weight_scale} * memory.token_scales[first + i] * sum);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sums[(first + i) * kLanes] = __float_as_uint(totals[i]);
  }
}

__device__ __forceinline__ void run(const PendingMma& pending) {
  const tcgen05::Mma& mma = pending.operands;
  Memory& memory = memory_of(mma.sums);
  const bool has_shared_weights = pending.source == tcgen05::Source::kSharedMemory;
  const auto weights_address = static_cast<uint32_t>(mma.weights);
  const auto decoded = tcgen05::decode_instruction(pending.kind, mma.instruction);
  const auto tokens = tcgen05::decode_rows(mma.tokens),
             weights = has_shared_weights ? tcgen05::decode_rows(mma.weights) : tokens;
  require(decoded && tokens && weights);
  const tcgen05::Instruction instruction = *decoded;
  const Cell first_sum = cell_at(mma.sums);
  require(first_sum.lane == 0 && first_sum.column % tcgen05::kColumnAlignment == 0 &&
          first_sum.column + instruction.num_tokens <= memory.num_columns);
  require(has_shared_weights || cell_at(weights_address).column % tcgen05::kStepColumns == 0);
#pragma unroll 1
  for (int k = 0; k < instruction.k(); k += kRunK) {
    __syncwarp();
#pragma unroll 1
    for (int token = lane_idx(); token < instruction.num_tokens; token += kWarpLanes) {
      decode_run(
          instruction, instruction.tokens, k,
          [&](int idx) { return shared_word(tokens->address(token, 4 * idx)); },
          memory.token_values[token].data());
      memory.token_scales[token] =
          scale_of(instruction, mma.token_scales, token, instruction.token_scale_byte, k);
    }
    __syncwarp();
#pragma unroll 1
    for (int row = lane_idx(); row < kLanes; row += kWarpLanes) {
      std::array<float, kRunK> values;
      decode_run(
          instruction, instruction.weights, k,
          [&](int idx) {
            return has_shared_weights ? shared_word(weights->address(row, 4 * idx))
                                      : word_at(weights_address, {row, idx});
          },
          values.data());
      add_run(memory, std::array(values),
              scale_of(instruction, mma.weight_scales, row, instruction.weight_scale_byte, k),
              instruction.num_tokens, mma.adds || k > 0, &word_at(mma.sums, {row, 0}));
    }
  }
}

// ptxas 13.0 crashes on a call from a warp that has given registers up.
__device__ __forceinline__ void run_pending_mmas(uint32_t address) {
  Memory& memory = memory_of(address);
  __syncwarp();
#pragma unroll 1
  for (int idx = 0; idx < memory.num_mmas; ++idx) run(PendingMma(memory.mmas[idx]));
  __syncwarp();
  if (lane_idx() == 0) memory.num_mmas = 0;
  __syncwarp();
}

__device__ inline void put_off_mma(const PendingMma& mma) {
  Memory& memory = memory_of(mma.operands.sums);
  require(warp_idx() == memory.owner_warp);  // Only one thread's MMAs are in order.
  require(uniform(memory.num_mmas) < kMaxPendingMmas);
  if (lane_idx() == 0) memory.mmas[memory.num_mmas++] = mma;
  __syncwarp();
}

__device__ __forceinline__ void run_pending_stores(uint32_t address) {
  Memory& memory = memory_of(address);
  const int warp = warp_idx();
#pragma unroll 1
  for (int idx = 0; idx < memory.num_stores[warp]; ++idx) {
    const PendingStore& store = memory.stores[warp][idx];
    for (int reg = 0; const uint32_t word : store.words[lane_idx()])
      own_word(store.address, store.shape, reg++) = word;
  }
  __syncwarp();
  if (lane_idx() == 0) memory.num_stores[warp] = 0;
  __syncwarp();
}

__device__ __forceinline__ void put_off_store(uint32_t address, Shape shape, Fragment words) {
  Memory& memory = memory_of(address);
  const int warp = warp_idx();
  require(address == uniform(address) && memory.num_stores[warp] < kMaxPendingStores);
  PendingStore& store = memory.stores[warp][memory.num_stores[warp]];
  store.words[lane_idx()] = words;
  __syncwarp();
  if (lane_idx() == 0) store.address = address, store.shape = shape, ++memory.num_stores[warp];
  __syncwarp();
}

}  // namespace emulation

class TensorMemory {
 public:
  static __device__ void allocate(uint32_t& address, int num_columns) {
    using namespace emulation;  // NOLINT(google-build-using-namespace)
    require(num_columns >= 32 && num_columns <= tcgen05::kColumns && __popc(num_columns) == 1);
    int idx = static_cast<int>(blockIdx.x) % kPoolSize;
    // Blocks that exit without freeing theirs use the pool up.
    for (int tries = 0; lane_idx() == 0 && atomicCAS(&pool[idx].num_columns, 0, num_columns) != 0; ++tries) {
      require(tries < 1 << 24);
      idx = (idx + 1) % kPoolSize;
    }
    idx = uniform(idx);
    __threadfence();
    Memory& memory = pool[idx];
    for (int column = 0; column < num_columns; ++column)
      reinterpret_cast<uint4*>(memory.cells[column].data())[lane_idx()] = {~0U, ~0U, ~0U, ~0U};
    const int warp = warp_idx();
    if (lane_idx() == 0) memory.owner_warp = warp, address = idx << kPoolShift;
    __syncwarp();
  }

  __device__ explicit TensorMemory(uint32_t address) : address_(address) {}
  [[nodiscard]] __device__ uint32_t at(int lane, int column) const {
    return address_ + tcgen05::address_of(lane, column);
  }

  __device__ void free(int num_columns) const {
    emulation::Memory& memory = emulation::memory_of(address_);
    emulation::require(num_columns == memory.num_columns && warp_idx() == memory.owner_warp &&
                       memory.num_mmas == 0 && memory.num_stores[lane_idx()] == 0);
    __syncwarp();
    __threadfence();
    if (lane_idx() == 0) atomicExch(&memory.num_columns, 0);
  }

  static __device__ void fence_before_sync() {}
  static __device__ void fence_after_sync() {}

  __device__ void store_fragment(uint32_t to, const Fragment& words) const {
    emulation::put_off_store(to, tcgen05::Shape::k16x128b, words);
  }
  __device__ void store_lanes(uint32_t to, const Fragment& words) const {
    emulation::put_off_store(to, tcgen05::Shape::k32x32b, words);
  }
  __device__ void wait_for_stores() const { emulation::run_pending_stores(address_); }

  [[nodiscard]] __device__ std::array<float, 8> load_sums(uint32_t from) const {
    std::array<float, 8> sums;
#pragma unroll
    for (int reg = 0; reg < 8; ++reg)
      sums[reg] = __uint_as_float(emulation::own_word(from, tcgen05::Shape::k16x256b, reg));
    return sums;
  }

  template <tcgen05::Form kForm>
  __device__ void multiply(const tcgen05::AtomOperands& atom) const {
#pragma unroll 1
    for (int step = 0; step < kForm.steps; ++step)
      emulation::put_off_mma({tcgen05::step_of(kForm, atom, step), kForm.kind, kForm.source});
  }

  __device__ void commit(Barrier& barrier) const {
    emulation::run_pending_mmas(address_);
    if (lane_idx() == 0) barrier.arrive();
  }

 private:
  uint32_t address_;
};

}  // namespace moesaic::ptx
