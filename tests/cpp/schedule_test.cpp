// The GPU's task list, walked on the host: it covers the work once, fits the block, and cannot deadlock.
#include "plan/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <vector>

#include "format/nvfp4.h"
#include "plan/launch_plan.h"

namespace moesaic {
namespace {

constexpr int kAtomBytes = sizeof(Nvfp4::Atom);

// One chunk of a random layer under random, and often skewed, routing.
struct Chunk {
  ExpertLayout layout;
  LaunchPlan plan;
  Span tokens;
  ScheduleStart start;
  std::vector<int> expert_rows;
  std::vector<Task> tasks;  // Up to the kEndOfChunk.
  ScheduleStart next_start;
};

template <TileRules kRules>
void list_tasks(Chunk& chunk, bool stages_tokens) {
  std::vector<ExpertRoutes> expert_of_group;
  for (int expert_idx = 0, first_row = 0; const int num_rows : chunk.expert_rows) {
    const Span groups{static_cast<int>(expert_of_group.size()), ceil_div(num_rows, kRules.max_tokens)};
    expert_of_group.insert(expert_of_group.end(), groups.count, {expert_idx, {first_row, num_rows}, groups});
    ++expert_idx;
    first_row += num_rows;
  }
  const Schedule<kRules> schedule(chunk.layout, chunk.plan, chunk.tokens,
                                  static_cast<int>(expert_of_group.size()), stages_tokens, chunk.start);
  for (int idx = chunk.start.task_idx;; ++idx) {
    const Task task = schedule.task(idx, [&](int group_idx) { return expert_of_group.at(group_idx); });
    if (task.kind == TaskKind::kEndOfChunk) break;
    chunk.tasks.push_back(task);
  }
  chunk.next_start = schedule.next_start();
}

Chunk random_chunk(unsigned seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  const auto small_or_up_to = [&](int most) { return up_to(up_to(2) == 1 ? std::min(most, 12) : most); };
  const ExpertLayout layout = expert_layout(16 * small_or_up_to(448), 16 * small_or_up_to(192),
                                            small_or_up_to(kMaxExperts), kAtomBytes);
  const Batch batch{.num_tokens = small_or_up_to(3000), .top_k = small_or_up_to(kMaxTopK)};
  const DeviceSpec gpu = describe(std::array{"h100", "rtx-pro-6000", "dgx-spark"}.at(seed % 3));
  const Engine engine = seed % 6 == 0 ? Engine::kWgmma : Engine::kMma;
  const LaunchPlan plan =
      plan_launch(layout, batch, gpu, {.engine = engine, .max_sms = small_or_up_to(gpu.num_sms)});

  Chunk chunk{.layout = layout,
              .plan = plan,
              .tokens = chunk_from(0, static_cast<int>(batch.num_tokens), plan),
              .start = {.task_idx = 1000, .num_finished = 100},
              .expert_rows = std::vector<int>(layout.num_experts),
              .tasks = {},
              .next_start = {}};
  const int num_popular = up_to(layout.num_experts);
  const int num_live_pairs = seed % 17 == 0 ? 0 : chunk.tokens.count * static_cast<int>(batch.top_k);
  for (int pair = 0; pair < num_live_pairs; ++pair) ++chunk.expert_rows.at(up_to(num_popular) - 1);
  const bool stages_tokens = up_to(2) == 1;
  if (engine == Engine::kWgmma) {
    list_tasks<kWgmmaRules>(chunk, stages_tokens);
  } else {
    list_tasks<kMmaRules>(chunk, stages_tokens);
  }
  return chunk;
}

template <class Check>
void for_random_chunks(Check check) {
  for (unsigned seed = 0; seed < 600 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    check(random_chunk(seed));
  }
}

int count_kind(const Chunk& chunk, TaskKind kind) {
  return static_cast<int>(std::ranges::count(chunk.tasks, kind, &Task::kind));
}

TEST(Schedule, TilesCoverEveryStripOfEveryRowOnce) {
  for_random_chunks([](const Chunk& chunk) {
    for (const TaskKind kind : {TaskKind::kFc1, TaskKind::kFc2}) {
      const int num_strips = (kind == TaskKind::kFc1 ? chunk.layout.fc1 : chunk.layout.fc2).num_strips;
      std::vector<int> expert_rows(chunk.layout.num_experts);
      int next_row = 0, next_strip = 0;
      for (const Task& task : chunk.tasks) {
        if (task.kind != kind) continue;
        ASSERT_EQ(task.rows.first, next_row);
        ASSERT_EQ(task.span.first, next_strip);
        ASSERT_GT(task.rows.count * task.span.count, 0);
        next_strip = task.span.end() % num_strips;
        if (next_strip > 0) continue;
        next_row = task.rows.end();
        expert_rows.at(task.expert_idx) += task.rows.count;
      }
      EXPECT_EQ(expert_rows, chunk.expert_rows);
    }
  });
}

TEST(Schedule, OtherTasksCoverTheirItemsOnce) {
  for_random_chunks([](const Chunk& chunk) {
    std::map<TaskKind, int> ends;
    for (const Task& task : chunk.tasks) {
      if (is_tile(task.kind)) continue;
      ASSERT_EQ(task.span.first, ends[task.kind]);
      ends[task.kind] = task.span.end();
    }
    EXPECT_EQ(ends[TaskKind::kRoute], chunk.plan.sorts_in_every_block ? 0 : chunk.layout.num_experts);
    EXPECT_EQ(ends[TaskKind::kStage], count_kind(chunk, TaskKind::kStage) > 0 ? chunk.tokens.count : 0);
    EXPECT_EQ(ends[TaskKind::kSum], chunk.tokens.count * ceil_div(chunk.layout.hidden, kSumItemColumns));
    EXPECT_LE(count_kind(chunk, TaskKind::kSum), chunk.plan.num_blocks);  // A block stops at its first.
  });
}

TEST(Schedule, ATaskWaitsForAllThatItReadsAndForNothingLater) {
  for_random_chunks([](const Chunk& chunk) {
    const int earlier_chunks = chunk.start.num_finished;
    const int prepared =
        earlier_chunks + count_kind(chunk, TaskKind::kRoute) + count_kind(chunk, TaskKind::kStage);
    const int multiplied = prepared + count_kind(chunk, TaskKind::kFc2);
    ASSERT_TRUE(std::ranges::is_sorted(chunk.tasks, {}, &Task::kind));
    std::map<int, int> fc1_tiles;
    for (const Task& task : chunk.tasks) {
      const int expected = task.kind == TaskKind::kSum ? multiplied
                           : is_tile(task.kind)        ? prepared
                                                       : earlier_chunks;
      ASSERT_EQ(task.after_finished, expected);
      ASSERT_EQ(task.after_group_tiles, task.kind == TaskKind::kFc2 ? fc1_tiles.at(task.group_idx) : 0);
      if (task.kind == TaskKind::kFc1) ++fc1_tiles[task.group_idx];
    }
    EXPECT_EQ(chunk.next_start.num_finished, multiplied + count_kind(chunk, TaskKind::kSum));
    EXPECT_EQ(chunk.next_start.task_idx, chunk.start.task_idx + std::ssize(chunk.tasks));
  });
}

TEST(Schedule, ATileFitsItsWarpsItsStageAndItsCounters) {
  for_random_chunks([](const Chunk& chunk) {
    const TileRules& rules = chunk.plan.engine == Engine::kWgmma ? kWgmmaRules : kMmaRules;
    const WorkspaceLayout& workspace = chunk.plan.workspace;
    const int64_t num_counters = chunk.plan.sorts_in_every_block
                                     ? kMaxBlockSortPairs
                                     : (workspace.token_of_row - workspace.group_counters) / 4;
    for (const Task& task : chunk.tasks) {
      if (!is_tile(task.kind)) continue;
      ASSERT_LE(task.span.count * task.stage.k_split, kNumMathWarps);
      ASSERT_EQ(task.span.count % rules.strip_multiple, 0);
      ASSERT_LE(task.rows.count, task.stage.token_rows);
      ASSERT_LE(task.stage.token_rows, rules.max_tokens);
      ASSERT_GE(task.stage.atoms, task.stage.k_split);
      ASSERT_GE(task.stage.k_split, 1);
      ASSERT_LE(task.stage.weights_offset(task.span.count, kAtomBytes), chunk.plan.stage_bytes);
      ASSERT_LT(task.group_idx, num_counters);
    }
  });
}

TEST(Schedule, OneTokenGivesNearlyEveryBlockOneTile) {
  EXPECT_EQ(10 * tiles_per_group(kMmaRules, 32, 10, 132), 130);
  EXPECT_EQ(8 * tiles_per_group(kMmaRules, 96, 8, 132), 128);
}

TEST(LaunchPlan, EveryShapeFitsTheDeviceAndTheKernelsIntegers) {
  for (const char* name : {"h100", "b200", "rtx-5090"}) {
    const DeviceSpec gpu = describe(name);
    for (const int hidden : {16, 2880, 7168, 65536}) {
      for (const int intermediate : {16, 768, 65536}) {
        for (const int top_k : {1, 10, kMaxTopK}) {
          for (const int num_tokens : {1, 8, 100, 50'000, INT32_MAX}) {
            const ExpertLayout layout = expert_layout(hidden, intermediate, kMaxExperts, kAtomBytes);
            const LaunchPlan plan = plan_launch(layout, {num_tokens, top_k}, gpu, {});
            const int num_pairs = plan.chunk_tokens * top_k;
            const int max_groups = std::min(num_pairs, kMaxExperts + num_pairs / kMmaRules.max_tokens);
            ASSERT_LE(plan.shared_bytes(), gpu.shared_bytes);
            ASSERT_GE(plan.num_stages, 2);
            ASSERT_LE(plan.workspace.bytes, kMaxWorkspaceBytes);
            ASSERT_LE(num_pairs, kMaxChunkPairs);
            ASSERT_TRUE(plan.chunk_tokens == num_tokens || !plan.sorts_in_every_block);
            ASSERT_LE(int64_t{plan.prefetch_bytes} * plan.num_blocks, layout.expert_bytes);
            ASSERT_LE(plan.chunk_tokens * ceil_div(hidden, kSumItemColumns), kMaxQuotientValue);
            ASSERT_LE(max_groups * ceil_div(layout.fc1.num_strips, kNumMathWarps), kMaxQuotientValue);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace moesaic
