#include "moesaic/linear.h"

#include "api/bound_layer.h"

namespace moesaic {

Linear::Linear(const LinearConfig& config, Device device, const PlanOptions& options)
    : config_(config), layer_(std::make_shared<const BoundLayer>(config, device, options)) {}

int64_t Linear::packed_bytes() const { return layer_->spec().layout.expert_bytes; }

void Linear::pack(const LinearWeights& weights, const TensorView& packed, Stream stream) const {
  layer_->pack(weights, config_, packed, stream);
}

Plan Linear::plan(int64_t num_tokens) const { return layer_->plan({num_tokens, 1}); }

void Linear::run(const TensorView& packed, const LinearInputs& inputs, const TensorView& out,
                 const TensorView& workspace, Stream stream) const {
  CheckedCall call = layer_->start_call(inputs.x, inputs.quantized_x);
  call.add_matrix(inputs.weight);
  layer_->run(call, packed, out, workspace, stream);
}

void Linear::check(const LinearInputs& inputs, const TensorView& out) const {
  CheckedCall call = layer_->start_call(inputs.x, inputs.quantized_x);
  call.add_matrix(inputs.weight);
  call.add_out(out, config_.dtype);
}

}  // namespace moesaic
