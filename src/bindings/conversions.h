// From tvm-ffi's types to ours, and from our exceptions to Python's.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/function.h>

#include <new>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "moesaic/expert_parallel.h"
#include "moesaic/plan.h"
#include "moesaic/quantize.h"
#include "moesaic/tensor.h"

namespace moesaic::bindings {

namespace ffi = tvm::ffi;

// `name` is for messages.
DType to_dtype(std::string_view name, DLDataType dtype);
Device to_device(std::string_view name, DLDevice device);
TensorView to_view(std::string_view name, const ffi::TensorView& tensor);

// None becomes an empty view.
inline TensorView to_optional_view(std::string_view name, ffi::AnyView tensor) {
  return tensor == nullptr ? TensorView{} : to_view(name, tensor.cast<ffi::TensorView>());
}

// A GPU's index, or -1 for the CPU.
Device device_at(int64_t index);

// `gpu` is such an index, or the name of a GPU that need not be present.
DeviceSpec to_device_spec(ffi::AnyView gpu);

// From the tuple of moesaic._weights.quantized.as_fields(): (format, data, scales or None, global_scale or
// None).
QuantizedView to_quantized(const ffi::Array<ffi::Any>& fields);

// torch's current stream there, in a call that has been passed a tensor on that device.
Stream current_stream(Device device);

template <auto kFunction>
struct Translated;

template <class Result, class... Args, Result (*kFunction)(Args...)>
struct Translated<kFunction> {
  static Result call(Args... args) {
    try {
      return kFunction(std::forward<Args>(args)...);
    } catch (const std::invalid_argument& error) {
      throw ffi::Error("ValueError", error.what(), "");
    } catch (const TimeoutError& error) {
      throw ffi::Error("TimeoutError", error.what(), "");
    } catch (const std::runtime_error& error) {
      throw ffi::Error("RuntimeError", error.what(), "");
    } catch (const std::bad_alloc& error) {
      throw ffi::Error("MemoryError", error.what(), "");
    }
  }
};

}  // namespace moesaic::bindings

// Makes a function an attribute of moesaic._native.lib, under its own name.
#define MOESAIC_EXPORT(name) \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, ::moesaic::bindings::Translated<&(name)>::call)
