#include "cuda/layer/engines/tcgen05.cuh"
#include "cuda/layer/kernel.cuh"

namespace moesaic::gpu {

const void* tcgen05_kernel(Packing packing) { return kernel_of<Tcgen05Engine>(packing); }

}  // namespace moesaic::gpu
