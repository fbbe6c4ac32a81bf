#include "api/bound_layer.h"

#include <iostream>

#include "api/trusted_engine.h"
#include "common/build_info.h"
#include "cpu/layer.h"
#include "cuda/gemv.h"
#include "cuda/known_answers.h"
#include "cuda/layer.h"
#include "plan/launch_plan.h"

namespace moesaic {

void BoundLayer::prepare_gpu() {
  if constexpr (build::kWithCuda) {
    static EngineTrust trust(gpu::answer, gpu::answer_by_tcgen05, std::cerr);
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
                     const TensorView& workspace, Stream stream) const {
  call.add_packed(packed);
  call.add_out(out, spec_.dtype);
  const Batch batch = call.batch();
  if (batch.num_tokens == 0) return;

  const bool is_cpu = device_.type == DeviceType::kCpu;
  const auto num_blocks = static_cast<int>(options_.max_sms.value_or(device_spec_.num_sms));
  call.add_workspace(workspace, is_cpu ? cpu::plan(spec_, batch, device_spec_).workspace_bytes
                                       : workspace_bytes(spec_, batch, num_blocks));
  launch(spec_, call.call(), stream);
}

void BoundLayer::launch(const LayerSpec& spec, const LayerCall& call, [[maybe_unused]] Stream stream,
                        [[maybe_unused]] const routing::InLaunch* router) const {
  if (device_.type == DeviceType::kCpu) {
    cpu::run_layer(spec, call);
  } else if constexpr (build::kWithCuda) {
    const Batch batch{call.num_tokens, call.top_k};
    const int num_logits = router != nullptr ? router->product.num_rows() : 0;
    if (const auto gemv = plan_gemv(spec, batch, device_spec_, options_, call.num_blocks, num_logits))
      return gpu::run_gemv(spec, *gemv, call, device_.index, stream, router);
    const LaunchPlan plan = plan_launch(spec, batch, device_spec_, options_, traits_of(call, spec));
    gpu::run_layer(spec, plan, call, device_.index, stream, nullptr, router);
  }
}

}  // namespace moesaic
