// What Moe and Linear share: a layer of either kind, bound to a device and so to a back end.
#pragma once

#include "api/checked_call.h"
#include "api/checked_weights.h"
#include "api/packing.h"
#include "common/call.h"
#include "moesaic/plan.h"
#include "plan/problem.h"
#include "route/in_launch.h"

namespace moesaic {

class BoundLayer {
 public:
  template <class Config>
  BoundLayer(const Config& config, Device device, const PlanOptions& options)
      : device_(device),
        device_spec_(describe(device)),
        options_(options),
        spec_(checked_spec(config, device_spec_, options)) {
    if (device.type == DeviceType::kCuda) prepare_gpu();
  }

  [[nodiscard]] const LayerSpec& spec() const { return spec_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const DeviceSpec& device_spec() const { return device_spec_; }
  [[nodiscard]] const PlanOptions& options() const { return options_; }

  template <class Weights, class Config>
  void pack(const Weights& weights, const Config& config, const TensorView& packed, Stream stream) const {
    const Argument destination = check_packed(packed, spec_.layout, device_);
    pack_layer(check_weights(weights, config, device_, destination), spec_.layout,
               static_cast<std::byte*>(packed.data), device_, stream);
  }

  [[nodiscard]] Plan plan(Batch batch) const;

  // A call with its tokens alone.
  [[nodiscard]] CheckedCall start_call(const TensorView& x, const QuantizedView& quantized_x) const;

  // Completes a call that has all its other inputs, and runs it.
  void run(CheckedCall& call, const TensorView& packed, const TensorView& out, const TensorView& workspace,
           Stream stream) const;

  // Runs a call that has been checked, as a layer of `spec`, which differs from this one's at most in its
  // experts' number and input scales, and in the tokens' type.
  void launch(const LayerSpec& spec, const LayerCall& call, Stream stream,
              const routing::InLaunch* router = nullptr) const;

 private:
  void prepare_gpu();

  Device device_;
  DeviceSpec device_spec_;
  PlanOptions options_;
  LayerSpec spec_;
};

}  // namespace moesaic
