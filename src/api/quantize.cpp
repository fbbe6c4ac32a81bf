#include "moesaic/quantize.h"

#include "api/device.h"
#include "api/quantized_argument.h"
#include "common/build_info.h"
#include "common/message.h"
#include "common/names.h"
#include "cpu/instruction_set.h"
#include "cpu/quantize.h"
#include "cuda/convert.h"
#include "format/convert.h"

namespace moesaic {
namespace {

// Of the members that quantising writes.
void check_results(const QuantizedArgument& result, const Argument& source, bool is_scale_given) {
  const Format format = result.as_stack().format;
  const std::span<const Argument> members = result.members();
  for (size_t idx = 0; idx < members.size() - (is_scale_given ? 1 : 0); ++idx) {
    members[idx].expect_writable();
    members[idx].expect_apart_from(source);
    for (const Argument& later : members.subspan(idx + 1)) members[idx].expect_apart_from(later);
  }
  if (is_integer(format)) members[1].expect_dtype({DType::kBf16});
  if (result.as_stack().zeros.is_present())
    refuse("out.zeros is given, but quantising is symmetric, and writes none. Leave it out.");
  if (format == Format::kFp8Block) members[1].expect_dtype({DType::kFp32, DType::kUint8});
  if (format == Format::kFp8Channel || format == Format::kFp8Tensor) {
    members[1].expect_dtype({DType::kFp32});
  }
}

void check_and_quantize(const TensorView& values, const QuantizedView& out, bool is_scale_given,
                        [[maybe_unused]] Stream stream) {
  if (!is_quantized(out.format)) {
    refuse("out has format ", out.format, ", which has no codes or scales. Convert the values instead.");
  }
  const Argument source("values", values);
  const QuantizedArgument result("out", out);
  source.expect_dtype(kFloatingTypes);
  source.expect_device(out.data.device, "out");
  source.expect_shape(result.shape(), ", like out");
  check_results(result, source, is_scale_given);
  check_usable(values.device);

  const Quantizer quantizer{source.as_stack(), result.as_stack(), is_scale_given};
  if (values.device.type == DeviceType::kCpu) {
    cpu::quantize(quantizer, cpu::supported_instruction_sets().back().convert_steps);
  } else if constexpr (build::kWithCuda) {
    gpu::quantize(quantizer, {values.device.index, stream});
  }
}

}  // namespace

void quantize(const TensorView& values, const QuantizedView& out, Stream stream) {
  check_and_quantize(values, out, /*is_scale_given=*/false, stream);
}

void quantize_with_stored_scale(const TensorView& values, const QuantizedView& out, Stream stream) {
  if (!has_stored_scale(traits_of(out.format).rule)) {
    refuse("out has format ", out.format,
           ", but only nvfp4 and fp8_tensor have a stored scale. Call quantize().");
  }
  check_and_quantize(values, out, /*is_scale_given=*/true, stream);
}

void dequantize(const QuantizedView& matrices, const TensorView& out, [[maybe_unused]] Stream stream) {
  const QuantizedArgument source("matrices", matrices);
  const Argument result("out", out);
  result.expect_dtype({DType::kFp32});
  result.expect_device(matrices.data.device, "matrices");
  result.expect_shape(source.shape(), ", like matrices");
  result.expect_writable();
  for (const Argument& member : source.members()) result.expect_apart_from(member);
  check_usable(out.device);

  const DequantizeRun work{source.as_stack(), result.as_stack()};
  if (out.device.type == DeviceType::kCpu) {
    cpu::for_each(work, work.extent().size());
  } else if constexpr (build::kWithCuda) {
    gpu::for_each(work, {out.device.index, stream});
  }
}

}  // namespace moesaic
