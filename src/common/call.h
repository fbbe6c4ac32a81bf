// A layer and one call of it, once they have been checked: what a back end is given.
#pragma once

#include <cstddef>
#include <cstdint>

#include "format/layout.h"
#include "moesaic/formats.h"
#include "moesaic/tensor.h"

namespace moesaic {

// All that is fixed when a layer is built.
struct LayerSpec {
  ExpertLayout layout{};
  InputFormat input_format = InputFormat::kNone;
  bool has_expert_input_scales = false;  // FC1's stored input scale may differ between experts.
  Activation activation{};               // A linear layer has none.
  DType dtype = DType::kBf16;            // Of the output, and of tokens that are not quantised.
};

constexpr int64_t element_bytes(DType dtype) {
  switch (dtype) {
    case DType::kUint8:
    case DType::kFloat8E4m3: return 1;
    case DType::kBf16:
    case DType::kFp16: return 2;
    case DType::kFp32:
    case DType::kInt32: return 4;
    default: return 8;
  }
}

// A matrix with any strides, aligned only to its element.
struct StridedMatrix {
  void* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;  // In elements.
  DType dtype = DType::kUint8;

  template <class Element>
  [[nodiscard]] constexpr Element& at(int64_t row, int64_t column) const {
    return static_cast<Element*>(data)[row * row_stride + column * column_stride];
  }
};

// Whether `width` elements of each row can be read and written `count` at a time.
inline bool is_in_runs_of(int count, const StridedMatrix& matrix, int width) {
  constexpr int64_t kMaxRowStride = INT32_MAX;  // A GPU keeps a row's bytes in 32 bits.
  return reinterpret_cast<uintptr_t>(matrix.data) % (element_bytes(matrix.dtype) * count) == 0 &&
         matrix.column_stride == 1 && width % count == 0 && matrix.row_stride % count == 0 &&
         matrix.row_stride >= 0 && matrix.row_stride <= kMaxRowStride;
}

// Whether its rows of `width` values can be read and written eight values at a time.
inline bool is_in_vectors(const StridedMatrix& matrix, int width) {
  constexpr int kValues = 8;
  const int elements = matrix.dtype == DType::kUint8 ? kValues / 2 : kValues;
  return width % kValues == 0 && is_in_runs_of(elements, matrix, elements);
}

constexpr int kWorkspaceAlignment = 256;

// Two launches of a block may run side by side, on different SMs: the shared experts', and then the routed
// ones', whose sum alone waits for the first.
enum class Beside : uint8_t { kNothing, kNextLaunch, kLaunchBefore };

struct LayerCall {
  const std::byte* packed = nullptr;  // [E][ExpertLayout::expert_bytes], aligned to 16 bytes or more.
  // If the layout borrows_matrix(): [N, K], its column stride 1, and its rows aligned to 16 bytes.
  StridedMatrix matrix{};

  int num_tokens = 0;  // At least one.
  int top_k = 1;

  // Tokens that arrive in the layer's input format have scales, and x then holds their codes: kUint8 pairs
  // or kFloat8E4m3. The scale of element k is at (token, k / block_size()), or at (token, 0) if a row has
  // one. It is kFloat8E4m3, kUint8 (UE8M0), kFp32, kBf16 or kFp16. The layer's stored scale for FC1 is
  // unused.
  StridedMatrix x{}, x_scales{};
  const float* x_global_scale = nullptr;  // NVFP4's.

  // A linear layer has none. Nor have shared experts: every token takes them all, with a weight of 1.
  StridedMatrix topk_ids{}, topk_weights{};
  // If there is a map, an id from 0 to num_mapped_ids - 1 names expert_map[id], which may itself be no
  // expert.
  const int32_t* expert_map = nullptr;
  int num_mapped_ids = 0;

  // In a block on a GPU, the layer's first experts may be its shared ones. `packed` then has only the others.
  const std::byte* shared_packed = nullptr;
  int num_shared = 0;
  // Or else their results may be given, as BF16 rows on 16 bytes. The weights then have a last column for
  // them.
  StridedMatrix shared_results{};
  Beside beside = Beside::kNothing;
  int num_blocks = 0;  // If it is to have fewer than its layer may.

  StridedMatrix out{};             // For experts it may be the very same view as x. It overlaps nothing else.
  std::byte* workspace = nullptr;  // Holds anything. Aligned to kWorkspaceAlignment.

  [[nodiscard]] constexpr bool has_quantized_tokens() const { return x_scales.data != nullptr; }
  [[nodiscard]] constexpr bool is_shared(int expert_idx) const { return expert_idx < num_shared; }
  // Within its own tensor.
  [[nodiscard]] constexpr int row_of(int expert_idx) const {
    return expert_idx - (is_shared(expert_idx) ? 0 : num_shared);
  }
  [[nodiscard]] constexpr const std::byte* expert(int expert_idx, const ExpertLayout& layout) const {
    return (is_shared(expert_idx) ? shared_packed : packed) + row_of(expert_idx) * layout.expert_bytes;
  }
};

}  // namespace moesaic
