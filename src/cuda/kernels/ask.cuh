// Puts a known-answer test's question to a kernel, and waits for its answer.
#pragma once

#include "cuda/runtime.h"

namespace moesaic::gpu {

// The two places are __device__ variables, since freeing an allocation would wait for the whole device.
template <class Question, class Answer, class Launch>
Answer ask(const Question& question, const Question& question_place, const Answer& answer_place,
           int device_idx, Launch launch) {
  constexpr const char* kAction = "run a known-answer test (engine='mma' needs none)";
  const DeviceGuard guard(device_idx);
  const SideStream side;
  cudaStream_t stream = side.stream();
  Answer answer{};
  check(
      cudaMemcpyToSymbolAsync(question_place, &question, sizeof question, 0, cudaMemcpyHostToDevice, stream),
      kAction);
  launch(stream);
  check(cudaGetLastError(), kAction);
  check(cudaMemcpyFromSymbolAsync(&answer, answer_place, sizeof answer, 0, cudaMemcpyDeviceToHost, stream),
        kAction);
  check(cudaStreamSynchronize(stream), kAction);
  return answer;
}

}  // namespace moesaic::gpu
