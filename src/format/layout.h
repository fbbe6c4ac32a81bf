// The packed layout: one copy of the weights for every engine, tile and batch size.
//
//   expert   a header of scales, then for FC1 and for FC2: its strips, and any further scales and biases
//   strip    16 rows over the whole of K, as atoms one after another
//   atom     16 rows x four MMAs' worth of K, codes with their scales, in the order that a warp takes them
//
// With a gate, FC1's row 2i is gate's row i and its row 2i + 1 is up's, so one lane ends up with both.
// Without, FC1 is up. FC2 is down. A linear layer is one expert with no FC2. Rows and K are padded with
// zero weights. 16-bit weights have no atoms: their rows follow one another, `row_bytes` apart.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "common/integers.h"

namespace moesaic {

constexpr int kWarpLanes = 32;
constexpr int kStripRows = 16;
constexpr int kAtomSteps = 4;  // A step is one MMA.
constexpr int kStepK = 16;     // With 16-bit operands. FP8 ones have twice as much.
constexpr int kAtomK = kAtomSteps * kStepK;
constexpr int kFp8AtomK = 2 * kAtomK;
constexpr int kWarpgroupStrips = 4;  // A warpgroup's MMA takes this many strips at once.

// Four registers: one lane's share of a step's weights.
using Fragment = std::array<uint32_t, 4>;

struct AtomPosition {
  int row, k;
};

// Where element `idx` of a fragment's register belongs. This is the A operand of an m16n8k16 MMA, with two
// elements to a register, or of an m16n8k32, with four. Its rows g and g + 8 are the strip's rows 2g and
// 2g + 1. K keeps its natural order, so that tokens can be copied to shared memory as they are.
template <int kRegisterElements = 2>
constexpr AtomPosition atom_position(int lane, int step, int reg, int idx) {
  return {.row = lane / 4 * 2 + reg % 2, .k = (step * 8 + reg / 2 * 4 + lane % 4) * kRegisterElements + idx};
}

// How weights are stored. Each has a policy type: see format/packings.h.
enum class Packing : uint8_t {
  kNvfp4,
  kMxfp4,
  kMxfp8,
  kFp8,
  kFp8ForFp8,
  kBf16,
  kFp16,
  kNvfp4ForFp4,
  kMxfp4ForFp4,
  kMxfp4ForFp8,
  kMxfp8ForFp8,
  kMxfp4AsFp8,
  kMxfp4AsFp8ByRow,
  kInt4,
  kInt4By32,
  kInt8,
  kInt4AsFp8
};

struct AtomShape {
  Packing packing;
  int k, bytes;
  bool is_row_major;
  bool has_scales_apart;  // In a table of AtomScales.
  bool has_row_scales;    // Whatever the format.
};

// FP32 scales of an atom's even and odd rows. Inside the atom they would push the next one off its cache
// line, which costs 5% of an H100's bandwidth.
struct alignas(16) AtomScales {
  float even, odd;
};

// A row's result is  accumulator x kDecodeFactor x (even or odd) x [row scale] x [input] + [bias].
struct alignas(16) GemmScales {
  // For even and odd rows: NVFP4's global scale, the power of two taken out of MX or integer scales,
  // per-tensor FP8's scale, and otherwise 1.
  float even, odd;
  // The stored scale of this GEMM's input, or 1. NVFP4 inputs are multiplied by it here. A static FP8
  // scale instead becomes the scale of each of the input's blocks.
  float input;
  // These say which main loops would be wrong for this matrix, and each packing's finish_row() says when.
  // Weights can change under a live graph, so the kernel reads them, and not the host.
  bool is_irregular = false;
  bool needs_second_sums = false;
};

// One of an expert's matrices. Offsets are in bytes from the start of the expert.
struct GemmLayout {
  int num_rows = 0, k = 0;  // Without padding.
  int num_strips = 0, num_atoms = 0;
  int row_bytes = 0;  // Of row-major weights.
  int64_t scales_offset = 0, atoms_offset = 0;
  int64_t atom_scales_offset = 0;                    // AtomScales [atom][strip], or 0 if absent.
  int64_t row_scales_offset = 0, biases_offset = 0;  // Each is float [16 x num_strips], or 0 if absent.

  [[nodiscard]] constexpr int64_t atom_offset(int strip_idx, int atom_idx, int atom_bytes) const {
    return atoms_offset + (int64_t{strip_idx} * num_atoms + atom_idx) * atom_bytes;
  }
  [[nodiscard]] constexpr int64_t atom_scale_offset(int strip_idx, int atom_idx) const {
    return atom_scales_offset + (int64_t{atom_idx} * num_strips + strip_idx) * int64_t{sizeof(AtomScales)};
  }
};

// One packed matrix of one expert.
struct PackedGemm {
  std::byte* expert;
  const GemmLayout& layout;

  template <class Value>
  [[nodiscard]] constexpr Value* at(int64_t offset) const {
    return static_cast<Value*>(static_cast<void*>(expert + offset));
  }
  [[nodiscard]] constexpr GemmScales& header() const { return *at<GemmScales>(layout.scales_offset); }
  template <class Atom>
  [[nodiscard]] constexpr Atom& atom(int strip_idx, int atom_idx) const {
    return *at<Atom>(layout.atom_offset(strip_idx, atom_idx, sizeof(Atom)));
  }
  [[nodiscard]] constexpr AtomScales& atom_scales(int strip_idx, int atom_idx) const {
    return *at<AtomScales>(layout.atom_scale_offset(strip_idx, atom_idx));
  }
};

enum class LayerKind : uint8_t { kGatedExperts, kUngatedExperts, kLinear };

struct LayoutRequest {
  LayerKind kind = LayerKind::kGatedExperts;
  AtomShape atom{};
  int hidden = 0, intermediate = 0;  // A linear layer's K and N.
  int num_experts = 1;
  bool has_row_scales = false;  // Per-channel FP8, and a linear layer's parts.
  bool has_fc1_biases = false, has_fc2_biases = false;
};

struct ExpertLayout {
  LayerKind kind;
  AtomShape atom;
  int hidden, intermediate, num_experts;
  GemmLayout fc1, fc2;
  int64_t expert_bytes;

  [[nodiscard]] constexpr bool is_linear() const { return kind == LayerKind::kLinear; }
  [[nodiscard]] constexpr int output_columns() const { return is_linear() ? intermediate : hidden; }
  // A 16-bit linear layer's matrix stays a tensor of its own, which cuBLAS and embeddings can share.
  [[nodiscard]] constexpr bool borrows_matrix() const { return is_linear() && atom.is_row_major; }
};

constexpr int kHeaderBytes = 128;  // Keeps the atoms on cache lines.

constexpr ExpertLayout expert_layout(const LayoutRequest& request) {
  const AtomShape atom = request.atom;
  ExpertLayout layout{request.kind, atom, request.hidden, request.intermediate, request.num_experts,
                      {},           {},   kHeaderBytes};
  const auto take = [&](int64_t bytes) {
    const int64_t offset = layout.expert_bytes;
    layout.expert_bytes += round_up(bytes, kHeaderBytes);
    return offset;
  };
  const auto gemm = [&](int num_rows, int k, int64_t scales_offset, bool has_biases) {
    const int num_strips = round_up(ceil_div(num_rows, kStripRows), kWarpgroupStrips);
    const int num_atoms = ceil_div(k, atom.k);
    const int64_t weight_bytes = layout.borrows_matrix() ? 0 : int64_t{num_strips} * num_atoms * atom.bytes;
    const int64_t scale_bytes = int64_t{num_strips} * num_atoms * int64_t{sizeof(AtomScales)};
    const int64_t column_bytes = int64_t{num_strips} * kStripRows * int64_t{sizeof(float)};
    return GemmLayout{
        .num_rows = num_rows,
        .k = k,
        .num_strips = num_strips,
        .num_atoms = num_atoms,
        .row_bytes = atom.is_row_major ? num_atoms * atom.bytes / kStripRows : 0,
        .scales_offset = scales_offset,
        .atoms_offset = take(weight_bytes),
        .atom_scales_offset = atom.has_scales_apart ? take(scale_bytes) : 0,
        .row_scales_offset = request.has_row_scales || atom.has_row_scales ? take(column_bytes) : 0,
        .biases_offset = has_biases ? take(column_bytes) : 0};
  };
  const int fc1_rows = request.intermediate * (request.kind == LayerKind::kGatedExperts ? 2 : 1);
  layout.fc1 = gemm(fc1_rows, request.hidden, 0, request.has_fc1_biases);
  if (!layout.is_linear()) {
    layout.fc2 = gemm(request.hidden, request.intermediate, sizeof(GemmScales), request.has_fc2_biases);
  }
  return layout;
}

}  // namespace moesaic
