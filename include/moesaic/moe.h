// The expert layer. Bad arguments throw std::invalid_argument, and device failures std::runtime_error.
#pragma once

#include <cstdint>

#include "moesaic/plan.h"
#include "moesaic/quantize.h"
#include "moesaic/tensor.h"

namespace moesaic {

struct MoeWeights {
  QuantizedView gate{};  // [E, I, H]
  QuantizedView up{};    // [E, I, H]
  QuantizedView down{};  // [E, H, I]
};

struct MoeInputs {
  TensorView x{};             // [T, H]
  TensorView topk_ids{};      // [T, k], kInt32 or kInt64. An id that names no expert adds nothing.
  TensorView topk_weights{};  // [T, k], kFp32, kBf16 or kFp16.
};

// A layer's configuration, bound to a device. The caller owns all memory, and threads may share one.
class Moe {
 public:
  // Checks the configuration and loads the kernels, so that no call has to.
  Moe(const MoeConfig& config, Device device, const PlanOptions& options = {});

  // Packed weights are kUint8 [E, packed_expert_bytes()], and row e holds all of expert e.
  [[nodiscard]] int64_t packed_expert_bytes() const;

  // Checks `weights`, then writes `packed`. A refusal leaves it as it was. Waits for `stream`.
  void pack(const MoeWeights& weights, const TensorView& packed, Stream stream = nullptr) const;

  [[nodiscard]] Plan plan(Batch batch) const;

  // Writes `out`, [T, H]. `workspace` has at least plan().workspace_bytes bytes, holding anything.
  // `out` may be the very same view as `x`; otherwise it and `workspace` overlap no other argument.
  void run(const TensorView& packed, const MoeInputs& inputs, const TensorView& out,
           const TensorView& workspace, Stream stream = nullptr) const;

 private:
  MoeConfig config_;
  Device device_;
  DeviceSpec spec_;
  PlanOptions options_;
};

}  // namespace moesaic
