#include "cuda/known_answers.h"

#include <cstddef>
#include <utility>

#include "cuda/kernels/ask.cuh"
#include "cuda/ptx/block_scaled.cuh"

namespace moesaic::gpu {
namespace {

__device__ WarpTest warp_test;

__global__ void answer_in_place() {
  LaneTest& own = warp_test[threadIdx.x];
  if constexpr (ptx::kRunsScaledMma) {
    [&]<size_t... kIdx>(std::index_sequence<kIdx...>) {
      (ptx::scaled_mma<std::get<kIdx>(kScaledMmaForms)>(own.mmas[kIdx].sums.data(), own.mmas[kIdx].registers),
       ...);
    }(std::make_index_sequence<std::tuple_size_v<decltype(own.mmas)>>{});
  }
  own.fp4_codes = ptx::fp4_codes(own.values);
}

}  // namespace

WarpTest answer(const WarpTest& questions, int device_idx) {
  return ask(questions, warp_test, warp_test, device_idx,
             [](cudaStream_t stream) { answer_in_place<<<1, kWarpLanes, 0, stream>>>(); });
}

}  // namespace moesaic::gpu
