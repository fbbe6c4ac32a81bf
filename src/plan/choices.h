// The planner's own choices: what is fastest. launch_plan.cpp lets hints replace them, and sees to what can
// run.
#pragma once

#include <cstdint>

#include "common/call.h"
#include "moesaic/plan.h"
#include "plan/launch_plan.h"
#include "plan/tile.h"

namespace moesaic {

// Of one expert, or of a linear layer.
int64_t expert_weight_bytes(const ExpertLayout& layout);

Engine choose_engine(const ExpertLayout& layout, Batch batch, const DeviceSpec& gpu);

// A batch, and what it runs on.
struct Work {
  const LayerSpec& spec;
  TileRules rules;
  int num_blocks;
  int64_t num_tokens;
  int top_k;
  int num_pairs;  // Of a chunk.

  // The rows of a row tile, under even routing.
  [[nodiscard]] constexpr int typical_rows(int row_tile_tokens) const {
    const int expert_rows = ceil_div(num_pairs, spec.layout.num_experts);
    return ceil_div(expert_rows, ceil_div(expert_rows, row_tile_tokens));
  }
  [[nodiscard]] TileSize typical_fc1_tile(const LaunchPlan& plan) const;
  // If whole tiles cut a linear layer.
  [[nodiscard]] constexpr int64_t num_linear_tiles(int row_tile_tokens,
                                                   int tile_strips = kMaxTileStrips) const {
    return ceil_div(num_tokens, row_tile_tokens) * ceil_div(spec.layout.fc1.num_strips, tile_strips);
  }
};

// Each is given the members of the plan that plan_launch() has settled before it.
int choose_k_parts(const Work& work);
bool chooses_to_deal(const Work& work, const LaunchPlan& plan);
bool chooses_to_round_in_tiles(const Work& work);
bool chooses_to_round_in_epilogue(const Work& work, const LaunchPlan& plan);
bool chooses_to_copy_in_bulk(const Work& work, const LaunchPlan& plan);
bool chooses_to_add_atomically(const Work& work, const LaunchPlan& plan);
int choose_row_tile_tokens(const Work& work, const LaunchPlan& plan);
int choose_tile_strips(const Work& work, const LaunchPlan& plan, int most_rows, int ring_bytes);
int choose_fc1_tile_strips(const Work& work, const LaunchPlan& plan);
int choose_num_stages(const Work& work, const LaunchPlan& plan, int most_rows, int ring_bytes);
int choose_band_row_tiles(const Work& work, const LaunchPlan& plan);
int choose_prefetch_bytes(const Work& work, const LaunchPlan& plan);
int choose_quantize_tasks(const Work& work, const LaunchPlan& plan);
int choose_rounded_items(const Work& work, const LaunchPlan& plan, int width);

}  // namespace moesaic
