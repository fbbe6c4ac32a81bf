// These are apart from mma's other kernels, since SM89 has code of its own for them.
#include "cuda/layer/engines/mma.cuh"
#include "cuda/layer/engines/strip_engine.cuh"
#include "cuda/layer/kernel.cuh"

namespace moesaic::gpu {

const void* mma_fp8_kernel(Packing packing) {
  return kernel_of<StripEngine<MmaLoop>, has_fp8_operands>(packing);
}

}  // namespace moesaic::gpu
