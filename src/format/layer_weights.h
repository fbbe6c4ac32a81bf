// All that a layer is built from, once its views have been checked: what packing and the reference are given.
#pragma once

#include <string>
#include <vector>

#include "format/layout.h"
#include "format/stack.h"

namespace moesaic {

// Gate, up, down, or one part of a linear layer.
struct Projection {
  std::string name{};  // For messages: "gate", or "weight[1]".
  MatrixStack matrices{};
  // At {expert, row, 0}, as Argument::as_stack(1) gives them: kBf16, kFp16 or kFp32. Absent ones are zero.
  StridedStack biases{};
};

struct GemmWeights {
  // In FC1 {gate, up}, {up}, or a linear layer's parts in order. In FC2 {down}, or none. All of one format.
  std::vector<Projection> projections{};
  // At {expert, 0, 0}, as Argument::as_stack(0) gives them, in any floating-point type. Absent ones are 1.
  StridedStack input_scales{};
};

struct LayerWeights {
  LayerKind kind = LayerKind::kGatedExperts;
  GemmWeights fc1{}, fc2{};
};

// Gives each of a linear layer's parts its own rows of the one bias.
inline void share_out_biases(std::vector<Projection>& parts, StridedStack biases) {
  for (Projection& part : parts) {
    part.biases = biases;
    biases = biases.from({0, part.matrices.shape.row, 0});
  }
}

}  // namespace moesaic
