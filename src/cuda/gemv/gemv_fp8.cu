// These are apart from the other GEMV kernels, since SM89 has code of its own for them.
#include "cuda/gemv/kernel.cuh"

namespace moesaic::gpu {

const void* gemv_fp8_kernel(const ExpertLayout& layout) { return gemv_kernel_of<Fp8ForFp8>(layout); }

}  // namespace moesaic::gpu
