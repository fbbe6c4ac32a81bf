// The read kernels, as python/moesaic/bench calls them.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <cstdint>

#include "bench/read.h"
#include "common/build_info.h"

namespace moesaic::bench {
namespace {

namespace ffi = tvm::ffi;

void* address_of(const ffi::TensorView& tensor) {
  return static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset();
}

// `found` is one int32 on the device of `data`.
void read_memory(ffi::TensorView data, ffi::TensorView found) {
  const int64_t num_bytes = data.numel() * (data.dtype().bits / 8);
  const bool is_aligned = reinterpret_cast<uintptr_t>(address_of(data)) % kLineBytes == 0;
  if (!data.IsContiguous() || !is_aligned || num_bytes == 0 || num_bytes % kLineBytes != 0)
    TVM_FFI_THROW(ValueError) << "data has " << num_bytes << " bytes, but must be one or more whole lines of "
                              << kLineBytes << ", aligned and contiguous.";

  const Read read{.data = address_of(data),
                  .num_lines = num_bytes / kLineBytes,
                  .found = static_cast<int32_t*>(address_of(found))};
  const DLDevice device = data.device();
  if (device.device_type == kDLCPU) return read_on_cpu(read);
#if MOESAIC_WITH_CUDA
  if (device.device_type == kDLCUDA)
    return read_on_gpu(read, device.device_id, TVMFFIEnvGetStream(kDLCUDA, device.device_id));
#endif
  TVM_FFI_THROW(ValueError) << "data is on a device that this build has no code for. Move it to the CPU.";
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(read_memory, read_memory);

}  // namespace moesaic::bench
