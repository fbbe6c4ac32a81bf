// The library's engines, formats and limits, so that Python keeps no copy of them.

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <cstddef>
#include <cstdint>

#include "bindings/conversions.h"
#include "bindings/layers.h"
#include "common/limits.h"
#include "common/names.h"
#include "format/block_scale.h"
#include "format/traits.h"
#include "plan/engines.h"
#include "plan/exchange.h"
#include "plan/launch_plan.h"

namespace moesaic::bindings {
namespace {

ffi::Array<ffi::String> gpu_engines() {
  ffi::Array<ffi::String> names;
  for (const EngineSpec& spec : kEngines) names.push_back(message(spec.engine));
  return names;
}

// For each: its name, the bits of a code, whether that is an integer, the rows and the columns that share
// a scale, of which zero is all, and what K is a multiple of.
ffi::Array<Fields> quantized_formats() {
  const auto size = [](int log2) { return log2 == ScaleBlock::kWhole ? 0 : 1 << log2; };
  ffi::Array<Fields> rows;
  for (size_t idx = 0; idx < names_of(Format{}).size(); ++idx) {
    const auto format = static_cast<Format>(idx);
    if (!is_quantized(format)) continue;
    const FormatTraits traits = traits_of(format);
    rows.push_back({message(format), traits.code_bits, is_integer(format), size(traits.block.log2_rows),
                    size(traits.block.log2_columns), traits.k_multiple});
  }
  return rows;
}

// For each: its name, and whether it has a stored scale.
ffi::Array<Fields> input_formats() {
  ffi::Array<Fields> rows;
  for (size_t idx = 0; idx < names_of(InputFormat{}).size(); ++idx) {
    const auto format = static_cast<InputFormat>(idx);
    if (format != InputFormat::kNone) rows.push_back({message(format), has_stored_scale(format)});
  }
  return rows;
}

ffi::Map<ffi::String, int64_t> limits() {
  return {{"tokens", kMaxTokens},
          {"experts", kMaxExperts},
          {"top_k", kMaxTopK},
          {"ranks", kMaxRanks},
          {"dealt_pairs", kMaxBlockSortPairs},
          {"rounding_tokens", kMaxRoundingTileTokens}};
}

}  // namespace

MOESAIC_EXPORT(gpu_engines)
MOESAIC_EXPORT(quantized_formats)
MOESAIC_EXPORT(input_formats)
MOESAIC_EXPORT(limits)

}  // namespace moesaic::bindings
