// How a whole block runs: which of its parts share the routed experts' launch, and where they meet otherwise.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "common/call.h"
#include "moesaic/plan.h"
#include "plan/launch_plan.h"

namespace moesaic {

// The most that a launch routes for itself.
constexpr int kMaxRoutedTokens = 16, kMaxRoutedSlots = 256, kMaxRoutedLogits = 8192;

// A logit is the sum of this many parts of K, in order, wherever it is computed.
constexpr int kLogitParts = 16;

// What one block multiplies at a time, if the launch routes for itself. Each side is at most an octet.
struct LogitTile {
  int experts = 0, tokens = 0;
};

struct BlockSpec {
  const LayerSpec& experts;
  const LayerSpec* shared;  // Or null.
  int num_ids, top_k;       // The router's.
  bool has_gate;
  bool has_logits = false;    // The caller has computed them.
  bool is_in_vectors = true;  // Tokens, the router's weights and the gate's.
};

// Offsets into the workspace.
struct BlockWorkspace {
  int64_t logits = 0, gate_logits = 0, slot_experts = 0, slot_weights = 0, shared_results = 0;
  int64_t layers = 0;  // Each layer's launch has it in turn.
  int64_t bytes = 0;
};

// Each reason completes "... because", and is empty where the part is inside the routed experts' launch.
struct BlockLaunches {
  std::string_view why_router_is_apart, why_shared_are_apart;
  LayerSpec spec;  // Of the routed experts' launch, with any shared ones that it holds.
  Batch batch;
  int num_shared_inside = 0;
  int slots_width = 0;
  LogitTile logit_tile{};
  int shared_row_bytes = 0;
  BlockWorkspace workspace{};

  [[nodiscard]] constexpr bool routes_inside() const { return why_router_is_apart.empty(); }
};

// The workspace does not shrink as the batch grows, which is at least one token.
BlockLaunches plan_block(const BlockSpec& block, int64_t num_tokens, const DeviceSpec& device,
                         const PlanOptions& options, const PlanOptions& shared_options);

}  // namespace moesaic
