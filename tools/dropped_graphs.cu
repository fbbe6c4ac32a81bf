// A hang in NVIDIA's driver, with none of moesaic's code: the reason for include/moesaic/graphs.h.
//
// Graphs whose kernels fill the GPU and use programmatic dependent launch are destroyed while they run on
// four streams. With driver 580, one kernel then never gets past griddepcontrol.wait. Each option ends that.
//
//   nvcc -arch=sm_90 dropped_graphs.cu -o dropped_graphs
//   ./dropped_graphs [no-overlap | keep-graphs | sync-first | one-stream]     Start a few at once.

#include <cuda_runtime.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>

namespace {

constexpr int kNumGraphs = 120, kNumLayers = 6, kNumReplays = 5;

__global__ void fill_gpu() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  for (const long long start = clock64(); clock64() - start < 20'000;) {
  }
}

__global__ void do_nothing() {}

[[noreturn]] void end_with(const char* outcome, int status) {
  std::puts(outcome), std::fflush(stdout);
  std::_Exit(status);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) end_with(cudaGetErrorString(status), 2);
}

cudaGraphExec_t capture(const cudaLaunchConfig_t& config) {
  check(cudaStreamBeginCapture(config.stream, cudaStreamCaptureModeGlobal));
  for (int layer = 0; layer < kNumLayers; ++layer) {
    check(cudaLaunchKernelEx(&config, fill_gpu));
    do_nothing<<<1, 128, 0, config.stream>>>();
  }
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamEndCapture(config.stream, &graph));
  check(cudaGraphInstantiate(&executable, graph));
  check(cudaGraphDestroy(graph));
  return executable;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view option = argc > 1 ? argv[1] : "";
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, 0));
  const size_t shared_bytes = gpu.sharedMemPerBlockOptin - 2048;
  check(cudaFuncSetAttribute(fill_gpu, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  std::array<cudaStream_t, 5> streams{};  // The last one captures.
  for (cudaStream_t& stream : streams) check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = option == "no-overlap" ? 0 : 1;
  const cudaLaunchConfig_t config{gpu.multiProcessorCount, 640, shared_bytes, streams.back(), &overlap, 1};

  std::thread([] {
    std::this_thread::sleep_for(std::chrono::seconds(8));
    end_with("hung", 1);
  }).detach();
  for (int idx = 0; idx < kNumGraphs; ++idx) {
    if (option == "sync-first") check(cudaDeviceSynchronize());
    cudaGraphExec_t graph = capture(config);
    for (int replay = 0; replay < kNumReplays; ++replay)
      check(cudaGraphLaunch(graph, streams.at(option == "one-stream" ? 0 : idx % 4)));
    if (option != "keep-graphs") check(cudaGraphExecDestroy(graph));
  }
  check(cudaDeviceSynchronize());
  end_with("finished", 0);
}
