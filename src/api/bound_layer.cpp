#include "api/bound_layer.h"

#include <iostream>

#include "api/trusted_engine.h"
#include "common/build_info.h"
#include "cpu/layer.h"
#include "cuda/known_answers.h"
#include "cuda/layer.h"
#include "plan/launch_plan.h"

namespace moesaic {

void BoundLayer::prepare_gpu() {
  if constexpr (build::kWithCuda) {
    static EngineTrust trust(gpu::answer, std::cerr);
    options_.engine =
        trust.engine_for(spec_.layout.atom.packing, options_.engine, device_spec_, device_.index);
    gpu::prepare_layer(spec_, device_spec_, device_.index);
  }
}

Plan BoundLayer::plan(Batch batch) const {
  // A CPU's threads can be set at any time.
  return moesaic::plan(spec_, batch, device_.type == DeviceType::kCpu ? cpu::describe() : device_spec_,
                       options_);
}

CheckedCall BoundLayer::start_call(const TensorView& x, const QuantizedView& quantized_x) const {
  CheckedCall call(spec_, device_);
  call.add_tokens(x, quantized_x, {spec_.dtype});
  return call;
}

void BoundLayer::run(CheckedCall& call, const TensorView& packed, const TensorView& out,
                     const TensorView& workspace, [[maybe_unused]] Stream stream) const {
  call.add_packed(packed);
  call.add_out(out, spec_.dtype);
  const Batch batch = call.batch();
  if (batch.num_tokens == 0) return;

  if (device_.type == DeviceType::kCpu) {
    call.add_workspace(workspace, cpu::plan(spec_, batch, device_spec_).workspace_bytes);
    cpu::run_layer(spec_, call.call());
  } else if constexpr (build::kWithCuda) {
    const LaunchPlan launch =
        plan_launch(spec_, batch, device_spec_, options_, traits_of(call.call(), spec_));
    call.add_workspace(workspace, launch.workspace.bytes);
    gpu::run_layer(spec_, launch, call.call(), device_.index, stream);
  }
}

void BoundLayer::launch(const LayerSpec& spec, const LayerCall& call, [[maybe_unused]] Stream stream,
                        [[maybe_unused]] const routing::InLaunch* router) const {
  if (device_.type == DeviceType::kCpu) {
    cpu::run_layer(spec, call);
  } else if constexpr (build::kWithCuda) {
    const LaunchPlan plan =
        plan_launch(spec, {call.num_tokens, call.top_k}, device_spec_, options_, traits_of(call, spec));
    gpu::run_layer(spec, plan, call, device_.index, stream, nullptr, router);
  }
}

}  // namespace moesaic
