// Quantising takes two passes over the weights: the first finds each matrix's largest magnitude, and the
// second rounds the blocks. In between, the global scale's own four bytes hold that maximum, so no scratch is
// needed.

#include "cuda/convert.h"
#include "cuda/kernels/for_each.cuh"
#include "format/quantize.h"

namespace moesaic::gpu {
namespace {

__device__ uint32_t& running_amax(const Nvfp4Stack& out, int64_t matrix_idx) {
  return out.global_scales.at<uint32_t>({matrix_idx, 0, 0});
}

struct ClearAmax {
  Nvfp4Stack out;

  __device__ void operator()(StackIndex index) const { running_amax(out, index.matrix) = 0; }
};

struct RaiseAmax {
  StridedStack weights;
  Nvfp4Stack out;

  __device__ void operator()(StackIndex block) const {
    const uint32_t own_bits = amax_bits(read_block(weights, block));
    // One lane speaks for all of its warp that are in the same matrix.
    const uint32_t lanes = __match_any_sync(__activemask(), block.matrix);
    const uint32_t bits = __reduce_max_sync(lanes, own_bits);
    if (static_cast<int>(threadIdx.x) % kWarpLanes != __ffs(static_cast<int>(lanes)) - 1) return;
    // After the first few blocks hardly any is a record. A stale value is too low, which is safe.
    uint32_t& amax = running_amax(out, block.matrix);
    if (bits > __ldcg(&amax)) atomicMax(&amax, bits);
  }
};

struct AmaxToGlobalScale {
  Nvfp4Stack out;

  __device__ void operator()(StackIndex index) const {
    uint32_t& slot = running_amax(out, index.matrix);
    slot = __float_as_uint(global_scale_for(slot));
  }
};

}  // namespace

void quantize(const StridedStack& weights, const Nvfp4Stack& out, int device_idx, Stream stream) {
  const DeviceGuard guard(device_idx);
  const StackIndex each_matrix{out.num_blocks.matrix, 1, 1};
  for_each(each_matrix, ClearAmax{out}, stream);
  for_each(out.num_blocks, RaiseAmax{weights, out}, stream);
  for_each(each_matrix, AmaxToGlobalScale{out}, stream);
  for_each(out.num_blocks, QuantizeBlock{weights, out}, stream);
}

void dequantize(const Nvfp4Stack& weights, const StridedStack& out, int device_idx, Stream stream) {
  const DeviceGuard guard(device_idx);
  for_each(weights.num_blocks, DequantizeBlock{weights, out}, stream);
}

}  // namespace moesaic::gpu
