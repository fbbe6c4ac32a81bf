// Runs the searches of format/inspect.h and the passes of format/pack.h on whichever device has the weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include "common/build_info.h"
#include "cpu/instruction_set.h"
#include "cpu/pack.h"
#include "cuda/convert.h"
#include "format/convert.h"
#include "format/pack.h"

namespace moesaic {

class Worker {
 public:
  Worker(Device device, Stream stream)
      : is_gpu_(device.type == DeviceType::kCuda), queue_{device.index, stream} {}

  template <class Search>
  [[nodiscard]] int64_t least(const Search& search) const {
    if constexpr (build::kWithCuda) {
      if (is_gpu_) return gpu::least(search, queue_);
    }
    return cpu::least(search);
  }

  // For a search that counts places in a stack of size `shape`.
  template <class Search>
  [[nodiscard]] std::optional<StackIndex> first(const Search& search, StackIndex shape) const {
    const int64_t count = least(search);
    return count == kNotFound ? std::nullopt : std::optional(shape.nth(count));
  }

  // An absent stack's values are 1.
  [[nodiscard]] float value(const StridedStack& values, StackIndex index) const {
    if (!values.is_present()) return 1;
    return values.with_element(index, [&]<class Element>(const Element& element, auto value_of) {
      Element copy{};
      copy_to_host(&copy, &element, sizeof copy);
      return static_cast<float>(value_of(copy));
    });
  }

  [[nodiscard]] uint8_t byte(const StridedStack& bytes, StackIndex index) const {
    uint8_t copy = 0;
    copy_to_host(&copy, &bytes.at<uint8_t>(index), sizeof copy);
    return copy;
  }

  void clear(std::byte* bytes, size_t num_bytes) const {
    if constexpr (build::kWithCuda) {
      if (is_gpu_) return gpu::clear(bytes, num_bytes, queue_);
    }
    cpu::clear(bytes, num_bytes);
  }

  template <class Pass>
  void run(const Pass& pass) const {
    if constexpr (build::kWithCuda) {
      if (is_gpu_) return gpu::for_each(pass, queue_);
    }
    run_on_cpu(pass);
  }

  void wait() const {
    if constexpr (build::kWithCuda) {
      if (is_gpu_) gpu::wait_for(queue_);
    }
  }

 private:
  static void run_on_cpu(const PackRows& pass) {
    cpu::pack(pass, cpu::supported_instruction_sets().back().convert_steps);
  }
  static void run_on_cpu(const FinishRows& pass) {
    cpu::for_each(pass, pass.extent().size() * (kAtomK / kRunLength));
  }

  void copy_to_host(void* destination, const void* source, size_t num_bytes) const {
    if constexpr (build::kWithCuda) {
      if (is_gpu_) return gpu::copy_to_host(destination, source, num_bytes, queue_);
    }
    std::memcpy(destination, source, num_bytes);
  }

  [[maybe_unused]] bool is_gpu_;
  [[maybe_unused]] gpu::Queue queue_;
};

}  // namespace moesaic
