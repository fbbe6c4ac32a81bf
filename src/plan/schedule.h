// The ordered list of a launch's tasks. It is never stored: every block computes task i for itself.
//
// A task waits only for tasks before it. Blocks claim tasks in order and run them in order, so the
// earliest unfinished task can always run, however few blocks are resident.
#pragma once

#include <algorithm>

#include "common/integers.h"
#include "format/layout.h"
#include "plan/launch_plan.h"
#include "plan/task.h"

namespace moesaic {

// One expert's share of a chunk.
struct ExpertRoutes {
  int expert_idx;
  Span rows, groups;
};

// How many tiles each group is cut into: the fewest that the math warps can hold, and then as many
// more as fit in the same number of waves. At one token that gives every block an equal share.
constexpr int tiles_per_group(const TileRules& rules, int num_strips, int num_groups, int num_blocks) {
  const int fewest = ceil_div(num_strips, kNumMathWarps);
  if (num_groups == 0 || num_groups >= num_blocks) return fewest;
  const int num_waves = quotient(num_groups * fewest + num_blocks - 1, num_blocks);
  return std::min(quotient(num_waves * num_blocks, num_groups), num_strips / rules.strip_multiple);
}

// The workspace holds one chunk of tokens at a time. After the last comes an empty one.
constexpr Span chunk_from(int first_token, int num_tokens, const LaunchPlan& plan) {
  return {first_token, std::min(plan.chunk_tokens, num_tokens - first_token)};
}

// Where a chunk's tasks begin, counted over the whole launch.
struct ScheduleStart {
  int task_idx = 0;
  int num_finished = 0;  // As Task::after_finished counts them.
};

// The tasks of one chunk of tokens, once its pairs have been counted.
template <TileRules kRules>
class Schedule {
 public:
  constexpr Schedule(const ExpertLayout& layout, const LaunchPlan& plan, Span chunk, int num_groups,
                     bool stages_tokens, ScheduleStart start)
      : layout_(layout),
        plan_(plan),
        start_(start),
        chunk_(chunk),
        fc1_group_tiles_(tiles_per_group(kRules, layout.fc1.num_strips, num_groups, plan.num_blocks)),
        fc2_group_tiles_(tiles_per_group(kRules, layout.fc2.num_strips, num_groups, plan.num_blocks)),
        route_end_(plan.sorts_in_every_block ? 0 : std::min(layout.num_experts, plan.num_blocks)),
        stage_end_(route_end_ + (stages_tokens ? std::min(chunk.count, plan.num_blocks) : 0)),
        fc1_end_(stage_end_ + num_groups * fc1_group_tiles_),
        fc2_end_(fc1_end_ + num_groups * fc2_group_tiles_),
        sum_end_(fc2_end_ + std::min(num_sum_items(), plan.num_blocks)) {}

  [[nodiscard]] constexpr ScheduleStart next_start() const {
    return {start_.task_idx + sum_end_, finished_before(sum_end_)};
  }

  // `find_expert` gives the ExpertRoutes that a group belongs to.
  template <class FindExpert>
  [[nodiscard]] constexpr Task task(int launch_task_idx, FindExpert find_expert) const {
    const int idx = launch_task_idx - start_.task_idx;
    if (idx >= stage_end_ && idx < fc2_end_) return tile(idx, find_expert);
    // A chunk's first tasks overwrite the workspace, so they wait for all of the chunk before.
    if (idx < route_end_) {
      return {.kind = TaskKind::kRoute,
              .chunk = chunk_,
              .span = even_part(layout_.num_experts, route_end_, idx),
              .after_finished = start_.num_finished};
    }
    if (idx < stage_end_) {
      return {.kind = TaskKind::kStage,
              .chunk = chunk_,
              .span = even_part(chunk_.count, stage_end_ - route_end_, idx - route_end_),
              .after_finished = start_.num_finished};
    }
    if (idx < sum_end_) {
      return {.kind = TaskKind::kSum,
              .chunk = chunk_,
              .span = even_part(num_sum_items(), sum_end_ - fc2_end_, idx - fc2_end_),
              .after_finished = finished_before(fc2_end_)};
    }
    return {.kind = TaskKind::kEndOfChunk, .chunk = chunk_};
  }

 private:
  [[nodiscard]] constexpr int num_sum_items() const {
    return chunk_.count * ceil_div(layout_.hidden, kSumItemColumns);
  }

  // For a task after FC1's.
  [[nodiscard]] constexpr int finished_before(int idx) const {
    return start_.num_finished + idx - (fc1_end_ - stage_end_);
  }

  // Tiles go group by group, so those that run together share their tokens and their expert in L2.
  template <class FindExpert>
  [[nodiscard]] constexpr Task tile(int idx, FindExpert find_expert) const {
    const bool is_fc1 = idx < fc1_end_;
    const int tile_idx = idx - (is_fc1 ? stage_end_ : fc1_end_);
    const int group_tiles = is_fc1 ? fc1_group_tiles_ : fc2_group_tiles_;
    const int num_strips = is_fc1 ? layout_.fc1.num_strips : layout_.fc2.num_strips;
    const int group_idx = quotient(tile_idx, group_tiles);
    const Span part =
        even_part(num_strips / kRules.strip_multiple, group_tiles, tile_idx - group_idx * group_tiles);
    const Span strips{part.first * kRules.strip_multiple, part.count * kRules.strip_multiple};

    const ExpertRoutes expert = find_expert(group_idx);
    const Span rows = even_part(expert.rows.count, expert.groups.count, group_idx - expert.groups.first);
    // Route tasks put an expert's rows in any order. All its groups take the shape of the largest, so
    // that K is added up in the same way wherever a row lands.
    const int most_rows = even_part(expert.rows.count, expert.groups.count, 0).count;
    return {.kind = is_fc1 ? TaskKind::kFc1 : TaskKind::kFc2,
            .is_only_group = expert.groups.count == 1,
            .chunk = chunk_,
            .span = strips,
            .after_finished = start_.num_finished + stage_end_,
            .after_group_tiles = is_fc1 ? 0 : fc1_group_tiles_,
            .expert_idx = expert.expert_idx,
            .group_idx = group_idx,
            .rows = {expert.rows.first + rows.first, rows.count},
            .stage = stage_shape(kRules, strips.count, most_rows,
                                 is_fc1 ? layout_.fc1.num_atoms : layout_.fc2.num_atoms, layout_.atom_bytes,
                                 plan_.stage_bytes)};
  }

  const ExpertLayout& layout_;
  const LaunchPlan& plan_;
  ScheduleStart start_;
  Span chunk_;
  int fc1_group_tiles_, fc2_group_tiles_;
  int route_end_, stage_end_, fc1_end_, fc2_end_, sum_end_;  // Counted from the chunk's first task.
};

}  // namespace moesaic
