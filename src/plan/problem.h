// What planning and running both derive from a layer's configuration.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/call.h"
#include "format/layout.h"
#include "format/packings.h"
#include "format/traits.h"
#include "moesaic/plan.h"

namespace moesaic {

constexpr int64_t kMaxFeatures = 65536;

// Throws std::invalid_argument for a batch that no layer can run.
void check_batch(Batch batch);

constexpr bool has_gate(Activation activation) { return activation.kind != ActivationKind::kRelu2; }

// Here and below, the configuration has passed why_unsupported().
constexpr LayerSpec spec_of(const MoeConfig& config) {
  const LayoutRequest request{
      .kind = has_gate(config.activation) ? LayerKind::kGatedExperts : LayerKind::kUngatedExperts,
      .atom = atom_shape(packing_for(config.format, config.input_format,
                                     std::max(config.hidden, config.intermediate), config.has_small_groups)),
      .hidden = static_cast<int>(config.hidden),
      .intermediate = static_cast<int>(config.intermediate),
      .num_experts = static_cast<int>(config.num_experts),
      .has_row_scales = needs_row_scales(config.format, 1),
      .has_fc1_biases = config.has_gate_bias || config.has_up_bias,
      .has_fc2_biases = config.has_down_bias};
  return {.layout = expert_layout(request),
          .input_format = config.input_format,
          .has_expert_input_scales = config.has_expert_input_scales,
          .activation = config.activation,
          .dtype = config.dtype};
}

constexpr LayerSpec spec_of(const LinearConfig& config) {
  const LayoutRequest request{.kind = LayerKind::kLinear,
                              .atom = atom_shape(packing_for(config.format, config.input_format,
                                                             config.in_features, config.has_small_groups)),
                              .hidden = static_cast<int>(config.in_features),
                              .intermediate = static_cast<int>(config.out_features),
                              .has_row_scales = needs_row_scales(config.format, config.num_parts),
                              .has_fc1_biases = config.has_bias};
  return {.layout = expert_layout(request), .input_format = config.input_format, .dtype = config.dtype};
}

// The same for any configuration. Throws std::invalid_argument if the device cannot run it.
LayerSpec checked_spec(const MoeConfig& config, const DeviceSpec& device, const PlanOptions& options);
LayerSpec checked_spec(const LinearConfig& config, const DeviceSpec& device, const PlanOptions& options);

// Checks the batch.
Plan plan(const LayerSpec& spec, Batch batch, const DeviceSpec& device, const PlanOptions& options);

// What to ask a caller for, so that a back end finds `aligned_bytes` wherever the workspace starts.
constexpr int64_t with_alignment_slack(int64_t aligned_bytes) { return aligned_bytes + kWorkspaceAlignment; }

}  // namespace moesaic
