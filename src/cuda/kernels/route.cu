// A warp routes each token, in shared memory. Each warp is a block of its own, so that a few tokens spread
// over as many SMs.

#include "cuda/kernels/route.h"
#include "cuda/launch.h"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/warp.cuh"
#include "format/layout.h"
#include "route/token.h"

namespace moesaic::gpu {
namespace {

struct Warp {
  static constexpr int kCount = kWarpLanes;

  __device__ static int idx() { return static_cast<int>(threadIdx.x); }
  __device__ static uint32_t max(uint32_t value) { return __reduce_max_sync(ptx::kAllLanes, value); }
  __device__ static int min(int value) { return __reduce_min_sync(ptx::kAllLanes, value); }
  __device__ static float sum(float value) {
    for (int distance = kCount / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(ptx::kAllLanes, value, distance);
    return value;
  }
  __device__ static void sync() { __syncwarp(); }
};

__global__ void __launch_bounds__(Warp::kCount) route_kernel(const __grid_constant__ routing::Call call) {
  __shared__ routing::Scratch scratch;
  ptx::wait_for_earlier_kernels();
  ptx::allow_next_kernel();
  routing::TokenRouter<Warp>(call, scratch).route(static_cast<int>(blockIdx.x));
}

}  // namespace

void route(const routing::Call& call, int device_idx, Stream stream) {
  const DeviceGuard guard(device_idx);
  routing::Call copy = call;
  void* argument = &copy;
  launch(reinterpret_cast<const void*>(route_kernel), {call.num_tokens, Warp::kCount}, stream, &argument,
         "launch the router");
}

}  // namespace moesaic::gpu
