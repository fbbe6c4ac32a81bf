// Quantised matrices, as checkpoints hold them.
#pragma once

#include "moesaic/tensor.h"

namespace moesaic {

enum class Format : uint8_t { kNvfp4 };

// One [N, K] matrix, or E of them with a leading axis on each member. Scales are not swizzled.
struct QuantizedView {
  Format format = Format::kNvfp4;
  TensorView data{};          // kUint8 [N, K / 2]: element 2j is the low nibble of byte j.
  TensorView scales{};        // kFloat8E4m3 [N, K / 16]
  TensorView global_scale{};  // kFp32 []: multiplies on decoding.
};

// Quantises floating-point `weights`, [N, K] or [E, N, K], into `out`, by ModelOpt's rule. K is a
// multiple of 16. A matrix that holds NaN or infinity gets a global scale that is not finite, which
// Moe::pack refuses. On a GPU this does not wait for `stream`, and neither does dequantize().
void quantize(const TensorView& weights, const QuantizedView& out, Stream stream = nullptr);

// Decodes `weights` into `out`, which is kFp32 and of their logical shape.
void dequantize(const QuantizedView& weights, const TensorView& out, Stream stream = nullptr);

}  // namespace moesaic
