// The expert layer. Bad arguments throw std::invalid_argument, and device failures std::runtime_error.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "moesaic/plan.h"
#include "moesaic/quantize.h"
#include "moesaic/tensor.h"

#pragma GCC visibility push(default)
namespace moesaic {

class BoundLayer;

// What the layer's configuration lacks stays empty.
struct MoeWeights {
  QuantizedView gate{};  // [E, I, H]
  QuantizedView up{};    // [E, I, H]
  QuantizedView down{};  // [E, H, I]

  TensorView gate_bias{}, up_bias{};  // [E, I], kFp32, kBf16 or kFp16.
  TensorView down_bias{};             // [E, H]

  // Of each GEMM's input, for InputFormat::kNvfp4 and kFp8Tensor. kFp32 [] or [E], multiplying on decoding.
  std::array<TensorView, 2> input_scales{};
};

struct MoeInputs {
  TensorView x{};             // [T, H]
  TensorView topk_ids{};      // [T, k], kInt32 or kInt64. An id that names no expert adds nothing.
  TensorView topk_weights{};  // [T, k], kFp32, kBf16 or kFp16.

  TensorView expert_map{};      // Optional, contiguous kInt32: id i then names expert expert_map[i].
  QuantizedView quantized_x{};  // In place of x: tokens that are already in the layer's input format.
};

// A layer's configuration, bound to a device. The caller owns all memory, and threads may share one.
class Moe {
 public:
  // Checks the configuration and loads the kernels, so that no call has to.
  Moe(const MoeConfig& config, Device device, const PlanOptions& options = {});

  // Packed weights are kUint8 [E, packed_expert_bytes()], and row e holds all of expert e. They serve
  // tokens of either type.
  [[nodiscard]] int64_t packed_expert_bytes() const;

  // Checks `weights`, then writes `packed`. A refusal leaves it as it was. Waits for `stream`.
  void pack(const MoeWeights& weights, const TensorView& packed, Stream stream = nullptr) const;

  [[nodiscard]] Plan plan(Batch batch) const;

  // Writes `out`, [T, H]. `workspace` has at least plan().workspace_bytes bytes, holding anything.
  // `out` may be the very same view as `x`; otherwise it and `workspace` overlap no other argument.
  void run(const TensorView& packed, const MoeInputs& inputs, const TensorView& out,
           const TensorView& workspace, Stream stream = nullptr) const;

 private:
  friend class ExpertParallelMoe;
  friend class MoeBlock;
  MoeConfig config_;
  std::shared_ptr<const BoundLayer> layer_;
};

}  // namespace moesaic
#pragma GCC visibility pop
