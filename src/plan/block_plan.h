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

// The most that the slots of one token publish (gemv_plan.h).
constexpr int kMaxGemvActivations = 15 * 1024;

// A logit is the sum of this many parts of K, in order, wherever it is computed.
constexpr int kLogitParts = 16;

// How the logits are shared out, if the launch routes for itself. For each run of tokens there are the
// experts' tiles, and then the gate's if there is one.
struct LogitTile {
  int experts = 0, tokens = 0;  // Each is at most an octet.
  int across = 0, count = 0;    // The tiles of a run of tokens, and of all.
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
  int64_t shared_beside = 0;  // For the shared experts' launch, if it runs beside the other.
  int64_t layers = 0;         // Otherwise each has this in turn.
  int64_t bytes = 0;
};

// Each reason completes "... because", and is empty where the part is inside the routed experts' launch.
struct BlockLaunches {
  std::string_view why_router_is_apart, why_shared_are_apart;
  LayerSpec spec;  // Of the routed experts' launch, with any shared ones that it holds.
  Batch batch;
  int num_shared_inside = 0;
  int slots_width = 0;
  int shared_blocks = 0, routed_blocks = 0;  // Unless they are zero, the two launches run side by side.
  LogitTile logit_tile{};
  int shared_row_bytes = 0;
  BlockWorkspace workspace{};

  [[nodiscard]] constexpr bool routes_inside() const { return why_router_is_apart.empty(); }
};

// The workspace does not shrink as the batch grows, which is at least one token.
BlockLaunches plan_block(const BlockSpec& block, int64_t num_tokens, const DeviceSpec& device,
                         const PlanOptions& options, const PlanOptions& shared_options);

}  // namespace moesaic
