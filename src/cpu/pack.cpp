#include "cpu/pack.h"

#include <algorithm>
#include <array>
#include <type_traits>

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

// A packed word takes its bits of one row from two of that row's bytes. These are the bits that each gives,
// by its value. In FP4 a byte is a register's pair of codes, and in FP8 it is half of one.
template <class Codes, bool kIsOdd>
constexpr auto kWordBits = [] {
  std::array<std::array<uint32_t, 0x100>, 2> bits{};
  for (int place = 0; place < 2; ++place) {
    for (uint32_t byte = 0; byte < 0x100; ++byte) {
      Fragment pairs{};
      if constexpr (Codes::kBitsPerCode == 4) {
        const uint32_t low = Codes::code_as_bf16(byte & 15), high = Codes::code_as_bf16(byte >> 4);
        pairs[2 * place + int{kIsOdd}] = low | high << 16;
      } else {
        pairs[int{kIsOdd}] = Codes::code_as_bf16(byte) << 16 * place;
      }
      bits[place][byte] = Codes::pack_codes(pairs)[0];
    }
  }
  return bits;
}();

// As add_codes() does, for one step. `bytes` are the row's share of the atom.
template <class Codes, bool kIsOdd>
void add_step(const uint8_t* __restrict bytes, int step, int pair_idx, typename Codes::AtomCodes& codes) {
  constexpr auto& kBits = kWordBits<Codes, kIsOdd>;
#pragma GCC unroll 8
  for (int idx = 0; idx < RowOfAtom::kLanes * Codes::kStepWords; ++idx) {
    const int lane = idx / Codes::kStepWords, word_idx = step * Codes::kStepWords + idx % Codes::kStepWords;
    const auto k = [&](int reg, int element) { return atom_position(lane, step, reg, element).k; };
    const int reg = 2 * (idx % Codes::kStepWords);
    const int first = Codes::kBitsPerCode == 4 ? k(0, 0) / 2 : k(reg, 0);
    const int second = Codes::kBitsPerCode == 4 ? k(2, 0) / 2 : k(reg, 1);
    codes[word_idx / 4][pair_idx * RowOfAtom::kLanes + lane][word_idx % 4] |=
        kBits[0][bytes[first]] | kBits[1][bytes[second]];
  }
}

// By the step's parity and the scale's byte.
template <bool kIsOdd>
constexpr auto kNvfp4ScaleWords = [] {
  std::array<std::array<uint32_t, 0x80>, 2> words{};
  for (int step = 0; step < 2; ++step) {
    for (uint32_t scale = 0; scale < 0x7F; ++scale) {
      words[step][scale] = Nvfp4::pack_scales(kIsOdd ? 0 : scale, kIsOdd ? scale : 0, step);
    }
  }
  return words;
}();

// What Weights::pack() does, for each of these atoms of a row.
template <class Weights, bool kIsOdd>
[[gnu::flatten]] void pack_whole_atoms(const PackRows& pass, StackIndex first, int packed_row, int begin,
                                       int end) {
  using Codes = std::conditional_t<Weights::kBitsPerCode == 4, E2m1Codes, E4m3Codes>;
  const MatrixStack& matrices = pass.matrices;
  const PackedGemm gemm{pass.packed + first.matrix * pass.layout.expert_bytes, pass.gemm};
  auto* const atoms = &gemm.atom<typename Weights::Atom>(packed_row / kStripRows, 0);
  const uint8_t* const bytes = &matrices.byte_of(first);
  const uint8_t* scales = nullptr;
  if constexpr (!has_atom_scales(Weights::kPacking))
    scales = &matrices.scales.at<uint8_t>(matrices.block_of(first));
  const int64_t scale_stride = matrices.scales.strides.column;
  const int pair_idx = packed_row % kStripRows / 2, scale_offset = pass.scale_offset;

  for (int64_t atom_idx = begin; atom_idx < end; ++atom_idx) {
    auto& atom = atoms[atom_idx];
    std::array<bool, kAtomSteps> is_zero{};
    if constexpr (Weights::kPacking == Packing::kNvfp4) {
#pragma GCC unroll 4
      for (int step = 0; step < kAtomSteps; ++step) {
        const uint32_t scale = scales[(atom_idx * kAtomSteps + step) * scale_stride] & 0x7F;
        atom.scales[pair_idx][step / 2] |= kNvfp4ScaleWords<kIsOdd>[step % 2][scale];
        is_zero[step] = scale == 0;
      }
    } else if constexpr (!has_atom_scales(Weights::kPacking)) {
      constexpr int kNoBits = -Codes::kCodeShift;
      for (int block_idx = 0; block_idx < 2; ++block_idx) {
        const int stored = scales[(atom_idx * 2 + block_idx) * scale_stride];
        const int byte = std::clamp(stored - scale_offset, kNoBits + 1, int{Weights::kMaxScaleByte});
        atom.scales[pair_idx] |=
            Weights::pack_scales(kIsOdd ? kNoBits : byte, kIsOdd ? byte : kNoBits, block_idx);
      }
    }
    const uint8_t* const atom_bytes = bytes + atom_idx * (kAtomK * Codes::kBitsPerCode / 8);
#pragma GCC unroll 4
    for (int step = 0; step < kAtomSteps; ++step) {
      if (!is_zero[step]) add_step<Codes, kIsOdd>(atom_bytes, step, pair_idx, atom.codes);
    }
  }
}

template <class Weights>
constexpr bool kHasLoop = std::is_same_v<Weights, Nvfp4> || std::is_same_v<Weights, Mxfp4> ||
                          std::is_same_v<Weights, Mxfp8> || std::is_same_v<Weights, Fp8>;

// The pass itself keeps what is rare: a last atom that is not whole, and atoms that write more than weights.
template <class Weights>
struct PackRow {
  PackRows pass;

  [[nodiscard]] StackIndex extent() const { return {pass.extent().matrix, pass.extent().row, 1}; }

  void operator()(StackIndex index) const {
    const StackIndex first{index.matrix, pass.first_row + index.row * pass.row_step, 0};
    const int packed_row = pass.first_packed_row + 2 * static_cast<int>(index.row);
    const bool writes_atom_scales = has_atom_scales(Weights::kPacking) && packed_row % kStripRows < 2;
    const bool writes_row_data =
        index.row == 0 || pass.gemm.row_scales_offset != 0 || pass.gemm.biases_offset != 0;
    const int end = writes_atom_scales ? 0 : static_cast<int>(pass.matrices.shape.column / kAtomK);
    const int begin = writes_row_data ? std::min(1, end) : 0;
    if (begin > 0) pass(index);
    const auto pack =
        packed_row % 2 == 1 ? pack_whole_atoms<Weights, true> : pack_whole_atoms<Weights, false>;
    pack(pass, first, packed_row, begin, end);
    for (index.column = end; index.column < pass.gemm.num_atoms; ++index.column) pass(index);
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

void for_each(const PackRows& pass, int64_t num_runs) {
  with_packing(pass.layout.atom.packing, [&]<class Weights> {
    if constexpr (kHasLoop<Weights>) {
      if (pass.matrices.data.strides.column == 1) return for_each(PackRow<Weights>{pass}, num_runs);
    }
    for_each<PackRows>(pass, num_runs);
  });
}

}  // namespace moesaic::cpu
