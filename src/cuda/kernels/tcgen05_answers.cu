#include <cstddef>
#include <cstdint>
#include <utility>

#include "cuda/kernels/ask.cuh"
#include "cuda/known_answers.h"
#include "cuda/ptx/tcgen05.cuh"
#include "plan/tensor_memory.h"

namespace moesaic::gpu {
namespace {

using ptx::TensorMemory;
using tcgen05::kLanes;
using tcgen05::kTestTokens;

__device__ tcgen05::Question question;
__device__ tcgen05::Answer block_answer;

struct Shared {
  std::array<std::byte, std::size_t{kLanes} * kLineBytes> weights;
  std::array<std::byte, std::size_t{kTestTokens} * kLineBytes> tokens;
  ptx::Barrier summed;
  uint32_t address;
};

// The operands lie as in the engine's first buffer, and the sums after it.
constexpr int kSumsColumn = tcgen05::kBufferColumns, kNumColumns = 2 * kSumsColumn;

// The MMAs take microseconds.
__device__ bool passes_soon(ptx::Barrier& barrier) {
#pragma unroll 1
  for (int tries = 0; tries < 1'000'000; ++tries) {
    if (barrier.test(0)) return true;
    __nanosleep(1000);
  }
  return false;
}

[[maybe_unused]] __device__ void copy_row(std::byte* rows, int row, const tcgen05::Question::Row& words,
                                          int row_bytes) {
#pragma unroll 1
  for (int idx = 0; idx < row_bytes / 4; ++idx)
    reinterpret_cast<uint32_t*>(rows + swizzled_offset(row, idx / 4, row_bytes))[idx % 4] = words[idx];
}

[[maybe_unused]] __device__ void store_weights(TensorMemory memory, int first_lane, int num_steps) {
  const int g = ptx::lane_idx() / 4, t = ptx::lane_idx() % 4;
#pragma unroll 1
  for (int lane = first_lane; lane < first_lane + kWarpLanes; lane += kStripRows) {
    const auto &low = question.weights[lane + g], &high = question.weights[lane + g + 8];
#pragma unroll 1
    for (int column = 0; column < num_steps * tcgen05::kStepColumns; column += tcgen05::kStepColumns) {
      memory.store_fragment(memory.at(lane, column),
                            {low[column + t], high[column + t], low[column + t + 4], high[column + t + 4]});
    }
  }
}

[[maybe_unused]] __device__ void store_scales(TensorMemory memory, uint32_t to,
                                              const std::array<uint32_t, kLanes>& scales) {
  const uint32_t* own = &scales[ptx::lane_idx()];
  memory.store_lanes(to, {own[0], own[kWarpLanes], own[2 * kWarpLanes], own[3 * kWarpLanes]});
}

__device__ void load_answer(TensorMemory memory, int first_lane) {
  const int g = ptx::lane_idx() / 4, t = ptx::lane_idx() % 4;
#pragma unroll 1
  for (int lane = first_lane; lane < first_lane + kWarpLanes; lane += kStripRows) {
#pragma unroll 1
    for (int token = 0; token < kTestTokens; token += tcgen05::kTokenMultiple) {
      const auto sums = memory.load_sums(memory.at(lane, kSumsColumn + token));
#pragma unroll
      for (int i = 0; i < sums.size(); ++i)
        block_answer.sums[lane + g + i / 2 % 2 * 8][token + i / 4 * 8 + 2 * t + i % 2] = sums[i];
    }
  }
}

__device__ void sync_block() {
  TensorMemory::fence_before_sync();
  __syncthreads();
  TensorMemory::fence_after_sync();
}

template <tcgen05::Form kForm>
__device__ void start_mmas(Shared& shared, TensorMemory memory) {
  constexpr tcgen05::BufferLayout kBuffer(kForm);
  constexpr bool kIsShared = kForm.source == tcgen05::Source::kSharedMemory;
  const int row = ptx::thread_idx(), first_lane = ptx::warp_idx() * kWarpLanes;
  if (row < kTestTokens) copy_row(shared.tokens.data(), row, question.tokens[row], kForm.row_bytes());
  if (kIsShared) copy_row(shared.weights.data(), row, question.weights[row], kForm.row_bytes());
  __syncwarp();
  if (!kIsShared) store_weights(memory, first_lane, kForm.steps);
  if (has_scales(kForm.kind)) {
    store_scales(memory, memory.at(first_lane, kBuffer.weight_scales(0, 0)), question.weight_scales);
    store_scales(memory, memory.at(first_lane, kBuffer.token_scales(0)), question.token_scales);
  }
  memory.wait_for_stores();
  sync_block();
  if (first_lane != 0) return;
  ptx::fence_async_proxy();  // Here, as in the engine, and not where the rows were written.
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    memory.multiply<kForm>(
        {.weights = kIsShared ? ptx::shared_address(shared.weights.data()) : memory.at(0, 0),
         .tokens = ptx::shared_address(shared.tokens.data()),
         .sums = memory.at(0, kSumsColumn),
         .weight_scales = memory.at(0, kBuffer.weight_scales(0, 0)),
         .token_scales = memory.at(0, kBuffer.token_scales(0)),
         .num_tokens = kTestTokens,
         .adds = pass > 0});
  }
  memory.commit(shared.summed);
}

template <size_t kIdx>
__device__ void start_if_asked(Shared& shared, TensorMemory memory) {
  constexpr tcgen05::Form kForm = std::get<kIdx>(tcgen05::kForms);
  if (question.form_idx == kIdx) start_mmas<kForm>(shared, memory);
}

template <size_t... kIdx>
__global__ void __launch_bounds__(kLanes) answer_tcgen05(std::index_sequence<kIdx...> /*forms*/) {
  if constexpr (ptx::kRunsTcgen05) {
    extern __shared__ __align__(1024) std::byte shared_memory[];
    auto& shared = *reinterpret_cast<Shared*>(shared_memory);
    const int warp_idx = ptx::warp_idx();
    if (ptx::thread_idx() == 0) shared.summed.init(1);
    __syncwarp();
    if (warp_idx == 0) TensorMemory::allocate(shared.address, kNumColumns);
    sync_block();
    const TensorMemory memory(shared.address);
    (start_if_asked<kIdx>(shared, memory), ...);
    __syncthreads();
    const bool has_ended = __syncthreads_and(passes_soon(shared.summed)) != 0;
    TensorMemory::fence_after_sync();
    if (has_ended) load_answer(memory, warp_idx * kWarpLanes);
    sync_block();
    if (warp_idx != 0) return;
    memory.free(kNumColumns);
    if (ptx::lane_idx() == 0) block_answer.has_timed_out = !has_ended;
  }
}

}  // namespace

tcgen05::Answer answer_by_tcgen05(const tcgen05::Question& asked, int device_idx) {
  return ask(asked, question, block_answer, device_idx, [](cudaStream_t stream) {
    answer_tcgen05<<<1, kLanes, sizeof(Shared), stream>>>(std::make_index_sequence<tcgen05::kForms.size()>{});
  });
}

}  // namespace moesaic::gpu
