#include "cuda/gemv/kernel.cuh"

namespace moesaic::gpu {

const void* gemv_kernel(const ExpertLayout& layout) {
  return with_packing(layout.atom.packing, [&]<class Weights>() -> const void* {
    if constexpr (!has_gemv(Weights::kPacking)) {
      return nullptr;
    } else if constexpr (has_fp8_operands(Weights::kPacking)) {
      return gemv_fp8_kernel(layout);
    } else {
      return gemv_kernel_of<Weights>(layout);
    }
  });
}

}  // namespace moesaic::gpu
