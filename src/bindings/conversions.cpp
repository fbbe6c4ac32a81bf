#include "bindings/conversions.h"

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <string>

#include "common/message.h"
#include "common/names.h"

namespace moesaic::bindings {

DType to_dtype(std::string_view name, DLDataType dtype) {
  // In the order of DType's enumerators.
  static constexpr auto kTypes = std::to_array<DLDataType>({{kDLUInt, 8, 1},
                                                            {kDLFloat8_e4m3fn, 8, 1},
                                                            {kDLBfloat, 16, 1},
                                                            {kDLFloat, 16, 1},
                                                            {kDLFloat, 32, 1},
                                                            {kDLFloat, 64, 1},
                                                            {kDLInt, 32, 1},
                                                            {kDLInt, 64, 1}});
  static_assert(kTypes.size() == names_of(DType{}).size());
  for (size_t idx = 0; idx < kTypes.size(); ++idx) {
    if (kTypes[idx] == dtype) return static_cast<DType>(idx);
  }
  refuse(name, " has dtype ", ffi::DLDataTypeToString(dtype), ", but the only dtypes in use are ",
         one_of(names_of(DType{})), ". Convert it.");
}

Device to_device(std::string_view name, DLDevice device) {
  // Pinned memory is the CPU's like any other.
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA) return {DeviceType::kCuda, device.device_id};
  refuse(name, " is on a device of DLPack type ", static_cast<int>(device.device_type),
         ", but must be on the CPU or a CUDA GPU. Move it.");
}

TensorView to_view(std::string_view name, const ffi::TensorView& tensor) {
  if (tensor.ndim() > TensorView::kMaxDims) {
    refuse(name, " has ", tensor.ndim(), " axes, but may have at most ", TensorView::kMaxDims,
           ". Reshape it.");
  }
  TensorView view{.data = static_cast<std::byte*>(tensor.data_ptr()) + tensor.byte_offset(),
                  .dtype = to_dtype(name, tensor.dtype()),
                  .device = to_device(name, tensor.device()),
                  .ndim = tensor.ndim()};
  std::copy_n(tensor.shape().begin(), view.ndim, view.shape.begin());
  std::copy_n(tensor.strides().begin(), view.ndim, view.strides.begin());
  return view;
}

Device device_at(int64_t index) {
  return index < 0 ? Device{} : Device{DeviceType::kCuda, static_cast<int>(index)};
}

DeviceSpec to_device_spec(ffi::AnyView gpu) {
  const auto device_idx = gpu.as<int64_t>();
  return device_idx ? describe(device_at(*device_idx)) : describe(gpu.cast<std::string>());
}

QuantizedView to_quantized(const ffi::Array<ffi::Any>& fields) {
  const auto member = [&](std::string_view name, int idx) {
    if (fields[idx] == nullptr) return TensorView{};
    const auto tensor = fields[idx].cast<ffi::Tensor>();
    return to_view(name, tensor);
  };
  return {parse<Format>("format", fields[0].cast<std::string>()), member("data", 1), member("scales", 2),
          member("global_scale", 3), member("zeros", 4)};
}

Stream current_stream(Device device) {
  return device.type == DeviceType::kCuda ? TVMFFIEnvGetStream(kDLCUDA, device.index) : nullptr;
}

}  // namespace moesaic::bindings
