// What planning and running both derive from a layer's configuration.
#pragma once

#include <cstdint>

#include "common/call.h"
#include "format/layout.h"
#include "format/nvfp4.h"
#include "moesaic/plan.h"

namespace moesaic {

// Throws std::invalid_argument for a batch that no layer can run.
void check_batch(Batch batch);

// The configuration has passed why_unsupported().
constexpr ExpertLayout layout_of(const MoeConfig& config) {
  return expert_layout(static_cast<int>(config.hidden), static_cast<int>(config.intermediate),
                       static_cast<int>(config.num_experts), sizeof(Nvfp4::Atom));
}

// What to ask a caller for, so that a back end finds `aligned_bytes` wherever the workspace starts.
constexpr int64_t with_alignment_slack(int64_t aligned_bytes) { return aligned_bytes + kWorkspaceAlignment; }

}  // namespace moesaic
