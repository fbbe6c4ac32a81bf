#include "cuda/layer/engines/mma.cuh"
#include "cuda/layer/engines/strip_engine.cuh"
#include "cuda/layer/kernel.cuh"

namespace moesaic::gpu {

constexpr bool has_16_bit_operands(Packing packing) { return !has_fp8_operands(packing); }

const void* mma_kernel(Packing packing) {
  return kernel_of<StripEngine<MmaLoop>, has_16_bit_operands>(packing);
}

}  // namespace moesaic::gpu
