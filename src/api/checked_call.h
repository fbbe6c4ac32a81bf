// The arguments of one call of a layer, checked one by one and gathered into what back ends take.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>

#include "api/argument.h"
#include "common/call.h"
#include "moesaic/moe.h"

namespace moesaic {

// The memory of a layer's packed weights.
Argument check_packed(const TensorView& packed, const ExpertLayout& layout, Device device);

// Tokens are added first. What is written is added last, and must lie apart from all before it.
class CheckedCall {
 public:
  CheckedCall(const LayerSpec& spec, Device device) : spec_(spec), device_(device) {}

  void add_tokens(const TensorView& x, const QuantizedView& quantized_x, std::initializer_list<DType> dtypes);
  void add_routing(const MoeInputs& inputs);
  void add_expert_map(const TensorView& expert_map);
  void add_packed(const TensorView& packed);
  void add_matrix(const TensorView& weight);  // It is given exactly if the layout borrows one.
  // For a block's further arguments.
  const Argument& add(const Argument& argument);
  void add_written(const Argument& argument) { expect_apart_from_others(add(argument), 0); }
  void add_out(const TensorView& out, DType dtype);
  void add_workspace(const TensorView& workspace, int64_t aligned_bytes);

  [[nodiscard]] Batch batch() const { return {call_.num_tokens, call_.top_k}; }
  [[nodiscard]] const LayerCall& call() const { return call_; }

 private:
  static constexpr size_t kMaxArguments = 14;

  void set_batch(Batch batch);
  void expect_apart_from_others(const Argument& written, size_t first_idx) const;

  const LayerSpec& spec_;
  Device device_;
  LayerCall call_{};
  std::array<std::optional<Argument>, kMaxArguments> arguments_{};
  size_t num_arguments_ = 0;
};

}  // namespace moesaic
