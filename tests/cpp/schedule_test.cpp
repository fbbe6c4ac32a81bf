// The GPU's task list, walked on the host: it covers the work once, fits the block, and cannot deadlock.
#include "plan/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "format/packings.h"
#include "plan/launch_plan.h"

namespace moesaic {
namespace {

struct Kernel {
  Engine engine;
  Packing packing;
  int architecture;
};

// Between them, these have every kind of rule that an engine or a packing can bring.
constexpr std::array kKernels{Kernel{Engine::kMma, Packing::kNvfp4ForFp4, 90},
                              Kernel{Engine::kMma, Packing::kFp8ForFp8, 90},
                              Kernel{Engine::kMma, Packing::kBf16, 90},
                              Kernel{Engine::kMma, Packing::kNvfp4ForFp4, 120},
                              Kernel{Engine::kMma, Packing::kNvfp4, 89},
                              Kernel{Engine::kMma, Packing::kFp8ForFp8, 89},
                              Kernel{Engine::kMma, Packing::kBf16, 89},
                              Kernel{Engine::kWgmma, Packing::kNvfp4, 90},
                              Kernel{Engine::kWgmma, Packing::kFp8ForFp8, 90},
                              Kernel{Engine::kWgmmaWide, Packing::kFp8ForFp8, 90},
                              Kernel{Engine::kTcgen05, Packing::kNvfp4ForFp4, 100},
                              Kernel{Engine::kTcgen05, Packing::kFp8ForFp8, 100},
                              Kernel{Engine::kTcgen05, Packing::kBf16, 100},
                              Kernel{Engine::kBlockScaled, Packing::kNvfp4ForFp4, 120},
                              Kernel{Engine::kBlockScaled, Packing::kFp8ForFp8, 120}};

// One chunk of a random layer under random, and often skewed, routing.
struct Chunk {
  LayerSpec spec{};
  LaunchPlan plan{};
  CountedChunk counted{};
  ScheduleStart start{.task_idx = 1000, .launch_count = 100};
  std::vector<int> expert_rows{};
  std::vector<Task> tasks{};  // Up to the kEndOfChunk.
  ScheduleStart next_start{};

  [[nodiscard]] TileRules rules() const { return plan.rules(spec.layout.atom.packing); }
  [[nodiscard]] int count(TaskKind kind) const {
    return static_cast<int>(std::ranges::count(tasks, kind, &Task::kind));
  }
};

template <TileRules kRules>
void list_tasks(Chunk& chunk) {
  std::vector<ExpertRoutes> expert_of_row_tile;
  for (int expert_idx = 0; const int num_rows : chunk.expert_rows) {
    const Span row_tiles{static_cast<int>(expert_of_row_tile.size()),
                         ceil_div(num_rows, chunk.plan.row_tile_tokens)};
    expert_of_row_tile.insert(expert_of_row_tile.end(), row_tiles.count,
                              {expert_idx++, {chunk.counted.num_rows, num_rows}, row_tiles});
    chunk.counted.num_rows += num_rows;
  }
  chunk.counted.num_row_tiles = static_cast<int>(expert_of_row_tile.size());
  const Schedule<kRules> schedule(chunk.spec.layout, chunk.plan, chunk.counted, chunk.start);
  for (int idx = chunk.start.task_idx;; ++idx) {
    const Task task =
        schedule.task(idx, [&](int row_tile_idx) { return expert_of_row_tile.at(row_tile_idx); });
    if (task.kind == TaskKind::kEndOfChunk) break;
    chunk.tasks.push_back(task);
  }
  chunk.next_start = schedule.next_start();
}

template <size_t... kIdx>
void list_tasks_by_rules(Chunk& chunk, size_t kernel_idx, std::index_sequence<kIdx...> /*all*/) {
  std::array{
      list_tasks<tile_rules(kKernels[kIdx].engine, kKernels[kIdx].packing, kKernels[kIdx].architecture)>...}
      .at(kernel_idx)(chunk);
}

// Many of these cannot be followed as they are.
PlanHints random_hints(Batch batch, std::mt19937& random) {
  const auto maybe = [&]<class Value>(std::optional<Value>& hint, int least, int most) {
    if (random() % 2 == 0) hint = static_cast<Value>(std::uniform_int_distribution(least, most)(random));
  };
  PlanHints hints{.min_tokens = batch.num_tokens, .max_tokens = batch.num_tokens, .top_k = batch.top_k};
  maybe(hints.deals_tasks, 0, 1);
  maybe(hints.rounds_in_tiles, 0, 1);
  maybe(hints.stages, -1, 12);
  maybe(hints.tile_tokens, -1, 300);
  maybe(hints.tile_rows, -1, 300);
  maybe(hints.k_parts, -1, 6);
  return hints;
}

Chunk random_chunk(unsigned seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  const auto toss = [&] { return up_to(2) == 1; };
  const auto small_or_up_to = [&](int most) { return up_to(toss() ? std::min(most, 12) : most); };

  const auto kind = static_cast<LayerKind>(up_to(3) - 1);
  const bool is_linear = kind == LayerKind::kLinear;
  const size_t kernel_idx = seed % kKernels.size();
  const auto [engine, packing, architecture] = kKernels.at(kernel_idx);
  Chunk chunk;
  chunk.spec.layout = expert_layout({.kind = kind,
                                     .atom = atom_shape(packing),
                                     .hidden = 16 * small_or_up_to(448),
                                     .intermediate = 16 * small_or_up_to(192),
                                     .num_experts = is_linear ? 1 : small_or_up_to(kMaxExperts)});
  if (packing == Packing::kFp8ForFp8)
    chunk.spec.input_format = toss() ? InputFormat::kFp8Channel : InputFormat::kFp8Block;
  if (packing == Packing::kNvfp4ForFp4) {
    chunk.spec.input_format = InputFormat::kNvfp4;
    chunk.spec.has_expert_input_scales = !is_linear && toss();
  }

  const Batch batch{.num_tokens = small_or_up_to(toss() ? 200 : 3000),
                    .top_k = is_linear ? 1 : small_or_up_to(kMaxTopK)};
  const DeviceSpec gpu = describe(architecture == 90    ? "h100"
                                  : architecture == 100 ? "b200"
                                  : architecture < 90   ? (toss() ? "a100" : "l4")
                                  : toss()              ? "rtx-pro-6000"
                                                        : "dgx-spark");
  PlanOptions options{.engine = engine, .max_sms = small_or_up_to(gpu.num_sms), .deterministic = toss()};
  if (toss()) options.hints = {random_hints(batch, random)};
  chunk.plan = plan_launch(chunk.spec, batch, gpu, options, {.has_tokens_in_vectors = toss()});
  chunk.counted.tokens = chunk_from(0, static_cast<int>(batch.num_tokens), chunk.plan);
  const bool is_only_chunk = chunk.plan.polls_partials() || chunk.plan.late_input_tasks > 0;
  chunk.counted.is_last = is_only_chunk || toss();
  if (is_only_chunk) chunk.start = {};

  chunk.expert_rows.resize(chunk.spec.layout.num_experts);
  const int num_popular = up_to(chunk.spec.layout.num_experts);
  const bool is_dropped = !is_linear && seed % 17 == 0;
  const int num_live_pairs = is_dropped ? 0 : chunk.counted.tokens.count * static_cast<int>(batch.top_k);
  for (int pair = 0; pair < num_live_pairs; ++pair) ++chunk.expert_rows.at(up_to(num_popular) - 1);
  list_tasks_by_rules(chunk, kernel_idx, std::make_index_sequence<kKernels.size()>{});
  return chunk;
}

template <class Check>
void for_random_chunks(Check check) {
  for (unsigned seed = 0; seed < 250 * kKernels.size() && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    check(random_chunk(seed));
  }
}

void expect_covered_once(const Chunk& chunk, TaskKind kind, const GemmLayout& gemm) {
  std::map<int, Task> row_tiles;                  // By first row.
  std::map<std::pair<int, int>, int> next_atoms;  // By first row and strip.
  for (const Task& task : chunk.tasks) {
    if (task.kind != kind) continue;
    ASSERT_GT(task.rows.count * task.span.count * task.atoms.count, 0);
    ASSERT_LE(task.span.end(), gemm.num_strips);
    ASSERT_EQ(row_tiles.try_emplace(task.rows.first, task).first->second.rows.count, task.rows.count);
    for (int strip = task.span.first; strip < task.span.end(); strip += chunk.rules().strip_multiple) {
      ASSERT_EQ(std::exchange(next_atoms[{task.rows.first, strip}], task.atoms.end()), task.atoms.first);
    }
  }
  EXPECT_EQ(next_atoms.size(), row_tiles.size() * gemm.num_strips / chunk.rules().strip_multiple);
  for (const auto& [place, next_atom] : next_atoms) ASSERT_EQ(next_atom, gemm.num_atoms);

  std::vector<int> expert_rows(chunk.expert_rows.size());
  for (int next_row = 0; const auto& [first_row, task] : row_tiles) {
    ASSERT_EQ(std::exchange(next_row, task.rows.end()), task.rows.first);
    expert_rows.at(task.expert_idx) += task.rows.count;
  }
  EXPECT_EQ(expert_rows, chunk.expert_rows);
}

TEST(Schedule, TilesCoverEveryAtomOfEveryRowOnce) {
  for_random_chunks([](const Chunk& chunk) {
    expect_covered_once(chunk, TaskKind::kFc1, chunk.spec.layout.fc1);
    if (!chunk.spec.layout.is_linear()) expect_covered_once(chunk, TaskKind::kFc2, chunk.spec.layout.fc2);
  });
}

TEST(Schedule, OtherTasksCoverTheirItemsOnce) {
  for_random_chunks([](const Chunk& chunk) {
    const auto [input_items, hidden_items, sum_items] = chunk.plan.row_items;
    std::map<TaskKind, int> ends;
    int num_cleared = 0;
    for (const Task& task : chunk.tasks) {
      if (is_tile(task.kind)) continue;
      if (task.kind == TaskKind::kSort) {
        ASSERT_EQ(std::exchange(num_cleared, task.rows.end()), task.rows.first);
      }
      const int first =
          task.span.first + (task.kind == TaskKind::kQuantizeHidden ? task.rows.first * hidden_items : 0);
      ASSERT_EQ(std::exchange(ends[task.kind], first + task.span.count), first);
    }
    const int num_tokens = chunk.counted.tokens.count, num_rows = chunk.counted.num_rows;
    const bool quantizes_hidden = !chunk.spec.layout.is_linear() &&
                                  chunk.spec.input_format != InputFormat::kNone &&
                                  !chunk.plan.rounds_in_tiles && !chunk.plan.rounds_in_epilogue;
    const int num_quantized = chunk.spec.has_expert_input_scales ? num_rows : num_tokens;
    EXPECT_EQ(ends[TaskKind::kSort],
              chunk.plan.sorting == Sorting::kByTasks ? chunk.spec.layout.num_experts : 0);
    EXPECT_EQ(ends[TaskKind::kQuantizeInput], chunk.plan.quantizes_input ? num_quantized * input_items : 0);
    EXPECT_EQ(ends[TaskKind::kQuantizeHidden], quantizes_hidden ? num_rows * hidden_items : 0);
    EXPECT_EQ(ends[TaskKind::kSum], chunk.plan.adds_atomically ? 0 : num_tokens * sum_items);
    EXPECT_EQ(num_cleared, chunk.plan.adds_atomically ? num_tokens : 0);
    EXPECT_LE(chunk.count(TaskKind::kSum), chunk.plan.num_blocks);  // A block stops at its first.
  });
}

// The counts of the launch and of each row tile, before the first task of each kind.
struct CountsBefore {
  std::map<TaskKind, int> launch;
  std::map<std::pair<TaskKind, int>, int> row_tiles;
  int launch_total;

  explicit CountsBefore(const Chunk& chunk) : launch_total(chunk.start.launch_count) {
    std::map<int, int> row_tile_totals;
    for (const Task& task : chunk.tasks) {
      launch.try_emplace(task.kind, launch_total);
      row_tiles.try_emplace({task.kind, task.row_tile_idx}, row_tile_totals[task.row_tile_idx]);
      launch_total += adds_to_launch(task.signal) ? 1 : 0;
      row_tile_totals[task.row_tile_idx] += adds_to_row_tile(task.signal) ? 1 : 0;
    }
  }
};

TEST(Schedule, ATaskWaitsForAllThatItReadsAndForNothingLater) {
  for_random_chunks([](const Chunk& chunk) {
    ASSERT_TRUE(std::ranges::is_sorted(chunk.tasks, {}, &Task::kind));
    if (chunk.plan.late_input_tasks > 0) return;  // The next test has these.
    const CountsBefore before(chunk);
    for (const Task& task : chunk.tasks) {
      const bool reads_routes = task.kind != TaskKind::kQuantizeInput || chunk.plan.quantizes_each_row;
      const bool reads_row_tile = task.kind == TaskKind::kQuantizeHidden || task.kind == TaskKind::kFc2;
      // Where FC1 adds to the launch's counter too, that is for the sums alone.
      const TaskKind first_awaiting = reads_row_tile ? TaskKind::kFc1 : task.kind;
      ASSERT_EQ(task.after_launch_count,
                reads_routes ? before.launch.at(first_awaiting) : chunk.start.launch_count);
      ASSERT_EQ(task.after_row_tile_count,
                reads_row_tile ? before.row_tiles.at({task.kind, task.row_tile_idx}) : 0);
      // What nothing waits for on a counter goes uncounted, and it must: the counters may have been cleared.
      const bool is_polled = chunk.plan.polls_partials() && task.kind == TaskKind::kFc2;
      ASSERT_EQ(task.signal == Signal::kNone,
                is_polled || (chunk.counted.is_last && task.kind == chunk.tasks.back().kind));
      if (chunk.plan.polls_partials() && task.kind == TaskKind::kFc1) {
        ASSERT_EQ(task.signal, Signal::kBoth);
      }
    }
    if (chunk.counted.is_last) return;
    EXPECT_EQ(chunk.next_start.launch_count, before.launch_total);
    EXPECT_EQ(chunk.next_start.task_idx, chunk.start.task_idx + std::ssize(chunk.tasks));
  });
}

TEST(Schedule, WhereRoundingIsLateATileWaitsForItsOwnTokens) {
  int num_checked = 0;
  for_random_chunks([&](const Chunk& chunk) {
    if (chunk.plan.late_input_tasks == 0) return;
    ++num_checked;
    int num_early = 0, num_late = 0, early_items = 0, most_awaited = 0;
    for (const Task& task : chunk.tasks) {
      ASSERT_EQ(task.row_tile_idx, 0);
      if (task.kind == TaskKind::kQuantizeInput) {
        ++(task.signal == Signal::kRowTile ? num_early : num_late);
        if (task.signal == Signal::kRowTile) early_items = task.span.end();
        continue;
      }
      const bool reads_late_items = task.rows.end() * chunk.plan.row_items.input > early_items;
      ASSERT_EQ(task.signal, Signal::kNone);
      ASSERT_EQ(task.after_row_tile_count, num_early);
      ASSERT_EQ(task.after_launch_count, reads_late_items ? num_late : 0);
      most_awaited = std::max(most_awaited, task.after_launch_count);
    }
    EXPECT_EQ(most_awaited, num_late);
  });
  EXPECT_GT(num_checked, 5);
}

TEST(Schedule, ATileFitsItsWarpsItsStageAndItsBuffers) {
  for_random_chunks([](const Chunk& chunk) {
    const TileRules rules = chunk.rules();
    const WorkspaceLayout& workspace = chunk.plan.workspace;
    ASSERT_GE(chunk.plan.num_stages, 2);
    const int num_counters = chunk.plan.sorting == Sorting::kByTasks
                                 ? (workspace.token_of_row - workspace.row_tile_counters) / 4
                                 : kMaxBlockSortPairs;
    for (const Task& task : chunk.tasks) {
      if (!is_tile(task.kind)) continue;
      ASSERT_LE(task.span.count * task.stage.k_split, kMaxTileStrips);
      ASSERT_EQ(task.span.count % rules.strip_multiple, 0);
      ASSERT_LE(task.rows.count, task.stage.token_rows);
      const int split_row = task.stage.split_row;
      ASSERT_LE(std::max(split_row, task.stage.token_rows - split_row), rules.warp_tokens);
      ASSERT_TRUE(split_row == 0 || (2 * task.span.count <= kMaxTileStrips && split_row <= task.rows.count));
      ASSERT_GE(task.stage.atoms, task.stage.k_split);
      ASSERT_GE(task.stage.k_split, 1);
      ASSERT_LE(task.stage.bytes(rules), chunk.plan.stage_bytes);
      ASSERT_TRUE(!adds_to_row_tile(task.signal) || task.row_tile_idx < num_counters);
      ASSERT_LE(task.span.count, task.stage.strips);
      // An MMA reads a whole half of the last atom, however few strips it has.
      const int unused_strips =
          rules.read_strips > 0 ? round_up(task.stage.strips, rules.read_strips) - task.stage.strips : 0;
      ASSERT_LE(task.stage.atom_scales_offset(rules) + unused_strips * rules.atom_bytes,
                chunk.plan.stage_bytes);
      ASSERT_TRUE(rules.splits_k || task.stage.k_split == 1 ||
                  task.stage.token_rows <= kMaxWarpgroupSplitTokens);
      if (chunk.plan.rounds_in_epilogue && task.kind == TaskKind::kFc1) {
        ASSERT_TRUE(task.span.first % kMaxTileStrips == 0 && split_row == 0);
      }
    }
    if (chunk.plan.row_items.sum == 0) return;
    const int64_t num_partials = int64_t{chunk.counted.num_rows} * chunk.plan.k_parts;
    EXPECT_LE(workspace.partials.offset + num_partials * workspace.partials.row_bytes, workspace.bytes);
  });
}

TEST(Schedule, OneTokenGivesNearlyEveryBlockOneTile) {
  constexpr TileRules kRules = tile_rules(Engine::kMma, Packing::kNvfp4, 90);
  EXPECT_EQ(10 * tiles_per_row_tile(kRules, 132, 32, kMaxTileStrips, 10), 130);
  EXPECT_EQ(8 * tiles_per_row_tile(kRules, 132, 96, kMaxTileStrips, 8), 128);
}

TEST(LaunchPlan, BlocksShareTheKOfAFewLongRows) {
  const LayerSpec spec{.layout = expert_layout({LayerKind::kLinear, atom_shape(Packing::kBf16), 8192, 512})};
  const LaunchPlan plan = plan_launch(spec, {1, 1}, describe("h100"), {});
  EXPECT_EQ(plan.k_parts * spec.layout.fc1.num_strips, 128);
}

TEST(LaunchPlan, AHintCannotMakeMoreTilesThanTheKernelCanNumber) {
  constexpr int kNumTokens = 65'535;
  const LayerSpec spec{.layout =
                           expert_layout({LayerKind::kLinear, atom_shape(Packing::kNvfp4), 64, 262'144})};
  const PlanHints narrow{
      .min_tokens = 1, .max_tokens = kNumTokens, .top_k = 1, .tile_tokens = 16, .tile_rows = 16};
  const LaunchPlan plan = plan_launch(spec, {kNumTokens, 1}, describe("h100"), {.hints = {narrow}});
  EXPECT_LE(
      ceil_div(plan.chunk_tokens, plan.row_tile_tokens) * (spec.layout.fc1.num_strips / plan.fc1_tile_strips),
      kMaxQuotientValue);
}

void expect_fits(const LayerSpec& spec, Batch batch, const DeviceSpec& gpu) {
  const LaunchPlan plan = plan_launch(spec, batch, gpu, {});
  const auto num_pairs = static_cast<int>(plan.chunk_tokens * batch.top_k);
  const int max_row_tiles = std::min(num_pairs, spec.layout.num_experts + num_pairs / plan.row_tile_tokens);
  ASSERT_LE(plan.shared_bytes(), gpu.shared_bytes);
  ASSERT_GE(plan.num_stages, 2);
  ASSERT_LE(plan.workspace.bytes, kMaxWorkspaceBytes);
  ASSERT_LE(num_pairs, kMaxChunkPairs);
  ASSERT_TRUE(plan.chunk_tokens == batch.num_tokens || plan.sorting != Sorting::kInEveryBlock);
  ASSERT_TRUE(spec.layout.is_linear() ||
              plan.prefetch_bytes <= spec.layout.fc1.num_atoms * spec.layout.atom.bytes);
  ASSERT_LE((plan.quantizes_each_row ? num_pairs : plan.chunk_tokens) * plan.row_items.input,
            kMaxQuotientValue);
  ASSERT_LE(plan.chunk_tokens * plan.row_items.sum, kMaxQuotientValue);
  ASSERT_LE(max_row_tiles * ceil_div(spec.layout.fc1.num_strips, kMaxTileStrips), kMaxQuotientValue);
}

TEST(LaunchPlan, EveryShapeFitsTheDeviceAndTheKernelsIntegers) {
  for (const char* name : {"a100", "rtx-4090", "h100", "b200", "rtx-5090"}) {
    for (const Packing packing :
         {Packing::kNvfp4, Packing::kMxfp8ForFp8, Packing::kFp8ForFp8, Packing::kBf16}) {
      for (const auto& [hidden, intermediate] :
           {std::pair{16, 16}, {2880, 768}, {65536, 16}, {16, 65536}, {65536, 65536}}) {
        for (const int num_tokens : {1, 8, 100, 50'000, INT32_MAX}) {
          const AtomShape atom = atom_shape(packing);
          const LayerSpec experts{
              .layout = expert_layout({LayerKind::kGatedExperts, atom, hidden, intermediate, kMaxExperts}),
              .input_format = InputFormat::kFp8Tensor,
              .has_expert_input_scales = true};
          for (const int top_k : {1, 10, kMaxTopK}) expect_fits(experts, {num_tokens, top_k}, describe(name));
          expect_fits({.layout = expert_layout({LayerKind::kLinear, atom, hidden, 4 * intermediate})},
                      {num_tokens, 1}, describe(name));
        }
      }
    }
  }
}

}  // namespace
}  // namespace moesaic
