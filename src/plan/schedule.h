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
  Span rows, row_tiles;
};

// How many tiles each row tile is cut into: the fewest of at most `tile_strips`, and then as many
// more as fit in the same number of waves. At one token that gives every block an equal share.
constexpr int tiles_per_row_tile(const TileRules& rules, int num_blocks, int num_strips, int tile_strips,
                                 int num_row_tiles) {
  const int fewest = quotient(num_strips + tile_strips - 1, tile_strips);
  if (num_row_tiles == 0 || num_row_tiles >= num_blocks) return fewest;
  const int num_waves = quotient(num_row_tiles * fewest + num_blocks - 1, num_blocks);
  return std::min(quotient(num_waves * num_blocks, num_row_tiles), num_strips / rules.strip_multiple);
}

// The workspace holds one chunk of tokens at a time. After the last comes an empty one.
constexpr Span chunk_from(int first_token, int num_tokens, const LaunchPlan& plan) {
  return {first_token, std::min(plan.chunk_tokens, num_tokens - first_token)};
}

// A chunk, once its pairs have been counted.
struct CountedChunk {
  Span tokens;
  bool is_last;
  int num_rows, num_row_tiles;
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
        fc1_tiles_each_(tiles_per_row_tile(kRules, plan.num_blocks, layout.fc1.num_strips,
                                           plan.fc1_tile_strips,
                                           has_fixed_tiles(true) ? 0 : chunk.num_row_tiles * plan.k_parts)),
        fc2_tiles_each_(tiles_per_row_tile(kRules, plan.num_blocks, layout.fc2.num_strips,
                                           plan.fc2_tile_strips,
                                           has_fixed_tiles(false) ? 0 : chunk.num_row_tiles)),
        sort_end_(num_sort_tasks()),
        input_end_(sort_end_ + std::min(ceil_div(num_input_items(), kRules.math_warps), plan.num_blocks) +
                   plan.late_input_tasks),
        fc1_end_(input_end_ + chunk.num_row_tiles * plan.k_parts * fc1_tiles_each_),
        hidden_end_(fc1_end_ + chunk.num_row_tiles * plan.row_tile_quantize_tasks),
        fc2_end_(hidden_end_ + chunk.num_row_tiles * fc2_tiles_each_),
        sum_end_(fc2_end_ + num_sum_tasks()) {}

  [[nodiscard]] constexpr ScheduleStart next_start() const {
    return {start_.task_idx + sum_end_, launch_count_before(sum_end_)};
  }

  // `find_expert` gives the ExpertRoutes that a row tile belongs to.
  template <class FindExpert>
  [[nodiscard]] constexpr Task task(int launch_task_idx, FindExpert find_expert) const {
    const int idx = launch_task_idx - start_.task_idx;
    if (idx >= input_end_ && idx < fc2_end_) return row_tile_task(idx, find_expert);
    // A chunk's first tasks overwrite the workspace, so they wait for all of the chunk before.
    if (idx < sort_end_) {
      return {.kind = TaskKind::kSort,
              .signal = Signal::kLaunch,
              .chunk = chunk_.tokens,
              .span = even_part(layout_.num_experts, sort_end_, idx),
              .after_launch_count = start_.launch_count,
              .rows = even_part(plan_.adds_atomically ? chunk_.tokens.count : 0, sort_end_, idx)};
    }
    if (kRules.has_tokens_as_rows && idx < input_end_ && plan_.late_input_tasks > 0)
      return banded_input_task(idx);
    if (idx < input_end_) {
      return {.kind = TaskKind::kQuantizeInput,
              .signal = Signal::kLaunch,
              .chunk = chunk_.tokens,
              .span = even_part(num_input_items(), input_end_ - sort_end_, idx - sort_end_),
              .after_launch_count = start_.launch_count + (plan_.quantizes_each_row ? sort_end_ : 0)};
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
  struct Place {
    int row_tile_idx, k_part, part_idx;
  };

  // Tiles that run together should share their operands in L2. An expert has few row tiles, so taking them
  // one by one does that. A linear layer's go a band at a time, all of a band for each run of strips.
  [[nodiscard]] constexpr Place place_in_bands(int idx) const {
    const int row_tile_tasks = plan_.k_parts * fc1_tiles_each_;
    const int first_row_tile = quotient(idx, plan_.band_row_tiles * row_tile_tasks) * plan_.band_row_tiles;
    const int band_row_tiles = std::min(plan_.band_row_tiles, chunk_.num_row_tiles - first_row_tile);
    const int band_idx = idx - first_row_tile * row_tile_tasks, task_idx = quotient(band_idx, band_row_tiles);
    const int k_part = quotient(task_idx, fc1_tiles_each_);
    return {first_row_tile + band_idx - task_idx * band_row_tiles, k_part,
            task_idx - k_part * fc1_tiles_each_};
  }

  // Such tiles have just their most strips, but for the last. Others are cut evenly, to suit the grid.
  [[nodiscard]] constexpr bool has_fixed_tiles(bool is_fc1) const {
    return kRules.has_tokens_as_rows || (kRules.may_round_in_epilogue && is_fc1 && plan_.rounds_in_epilogue);
  }

  // With tokens as the MMA's rows, a short last row tile wastes less than even ones would.
  [[nodiscard]] constexpr Span rows_of(const ExpertRoutes& expert, int row_tile_idx) const {
    const int idx = row_tile_idx - expert.row_tiles.first, most = plan_.row_tile_tokens;
    if (kRules.has_tokens_as_rows) return {idx * most, std::min(most, expert.rows.count - idx * most)};
    return even_part(expert.rows.count, expert.row_tiles.count, idx);
  }

  // Rounding is bound by memory, so a few blocks do it faster each than all would. The first band's tasks add
  // to the counter of row tile 0, and the late ones to the launch's. Such a launch has one chunk, and no
  // sums.
  [[nodiscard]] constexpr Task banded_input_task(int idx) const {
    const int num_early = input_end_ - plan_.late_input_tasks;
    const ExpertRoutes all{0, {0, chunk_.num_rows}, {0, chunk_.num_row_tiles}};
    const int early_items = rows_of(all, plan_.band_row_tiles).first * plan_.row_items.input;
    const bool is_late = idx >= num_early;
    const Span part =
        is_late ? even_part(num_input_items() - early_items, plan_.late_input_tasks, idx - num_early)
                : even_part(early_items, num_early, idx);
    return {.kind = TaskKind::kQuantizeInput,
            .signal = is_late ? Signal::kLaunch : Signal::kRowTile,
            .chunk = chunk_.tokens,
            .span = {(is_late ? early_items : 0) + part.first, part.count}};
  }

  [[nodiscard]] constexpr int num_sort_tasks() const {
    if (plan_.sorting != Sorting::kByTasks) return 0;
    return plan_.adds_atomically ? plan_.num_blocks : std::min(layout_.num_experts, plan_.num_blocks);
  }
  [[nodiscard]] constexpr int num_input_items() const {
    if (!plan_.quantizes_input) return 0;
    return (plan_.quantizes_each_row ? chunk_.num_rows : chunk_.tokens.count) * plan_.row_items.input;
  }
  [[nodiscard]] constexpr int num_sum_items() const {
    return plan_.adds_atomically ? 0 : chunk_.tokens.count * plan_.row_items.sum;
  }
  // An empty one still waits for every count, so that none comes after the counters have been cleared.
  [[nodiscard]] constexpr int num_sum_tasks() const {
    return plan_.adds_atomically ? 1 : std::min(num_sum_items(), plan_.num_blocks);
  }

  // For a task after the tiles, unless sums poll. Those that add to their row tile's counter do not add to
  // the launch's.
  [[nodiscard]] constexpr int launch_count_before(int idx) const {
    return start_.launch_count + idx - (layout_.is_linear() ? 0 : hidden_end_ - input_end_);
  }

  [[nodiscard]] constexpr Signal signal_of(TaskKind kind) const {
    if (layout_.is_linear()) return chunk_.is_last && sum_end_ == fc2_end_ ? Signal::kNone : Signal::kLaunch;
    if (kind == TaskKind::kFc2) return plan_.polls_partials() ? Signal::kNone : Signal::kLaunch;
    return plan_.polls_partials() && kind == TaskKind::kFc1 ? Signal::kBoth : Signal::kRowTile;
  }

  template <class FindExpert>
  [[nodiscard]] constexpr Task row_tile_task(int idx, FindExpert find_expert) const {
    const bool is_fc1 = idx < fc1_end_, is_fc2 = idx >= hidden_end_;
    const TaskKind kind = is_fc1 ? TaskKind::kFc1 : is_fc2 ? TaskKind::kFc2 : TaskKind::kQuantizeHidden;
    const int kind_idx = idx - (is_fc1 ? input_end_ : is_fc2 ? hidden_end_ : fc1_end_);
    const int num_parts = is_fc1 ? fc1_tiles_each_ : is_fc2 ? fc2_tiles_each_ : plan_.row_tile_quantize_tasks;
    const int row_tile_idx = quotient(kind_idx, num_parts);
    const Place place = layout_.is_linear() ? place_in_bands(kind_idx)
                                            : Place{row_tile_idx, 0, kind_idx - row_tile_idx * num_parts};

    const ExpertRoutes expert = layout_.is_linear()
                                    ? ExpertRoutes{0, {0, chunk_.num_rows}, {0, chunk_.num_row_tiles}}
                                    : find_expert(place.row_tile_idx);
    const Span rows = rows_of(expert, place.row_tile_idx);
    Task task{
        .kind = kind,
        .signal = signal_of(kind),
        .is_only_row_tile = expert.row_tiles.count == 1,
        .chunk = chunk_.tokens,
        .after_launch_count = start_.launch_count + input_end_,
        .after_row_tile_count = is_fc1 ? 0 : fc1_tiles_each_ + (is_fc2 ? plan_.row_tile_quantize_tasks : 0),
        .expert_idx = expert.expert_idx,
        .row_tile_idx = place.row_tile_idx,
        .rows = {expert.rows.first + rows.first, rows.count},
        .k_part = place.k_part};
    if (kRules.has_tokens_as_rows && plan_.late_input_tasks > 0) {
      task.after_launch_count = place.row_tile_idx < plan_.band_row_tiles ? 0 : plan_.late_input_tasks;
      task.after_row_tile_count = input_end_ - plan_.late_input_tasks, task.row_tile_idx = 0;
    }
    if (kind == TaskKind::kQuantizeHidden) {
      task.span = even_part(rows.count * plan_.row_items.hidden, num_parts, place.part_idx);
      return task;
    }

    const int num_strips = is_fc1 ? layout_.fc1.num_strips : layout_.fc2.num_strips;
    const int num_atoms = is_fc1 ? layout_.fc1.num_atoms : layout_.fc2.num_atoms;
    const int tile_strips = is_fc1 ? plan_.fc1_tile_strips : plan_.fc2_tile_strips;
    if (has_fixed_tiles(is_fc1)) {
      task.span = {place.part_idx * tile_strips,
                   std::min(tile_strips, num_strips - place.part_idx * tile_strips)};
    } else {
      const Span part = even_part(num_strips / kRules.strip_multiple, num_parts, place.part_idx);
      task.span = {part.first * kRules.strip_multiple, part.count * kRules.strip_multiple};
    }
    task.atoms = plan_.k_parts == 1 ? Span{0, num_atoms} : even_part(num_atoms, plan_.k_parts, place.k_part);
    // Sort tasks put an expert's rows in any order. All its row tiles take the shape of the largest, so
    // that K is added up in the same way wherever a row lands. With tokens as rows it always is.
    const TileSize size =
        kRules.has_tokens_as_rows
            ? TileSize{tile_strips, rows.count, task.atoms.count}
            : TileSize{task.span.count, rows_of(expert, expert.row_tiles.first).count, task.atoms.count};
    task.stage = stage_shape(kRules, size, plan_.stage_bytes, plan_.warps_share_k);
    const WeightBox box = plan_.weight_boxes[is_fc1 ? 0 : 1];
    if (!kRules.has_weights_by_descriptor && size.num_strips == box.strips)
      task.stage.atoms = std::min(task.stage.atoms, box.atoms);
    return task;
  }

  const ExpertLayout& layout_;
  const LaunchPlan& plan_;
  CountedChunk chunk_;
  ScheduleStart start_;
  int fc1_tiles_each_, fc2_tiles_each_;
  int sort_end_, input_end_, fc1_end_, hidden_end_, fc2_end_, sum_end_;  // From the chunk's first task.
};

}  // namespace moesaic
