#include "cuda/tensor_map.h"

#include <cuda_runtime_api.h>

#include <array>
#include <stdexcept>

#include "common/message.h"
#include "cuda/runtime.h"
#include "format/layout.h"

namespace moesaic::gpu {
namespace {

// Found through the runtime, so that the library loads where there is no driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr unsigned kCudaVersion = 12000;
  void* function = nullptr;
  check(
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kCudaVersion, cudaEnableDefault),
      "find the driver's tensor map encoder");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

CUtensorMap tensor_map(const RowMajorStack& stack, CUtensorMapDataType type, int box_rows, int box_k,
                       CUtensorMapSwizzle swizzle) {
  static const auto encode = find_encoder();
  const auto size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes{size(stack.k), size(stack.num_rows), size(stack.num_matrices)};
  const std::array strides{size(stack.row_bytes), size(stack.matrix_bytes)};
  const std::array<cuuint32_t, 3> box{static_cast<cuuint32_t>(box_k), static_cast<cuuint32_t>(box_rows), 1},
      steps{1, 1, 1};
  CUtensorMap map{};
  // A swizzled copy takes only 128 bytes of a row, so L2 fetches the next 128 while the DRAM page is open.
  const CUresult status =
      encode(&map, type, sizes.size(), const_cast<void*>(stack.data), sizes.data(), strides.data(),
             box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                                   : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(message("CUDA failed to describe a matrix of ", stack.num_rows, " x ", stack.k,
                                     " with rows ", stack.row_bytes, " bytes apart: error ", status, "."));
  }
  return map;
}

}  // namespace

CUtensorMap swizzled_tensor_map(const RowMajorStack& stack, int box_rows) {
  return tensor_map(stack, CU_TENSOR_MAP_DATA_TYPE_UINT16, box_rows, kAtomK, CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap strips_tensor_map(RowMajorStack stack, int box_rows, int box_bytes) {
  stack.k /= kStripMapElementBytes;
  return tensor_map(stack, CU_TENSOR_MAP_DATA_TYPE_UINT64, box_rows, box_bytes / kStripMapElementBytes,
                    CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace moesaic::gpu
