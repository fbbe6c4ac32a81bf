#include "cuda/layer/engines/block_scaled.cuh"
#include "cuda/layer/engines/strip_engine.cuh"
#include "cuda/layer/kernel.cuh"

namespace moesaic::gpu {

const void* block_scaled_kernel(Packing packing) { return kernel_of<StripEngine<BlockScaledLoop>>(packing); }

}  // namespace moesaic::gpu
