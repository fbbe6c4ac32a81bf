// The launch for the fewest tokens: a linear layer's up to eight, and experts' one. Such a launch is over in
// microseconds, so its kernel (cuda/gemv/kernel.cuh) has no roles and no list of tasks.
#pragma once

#include <array>
#include <optional>

#include "common/call.h"
#include "format/packings.h"
#include "moesaic/plan.h"
#include "plan/devices.h"
#include "plan/task.h"

namespace moesaic {

constexpr int kGemvWarps = 16;
constexpr int kGemvStages = 2;  // Of each warp. With more, some warps' later pieces overtake others' first.
constexpr int kMaxGemvSlots = 16;
constexpr int kGemvRouterColumns = 4 * kSegmentColumns;  // What a warp multiplies at a time.
constexpr int kMaxGemvRouterItems = 256;
constexpr int kGemvControlBytes = 3 * 1024;

constexpr bool has_gemv(Packing packing) {
  return !takes_rounded_inputs(packing) || packing == Packing::kFp8ForFp8;
}

// A *piece* is some atoms of one strip: what a warp copies and multiplies at a time. It fills a stage of the
// warp's own ring. Most chips have 99 KiB of shared memory, where the rings have room for half as much.
constexpr int piece_atoms(int atom_bytes, int architecture) {
  const bool has_room = !is_before_hopper(architecture) && architecture < 120;
  return atom_bytes < 1024 ? 4 : (atom_bytes < 2048 ? 4 : 2) / (has_room ? 1 : 2);
}

// The last warp takes no piece of FC2, and clears up instead.
constexpr int warps_of_gemm(int gemm_idx) { return kGemvWarps - gemm_idx; }

// A strip's header, row scales and biases.
struct alignas(16) StripTerms {
  GemmScales header;
  std::array<float, kStripRows> scales, biases;
};

struct GemvGemm {
  int num_strips;  // Those that have rows.
  int strip_pieces;
  int tokens_offset, token_scales_offset, terms_offset;  // In shared memory.
};

struct GemvPlan {
  int architecture;
  int num_blocks;
  std::array<GemvGemm, 2> gemms;
  int item_columns;  // Of a token, that a warp converts at a time.
  int slot_activations;
  int router_rows;  // Of a block, the gate's among them.
  int stage_bytes;
  int parts_offset, atom_scales_offset, scratch_offset, ring_offset, shared_bytes;
};

// `num_logits` are the router's, with any gate, if it is to run inside. Nothing if the other kernel is the
// one to run.
std::optional<GemvPlan> plan_gemv(const LayerSpec& spec, Batch batch, const DeviceSpec& gpu,
                                  const PlanOptions& options, int num_blocks = 0, int num_logits = 0);

// The part of it that users see, but for the workspace.
Plan summarize(const GemvPlan& plan, const LayerSpec& spec, Batch batch);

}  // namespace moesaic
