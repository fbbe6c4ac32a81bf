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

// How many tiles each group is cut into: the fewest of at most `tile_strips`, and then as many
// more as fit in the same number of waves. At one token that gives every block an equal share.
constexpr int tiles_per_group(const TileRules& rules, int num_blocks, int num_strips, int tile_strips,
                              int num_groups) {
  const int fewest = quotient(num_strips + tile_strips - 1, tile_strips);
  if (num_groups == 0 || num_groups >= num_blocks) return fewest;
  const int num_waves = quotient(num_groups * fewest + num_blocks - 1, num_blocks);
  return std::min(quotient(num_waves * num_blocks, num_groups), num_strips / rules.strip_multiple);
}

// The workspace holds one chunk of tokens at a time. After the last comes an empty one.
constexpr Span chunk_from(int first_token, int num_tokens, const LaunchPlan& plan) {
  return {first_token, std::min(plan.chunk_tokens, num_tokens - first_token)};
}

// A chunk, once its pairs have been counted.
struct CountedChunk {
  Span tokens;
  bool is_last;
  bool is_staged;
  int num_rows, num_groups;
};

// Where a chunk's tasks begin, counted over the whole launch.
struct ScheduleStart {
  int task_idx = 0;
  int launch_count = 0;
};

template <TileRules kRules>
class Schedule {
 public:
  constexpr Schedule(const ExpertLayout& layout, const LaunchPlan& plan, CountedChunk chunk,
                     ScheduleStart start)
      : layout_(layout),
        plan_(plan),
        chunk_(chunk),
        start_(start),
        fc1_group_tiles_(tiles_per_group(kRules, plan.num_blocks, layout.fc1.num_strips, plan.fc1_tile_strips,
                                         chunk.num_groups * plan.k_parts)),
        fc2_group_tiles_(tiles_per_group(kRules, plan.num_blocks, layout.fc2.num_strips, plan.fc2_tile_strips,
                                         chunk.num_groups)),
        route_end_(num_route_tasks()),
        stage_end_(route_end_ + std::min(ceil_div(num_stage_items(), kNumMathWarps), plan.num_blocks)),
        fc1_end_(stage_end_ + chunk.num_groups * plan.k_parts * fc1_group_tiles_),
        finish_end_(fc1_end_ + chunk.num_groups * plan.group_finish_tasks),
        fc2_end_(finish_end_ + chunk.num_groups * fc2_group_tiles_),
        sum_end_(fc2_end_ + num_sum_tasks()) {}

  [[nodiscard]] constexpr ScheduleStart next_start() const {
    return {start_.task_idx + sum_end_, launch_count_before(sum_end_)};
  }

  // `find_expert` gives the ExpertRoutes that a group belongs to.
  template <class FindExpert>
  [[nodiscard]] constexpr Task task(int launch_task_idx, FindExpert find_expert) const {
    const int idx = launch_task_idx - start_.task_idx;
    if (idx >= stage_end_ && idx < fc2_end_) return group_task(idx, find_expert);
    // A chunk's first tasks overwrite the workspace, so they wait for all of the chunk before.
    if (idx < route_end_) {
      return {.kind = TaskKind::kRoute,
              .signal = Signal::kLaunch,
              .chunk = chunk_.tokens,
              .span = even_part(layout_.num_experts, route_end_, idx),
              .after_launch_count = start_.launch_count,
              .rows = even_part(plan_.adds_atomically ? chunk_.tokens.count : 0, route_end_, idx)};
    }
    if (idx < stage_end_) {
      return {.kind = TaskKind::kStage,
              .signal = Signal::kLaunch,
              .chunk = chunk_.tokens,
              .span = even_part(num_stage_items(), stage_end_ - route_end_, idx - route_end_),
              .after_launch_count = start_.launch_count + (plan_.stages_rows ? route_end_ : 0)};
    }
    // There are no more sums than blocks, so in the last chunk a block that has one need claim no other.
    // What nothing waits for must not count: by then the counters may have been cleared.
    if (idx < sum_end_) {
      return {.kind = TaskKind::kSum,
              .signal = chunk_.is_last ? Signal::kNone : Signal::kLaunch,
              .is_last = chunk_.is_last,
              .chunk = chunk_.tokens,
              .span = even_part(num_sum_items(), sum_end_ - fc2_end_, idx - fc2_end_),
              .after_launch_count = plan_.polls_partials() ? fc1_end_ : launch_count_before(fc2_end_)};
    }
    return {.kind = TaskKind::kEndOfChunk, .is_last = chunk_.is_last, .chunk = chunk_.tokens};
  }

 private:
  // Tiles that run together should share their operands in L2. An expert has few groups, so going group
  // by group does that. A linear layer's groups go a band at a time, all of a band for each run of strips.
  static constexpr int kBandGroups = 16;

  struct Place {
    int group_idx, k_part, part_idx;
  };

  [[nodiscard]] constexpr Place place_in_bands(int idx) const {
    const int group_tasks = plan_.k_parts * fc1_group_tiles_;
    const int first_group = quotient(idx, kBandGroups * group_tasks) * kBandGroups;
    const int band_groups = std::min(int{kBandGroups}, chunk_.num_groups - first_group);
    const int band_idx = idx - first_group * group_tasks, task_idx = quotient(band_idx, band_groups);
    const int k_part = quotient(task_idx, fc1_group_tiles_);
    return {first_group + band_idx - task_idx * band_groups, k_part, task_idx - k_part * fc1_group_tiles_};
  }

  [[nodiscard]] constexpr int num_route_tasks() const {
    if (plan_.sorting != Sorting::kByTasks) return 0;
    return plan_.adds_atomically ? plan_.num_blocks : std::min(layout_.num_experts, plan_.num_blocks);
  }
  [[nodiscard]] constexpr int num_stage_items() const {
    if (!chunk_.is_staged) return 0;
    return (plan_.stages_rows ? chunk_.num_rows : chunk_.tokens.count) * plan_.row_items.stage;
  }
  [[nodiscard]] constexpr int num_sum_items() const {
    return plan_.adds_atomically ? 0 : chunk_.tokens.count * plan_.row_items.sum;
  }
  // An empty one still waits for every count, so that none comes after the counters have been cleared.
  [[nodiscard]] constexpr int num_sum_tasks() const {
    return plan_.adds_atomically ? 1 : std::min(num_sum_items(), plan_.num_blocks);
  }

  // For a task after the tiles, unless sums poll. Those that add to their group's counter do not add to the
  // launch's.
  [[nodiscard]] constexpr int launch_count_before(int idx) const {
    return start_.launch_count + idx - (layout_.is_linear() ? 0 : finish_end_ - stage_end_);
  }

  [[nodiscard]] constexpr Signal signal_of(TaskKind kind) const {
    if (layout_.is_linear()) return chunk_.is_last && sum_end_ == fc2_end_ ? Signal::kNone : Signal::kLaunch;
    if (kind == TaskKind::kFc2) return plan_.polls_partials() ? Signal::kNone : Signal::kLaunch;
    return plan_.polls_partials() && kind == TaskKind::kFc1 ? Signal::kBoth : Signal::kGroup;
  }

  template <class FindExpert>
  [[nodiscard]] constexpr Task group_task(int idx, FindExpert find_expert) const {
    const bool is_fc1 = idx < fc1_end_, is_fc2 = idx >= finish_end_;
    const TaskKind kind = is_fc1 ? TaskKind::kFc1 : is_fc2 ? TaskKind::kFc2 : TaskKind::kFinish;
    const int kind_idx = idx - (is_fc1 ? stage_end_ : is_fc2 ? finish_end_ : fc1_end_);
    const int num_parts = is_fc1 ? fc1_group_tiles_ : is_fc2 ? fc2_group_tiles_ : plan_.group_finish_tasks;
    const int group_idx = quotient(kind_idx, num_parts);
    const Place place = layout_.is_linear() ? place_in_bands(kind_idx)
                                            : Place{group_idx, 0, kind_idx - group_idx * num_parts};

    const ExpertRoutes expert = layout_.is_linear()
                                    ? ExpertRoutes{0, {0, chunk_.num_rows}, {0, chunk_.num_groups}}
                                    : find_expert(place.group_idx);
    const Span rows =
        even_part(expert.rows.count, expert.groups.count, place.group_idx - expert.groups.first);
    Task task{.kind = kind,
              .signal = signal_of(kind),
              .is_only_group = expert.groups.count == 1,
              .chunk = chunk_.tokens,
              .after_launch_count = start_.launch_count + stage_end_,
              .after_group_count = is_fc1 ? 0 : fc1_group_tiles_ + (is_fc2 ? plan_.group_finish_tasks : 0),
              .expert_idx = expert.expert_idx,
              .group_idx = place.group_idx,
              .rows = {expert.rows.first + rows.first, rows.count},
              .k_part = place.k_part};
    if (kind == TaskKind::kFinish) {
      task.span = even_part(rows.count * plan_.row_items.finish, num_parts, place.part_idx);
      return task;
    }

    const int num_strips = is_fc1 ? layout_.fc1.num_strips : layout_.fc2.num_strips;
    const int num_atoms = is_fc1 ? layout_.fc1.num_atoms : layout_.fc2.num_atoms;
    const Span part = even_part(num_strips / kRules.strip_multiple, num_parts, place.part_idx);
    task.span = {part.first * kRules.strip_multiple, part.count * kRules.strip_multiple};
    task.atoms = plan_.k_parts == 1 ? Span{0, num_atoms} : even_part(num_atoms, plan_.k_parts, place.k_part);
    // Route tasks put an expert's rows in any order. All its groups take the shape of the largest, so
    // that K is added up in the same way wherever a row lands.
    const int most_rows = even_part(expert.rows.count, expert.groups.count, 0).count;
    task.stage = stage_shape(kRules, {task.span.count, most_rows, task.atoms.count}, plan_.stage_bytes);
    return task;
  }

  const ExpertLayout& layout_;
  const LaunchPlan& plan_;
  CountedChunk chunk_;
  ScheduleStart start_;
  int fc1_group_tiles_, fc2_group_tiles_;
  int route_end_, stage_end_, fc1_end_, finish_end_, fc2_end_, sum_end_;  // From the chunk's first task.
};

}  // namespace moesaic
