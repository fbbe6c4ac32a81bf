// Quantised matrices, as checkpoints hold them.
#pragma once

#include "moesaic/formats.h"
#include "moesaic/tensor.h"

#pragma GCC visibility push(default)
namespace moesaic {

// One [N, K] matrix, or E of them with a leading axis on each member. Scales are not swizzled, and
// multiply on decoding. Members that a format lacks stay empty.
//
//   format        data                  scales
//   kNvfp4        kUint8 [N, K / 2]     kFloat8E4m3 [N, K / 16], and global_scale, kFp32 [] or [1]
//   kMxfp4        kUint8 [N, K / 2]     kUint8 [N, K / 32]
//   kMxfp8        kFloat8E4m3 [N, K]    kUint8 [N, K / 32]
//   kFp8Block     kFloat8E4m3 [N, K]    [ceil(N / 128), ceil(K / 128)], or for tokens [N, ceil(K / 128)]
//   kFp8Channel   kFloat8E4m3 [N, K]    [N] or [N, 1]
//   kFp8Tensor    kFloat8E4m3 [N, K]    [] or [1]
//   kInt4         kUint8 [N, K / 2]     [N, ceil(K / G)], where the group G is 32, 64, 128 or K
//   kInt8         kUint8 [N, K]         The same
//   kBf16, kFp16  that type, [N, K]
//
// Four-bit element 2j is the low nibble of byte j. The kFp8 formats' scales are kFp32, kBf16, kFp16 or
// kUint8, and a kUint8 scale is always UE8M0. Bytes stored as int8 or float8_e8m0fnu are passed as kUint8.
//
// An integer weight is (code - zero) x scale, with unsigned codes, and kFp32, kBf16 or kFp16 scales of either
// sign. `zeros` is kUint8, in the shape of the scales. Without it, they are 8 or 128.
struct QuantizedView {
  Format format = Format::kNvfp4;
  TensorView data{};
  TensorView scales{};
  TensorView global_scale{};
  TensorView zeros{};
};

// Quantises floating-point `values`, [N, K] or [E, N, K], into `out`: by ModelOpt's rule for NVFP4, rceil
// for MX, DeepGEMM's for FP8 blocks, and compressed-tensors' for the rest. FP8's scales are kFp32, or for
// blocks kUint8, which rounds them up to powers of two. Integers get kBf16 scales, and no zeros. NaN and
// infinity stay so, in a code or in a scale, and layers refuse such weights. On a GPU each function here is
// one launch, and does not wait for `stream`.
void quantize(const TensorView& values, const QuantizedView& out, Stream stream = nullptr);

// The same under a stored scale, which is read and not written: kNvfp4's global_scale, or kFp8Tensor's
// scales. Values beyond its range saturate.
void quantize_with_stored_scale(const TensorView& values, const QuantizedView& out, Stream stream = nullptr);

// Decodes `matrices` into `out`, which is kFp32 and of their logical shape.
void dequantize(const QuantizedView& matrices, const TensorView& out, Stream stream = nullptr);

}  // namespace moesaic
#pragma GCC visibility pop
