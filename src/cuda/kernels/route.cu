// A warp routes each token, in shared memory. Each warp is a block of its own, so that a few tokens spread
// over as many SMs.

#include "cuda/kernels/route.h"
#include "cuda/launch.h"
#include "cuda/ptx/launch.cuh"
#include "cuda/router/lanes.cuh"
#include "route/token.h"

namespace moesaic::gpu {
namespace {

__global__ void __launch_bounds__(kWarpLanes) route_kernel(const __grid_constant__ routing::Call call) {
  extern __shared__ routing::Quad scratch[];
  ptx::wait_for_earlier_kernels();
  ptx::allow_next_kernel();
  routing::TokenRouter<WarpLanes>(call, {scratch, call.num_experts}).route(static_cast<int>(blockIdx.x));
}

}  // namespace

void route(const routing::Call& call, int device_idx, Stream stream) {
  const DeviceGuard guard(device_idx);
  routing::Call copy = call;
  void* argument = &copy;
  const int scratch_bytes = routing::Scratch::quads_for(call.num_experts) * int{sizeof(routing::Quad)};
  launch(reinterpret_cast<const void*>(route_kernel), {call.num_tokens, kWarpLanes, scratch_bytes}, stream,
         &argument, "launch the router");
}

}  // namespace moesaic::gpu
