#include "cuda/layer/engines/mma.cuh"
#include "cuda/layer/engines/strip_engine.cuh"
#include "cuda/layer/kernel.cuh"

namespace moesaic::gpu {

const void* mma_kernel(Packing packing) { return kernel_of<StripEngine<MmaLoop>>(packing); }

}  // namespace moesaic::gpu
