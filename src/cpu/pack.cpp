#include "cpu/pack.h"

#include <algorithm>
#include <cstring>

#include "format/convert.h"

namespace moesaic::cpu {
namespace {

template <class Element>
Element largest(const Element& first, int64_t count, Element mask) {
  Element result = 0;
  for (int64_t idx = 0; idx < count; ++idx) result = std::max<Element>(result, (&first)[idx] & mask);
  return result;
}

// Codes and byte scales order as their magnitudes do, with NaN, infinity and negative scales on top. So a row
// is good if its largest code times its largest scale fits, which is nearly always.
bool is_surely_good(const MatrixStack& matrices, StackIndex first) {
  const StridedStack &data = matrices.data, &scales = matrices.scales;
  const int64_t length = matrices.shape.column, num_blocks = matrices.num_blocks().column;
  if (data.strides.column != 1) return false;

  float element = kE2m1Max;
  if (data.dtype == DType::kFloat8E4m3) {
    element = e4m3_value(largest<uint8_t>(matrices.byte_of(first), length, 0x7F));
  } else if (!matrices.has_fp4_codes()) {
    const int16_t code = largest<int16_t>(data.at<int16_t>(first), length, 0x7FFF);
    element = data.dtype == DType::kBf16 ? bf16_value(code) : fp16_value(code);
  }
  const float global_scale = matrices.global_scale(first.matrix);
  const auto fits = [&](float scale) {
    return is_scale(scale) && is_finite(bf16_value(bf16_code(element * scale * global_scale)));
  };
  if (!is_global_scale(matrices.format, global_scale)) return false;
  if ((matrices.format == Format::kNvfp4 || is_mx(matrices.format)) && scales.strides.column == 1) {
    const uint8_t byte = largest<uint8_t>(scales.at<uint8_t>(matrices.block_of(first)), num_blocks, 0xFF);
    return is_mx(matrices.format) ? fits(ue8m0_value(byte)) : byte < 0x80 && fits(e4m3_value(byte));
  }
  for (StackIndex weight = first; weight.column < length; weight.column += matrices.block.columns()) {
    if (!fits(matrices.scale(weight))) return false;
  }
  return true;
}

int64_t search_row(const FindBadWeight& search, int64_t matrix, int64_t row) {
  const int64_t num_runs = search.extent().column;
  int64_t answer = kNotFound;
  if (num_runs == 0 || is_surely_good(search.matrices, {matrix, row, 0})) return answer;
  for (int64_t run = 0; run < num_runs && answer == kNotFound; ++run) answer = search({matrix, row, run});
  return answer;
}

// The pass itself writes what is rare: a last atom that is not whole, and the header, bias and scale that go
// with a first atom. That atom is then packed twice, which ORs in the same bits.
struct PackRow {
  PackRows pass;
  const ConvertSteps& steps;

  [[nodiscard]] StackIndex extent() const { return {pass.extent().matrix, pass.extent().row, 1}; }

  void operator()(StackIndex index) const {
    if (index.row == 0 || pass.gemm.row_scales_offset != 0 || pass.gemm.biases_offset != 0) pass(index);
    steps.pack(pass, {index.matrix, pass.first_row + index.row * pass.row_step, 0},
               pass.first_packed_row + 2 * static_cast<int>(index.row));
    for (index.column = pass.matrices.shape.column / kAtomK; index.column < pass.gemm.num_atoms;
         ++index.column)
      pass(index);
  }
};

}  // namespace

int64_t least(const FindBadWeight& search) {
  const StackIndex runs = search.extent();
  int64_t answer = kNotFound;
#pragma omp parallel for collapse(2) reduction(min : answer) if (runs.size() >= kMinParallelRuns)
  for (int64_t matrix = 0; matrix < runs.matrix; ++matrix) {
    for (int64_t row = 0; row < runs.row; ++row) answer = std::min(answer, search_row(search, matrix, row));
  }
  return answer;
}

void pack(const PackRows& pass, const ConvertSteps& steps) {
  const int64_t num_runs = pass.extent().size() * (kAtomK / kRunLength);
  if (has_pack_loop(pass.layout.atom.packing) && pass.matrices.data.strides.column == 1) {
    for_each(PackRow{pass, steps}, num_runs);
  } else {
    for_each(pass, num_runs);
  }
}

void clear(std::byte* bytes, size_t num_bytes) {
  constexpr size_t kHugePageBytes = 2 << 20;
#pragma omp parallel for if (num_bytes > 2 * kHugePageBytes)
  for (size_t done = 0; done < num_bytes; done += kHugePageBytes)
    std::memset(bytes + done, 0, std::min(kHugePageBytes, num_bytes - done));
}

}  // namespace moesaic::cpu
