#include "cuda/layer/engines/wgmma_wide.cuh"

#include "cuda/layer/kernel.cuh"

namespace moesaic::gpu {

const void* wgmma_wide_kernel() { return reinterpret_cast<const void*>(layer<Fp8ForFp8, WideEngine>); }

}  // namespace moesaic::gpu
