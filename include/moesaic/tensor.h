// Views of memory that the caller owns, after the manner of DLPack.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#pragma GCC visibility push(default)
namespace moesaic {

enum class DType : uint8_t { kUint8, kFloat8E4m3, kBf16, kFp16, kFp32, kFp64, kInt32, kInt64 };

enum class DeviceType : uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;
  constexpr bool operator==(const Device& other) const { return type == other.type && index == other.index; }
  constexpr bool operator!=(const Device& other) const { return !(*this == other); }
};

// A cudaStream_t. Null is the default stream, and the CPU ignores it.
using Stream = void*;

struct TensorView {
  static constexpr int kMaxDims = 4;

  void* data = nullptr;
  DType dtype = DType::kUint8;
  Device device{};
  int ndim = 0;
  std::array<int64_t, kMaxDims> shape{};
  std::array<int64_t, kMaxDims> strides{};  // In elements.
};

// A view of row-major elements with no gaps.
TensorView contiguous(void* data, DType dtype, std::initializer_list<int64_t> shape, Device device = {});

}  // namespace moesaic
#pragma GCC visibility pop
