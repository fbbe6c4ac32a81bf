// What the Python package calls to quantise and to decode.
#include "moesaic/quantize.h"

#include "bindings/conversions.h"

namespace moesaic::bindings {
namespace {

void quantize_values(const ffi::TensorView& values, const ffi::Array<ffi::Any>& out, bool has_stored_scale) {
  const TensorView view = to_view("w", values);
  (has_stored_scale ? quantize_with_stored_scale : quantize)(view, to_quantized(out),
                                                             current_stream(view.device));
}

void dequantize_matrices(const ffi::Array<ffi::Any>& matrices, const ffi::TensorView& out) {
  const TensorView view = to_view("out", out);
  dequantize(to_quantized(matrices), view, current_stream(view.device));
}

}  // namespace

MOESAIC_EXPORT(quantize_values)
MOESAIC_EXPORT(dequantize_matrices)

}  // namespace moesaic::bindings
