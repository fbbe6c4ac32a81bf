// The operands that several functions share, checked and turned into what back ends take.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "api/argument.h"
#include "format/stack.h"
#include "moesaic/moe.h"

namespace moesaic {

// Quantised matrices whose three members agree with each other.
class QuantizedArgument {
 public:
  QuantizedArgument(std::string_view name, const QuantizedView& view);

  // Counting weights, not bytes.
  [[nodiscard]] std::span<const int64_t> shape() const {
    return std::span(shape_).first(data_.shape().size());
  }
  [[nodiscard]] std::array<Argument, 3> members() const { return {data_, scales_, global_scale_}; }
  [[nodiscard]] Nvfp4Stack as_stack() const;

 private:
  Argument data_, scales_, global_scale_;
  std::array<int64_t, 3> shape_{};
};

// Checks the shapes against the layer's.
ExpertStacks check_weights(const MoeWeights& weights, const MoeConfig& config, Device device);

// Tokens with their routing, whose shapes agree.
struct InputArguments {
  InputArguments(const MoeInputs& inputs, int64_t hidden, Device device);

  Argument x, topk_ids, topk_weights;
  Batch batch;
};

}  // namespace moesaic
