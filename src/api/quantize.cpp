#include "moesaic/quantize.h"

#include "api/device.h"
#include "api/operands.h"
#include "common/build_info.h"
#include "cuda/convert.h"
#include "format/convert.h"

namespace moesaic {

void quantize(const TensorView& weights, const QuantizedView& out, [[maybe_unused]] Stream stream) {
  const Argument source("weights", weights);
  const QuantizedArgument result("out", out);
  source.expect_dtype(kFloatingTypes);
  source.expect_device(out.data.device, "out");
  source.expect_shape(result.shape(), ", like out");
  const auto members = result.members();
  for (size_t idx = 0; idx < members.size(); ++idx) {
    members[idx].expect_writable();
    members[idx].expect_apart_from(source);
    members[idx].expect_apart_from(members[(idx + 1) % members.size()]);
  }
  check_usable(weights.device);

  if (weights.device.type == DeviceType::kCpu) {
    cpu::quantize(source.as_stack(), result.as_stack());
  } else if constexpr (build::kWithCuda) {
    gpu::quantize(source.as_stack(), result.as_stack(), weights.device.index, stream);
  }
}

void dequantize(const QuantizedView& weights, const TensorView& out, [[maybe_unused]] Stream stream) {
  const QuantizedArgument source("weights", weights);
  const Argument result("out", out);
  result.expect_dtype({DType::kFp32});
  result.expect_device(weights.data.device, "weights");
  result.expect_shape(source.shape(), ", like weights");
  result.expect_writable();
  for (const Argument& member : source.members()) result.expect_apart_from(member);
  check_usable(out.device);

  if (out.device.type == DeviceType::kCpu) {
    cpu::dequantize(source.as_stack(), result.as_stack());
  } else if constexpr (build::kWithCuda) {
    gpu::dequantize(source.as_stack(), result.as_stack(), out.device.index, stream);
  }
}

}  // namespace moesaic
