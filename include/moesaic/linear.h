// The linear layer. Bad arguments throw std::invalid_argument, and device failures std::runtime_error.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "moesaic/plan.h"
#include "moesaic/quantize.h"
#include "moesaic/tensor.h"

#pragma GCC visibility push(default)
namespace moesaic {

class BoundLayer;

// What the layer's configuration lacks stays empty.
struct LinearWeights {
  std::vector<QuantizedView> parts{};  // Each is [its rows, K], and together they have N rows.
  TensorView bias{};                   // [N], kFp32, kBf16 or kFp16.
  TensorView input_scale{};            // For InputFormat::kNvfp4 and kFp8Tensor: kFp32 [].
};

struct LinearInputs {
  TensorView x{};  // [T, K]

  // Weights in Format::kBf16 or kFp16 are not packed, so that others can share them, and come with each
  // call. They are [N, K], and each row is contiguous and aligned to 16 bytes. Further columns are padding.
  TensorView weight{};

  QuantizedView quantized_x{};  // In place of x: tokens that are already in the layer's input format.
};

// A layer's configuration, bound to a device. The caller owns all memory, and threads may share one.
class Linear {
 public:
  // Checks the configuration and loads the kernels, so that no call has to.
  Linear(const LinearConfig& config, Device device, const PlanOptions& options = {});

  // Packed weights are kUint8 [1, packed_bytes()]. They serve tokens of either type.
  [[nodiscard]] int64_t packed_bytes() const;

  // Checks `weights`, then writes `packed`. A refusal leaves it as it was. Waits for `stream`.
  void pack(const LinearWeights& weights, const TensorView& packed, Stream stream = nullptr) const;

  [[nodiscard]] Plan plan(int64_t num_tokens) const;

  // Writes `out`, [T, N]. `workspace` has at least plan().workspace_bytes bytes, holding anything. Neither
  // overlaps another argument.
  void run(const TensorView& packed, const LinearInputs& inputs, const TensorView& out,
           const TensorView& workspace, Stream stream = nullptr) const;

  // Refuses what run() would, for a caller that leaves some batches to another library.
  void check(const LinearInputs& inputs, const TensorView& out) const;

 private:
  LinearConfig config_;
  std::shared_ptr<const BoundLayer> layer_;
};

}  // namespace moesaic
#pragma GCC visibility pop
