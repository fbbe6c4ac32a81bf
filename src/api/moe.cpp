#include "moesaic/moe.h"

#include "api/bound_layer.h"

namespace moesaic {

Moe::Moe(const MoeConfig& config, Device device, const PlanOptions& options)
    : config_(config), layer_(std::make_shared<const BoundLayer>(config, device, options)) {}

int64_t Moe::packed_expert_bytes() const { return layer_->spec().layout.expert_bytes; }

void Moe::pack(const MoeWeights& weights, const TensorView& packed, Stream stream) const {
  layer_->pack(weights, config_, packed, stream);
}

Plan Moe::plan(Batch batch) const { return layer_->plan(batch); }

void Moe::run(const TensorView& packed, const MoeInputs& inputs, const TensorView& out,
              const TensorView& workspace, Stream stream) const {
  CheckedCall call = layer_->start_call(inputs.x, inputs.quantized_x);
  call.add_routing(inputs);
  layer_->run(call, packed, out, workspace, stream);
}

}  // namespace moesaic
