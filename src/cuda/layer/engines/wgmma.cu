#include "cuda/layer/engines/strip_engine.cuh"
#include "cuda/layer/engines/wgmma.cuh"
#include "cuda/layer/kernel.cuh"

namespace moesaic::gpu {

const void* wgmma_kernel(Packing packing) { return kernel_of<StripEngine<WgmmaLoop>>(packing); }

}  // namespace moesaic::gpu
