// How the cpu provider cuts up a call.
#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "providers/cpu/schedule.hpp"

namespace harken::cpu {
namespace {

// Shapes and lengths without tensors.
struct Shapes {
  std::vector<int32_t> q_starts{0}, k_starts{0};
  Problem problem;

  Shapes(const std::vector<std::pair<int32_t, int32_t>>& lengths, int32_t kv_heads, int32_t group) {
    for (const auto& [q_len, k_len] : lengths) {
      q_starts.push_back(q_starts.back() + q_len);
      k_starts.push_back(k_starts.back() + k_len);
    }
    problem.sequences = static_cast<int32_t>(lengths.size());
    problem.q = {.pages = 1, .rows = q_starts.back(), .heads = kv_heads * group, .columns = 128};
    problem.k = problem.v = {.pages = 1, .rows = k_starts.back(), .heads = kv_heads, .columns = 128};
    problem.cu_seqlens_q = {.data = q_starts.data(), .sequence_stride = 1, .given = true};
    problem.cu_seqlens_k = {.data = k_starts.data(), .sequence_stride = 1, .given = true};
  }
};

// The share of the threads' time that is spent on pairs of rows and keys, if each takes the next task when it is free.
double utilisation(const Schedule& schedule, int threads) {
  std::vector<double> busy(threads);
  const auto run = [&](const Unit& unit, double keys) { *std::ranges::min_element(busy) += unit.rows() * keys; };
  for (int64_t index = 0; index < schedule.units(); ++index)
    run(schedule.unit(index), schedule.unit(index).sequence.k_len);
  for (const SplitUnit& split : schedule.split_units()) {
    for (int32_t chunk = split.chunks.end - 1; chunk >= split.chunks.begin; --chunk) {
      run(split.unit, std::min<int64_t>(Chunks::start(chunk + 1), split.unit.sequence.k_len) - Chunks::start(chunk));
    }
  }
  return std::reduce(busy.begin(), busy.end()) / (threads * std::ranges::max(busy));
}

TEST(CpuSchedule, ChunksAreWholeTilesAndCoverEveryKey) {
  EXPECT_EQ(Chunks::start(0), 0);
  EXPECT_EQ(Chunks::start(Chunks::of(INT32_MAX) + 1), int64_t{1} << 31);
  for (int32_t chunk = 0; chunk <= Chunks::of(INT32_MAX); ++chunk) {
    EXPECT_EQ(Chunks::start(chunk) % kTileKeys, 0);
    EXPECT_EQ(Chunks::of(Chunks::start(chunk)), chunk);
    EXPECT_EQ(Chunks::of(Chunks::start(chunk + 1) - 1), chunk);
  }
}

TEST(CpuSchedule, EveryRowIsInOneUnitThatFitsTheScratch) {
  std::mt19937 random(0);
  const auto up_to = [&](int bits) { return static_cast<int32_t>(random() % (2 << random() % bits)); };
  for (int round = 0; round < 200; ++round) {
    std::vector<std::pair<int32_t, int32_t>> lengths(1 + up_to(3));
    for (auto& length : lengths) length = {up_to(8), up_to(16)};
    const int32_t kv_heads = 1 + up_to(5), group = 1 + up_to(4);
    const Shapes shapes(lengths, kv_heads, group);
    const Schedule schedule(shapes.problem, 1 + up_to(7));

    const int64_t rows = int64_t{shapes.q_starts.back()} * group;
    std::vector<int> visits(rows * kv_heads);
    const auto visit = [&](const Unit& unit, bool split) {
      ASSERT_LE(unit.rows(), split || unit.narrow ? kFewRows : kUnitRows);
      ASSERT_TRUE(unit.narrow || unit.kv_heads.size() == 1);
      ASSERT_EQ(unit.first_row % kRowStep, 0);
      for (int32_t row = 0; row < unit.rows(); ++row) {
        ++visits.at((unit.kv_heads.begin + row / unit.head_rows) * rows + int64_t{unit.sequence.q_begin} * group +
                    unit.first_row + row % unit.head_rows);
      }
    };
    for (int64_t index = 0; index < schedule.units(); ++index) visit(schedule.unit(index), false);
    for (const SplitUnit& split : schedule.split_units()) visit(split.unit, true);
    ASSERT_EQ(std::ranges::count(visits, 1), std::ssize(visits)) << "round " << round;
  }
}

TEST(CpuSchedule, ThreadsShareSkewedBatchesAndOneLongDecode) {
  std::vector<std::pair<int32_t, int32_t>> prompts(20, {30, 30}), decodes(20, {1, 100});
  prompts.emplace_back(3000, 3000);
  decodes.emplace_back(1, 100'000);
  for (const auto& lengths : {prompts, decodes, {{1, 65'536}}}) {
    const Shapes shapes(lengths, 1, 8);
    for (const int threads : {2, 3, 8}) EXPECT_GT(utilisation(Schedule(shapes.problem, threads), threads), 0.9);
  }
}

TEST(CpuSchedule, SplitsOnlyAsManyDecodesAsKeepTheThreadsBusy) {
  for (const int threads : {2, 3, 8}) {
    for (int sequences = 1; sequences < 8 * threads; ++sequences) {
      const Shapes shapes({static_cast<size_t>(sequences), {1, 8192}}, 1, 8);
      const Schedule schedule(shapes.problem, threads);
      EXPECT_LE(std::ssize(schedule.split_units()), threads) << sequences << " sequences";
      EXPECT_GT(utilisation(schedule, threads), 0.85) << sequences << " sequences";
    }
  }
}

TEST(CpuSchedule, PartialResultsStaySmallHoweverLargeTheCall) {
  for (const int32_t keys : {1 << 22, 1 << 30}) {
    EXPECT_LT(Schedule(Shapes({{1, keys}}, 8, 4).problem, 2).partial_floats() * sizeof(float), 2 * sizeof(Scratch));
  }
  EXPECT_EQ(Schedule(Shapes({{1 << 20, 1 << 20}}, 8, 4).problem, 64).partial_floats(), 0);
  EXPECT_EQ(Schedule(Shapes({1000, {1, 1 << 20}}, 8, 4).problem, 64).partial_floats(), 0);
}

TEST(CpuSchedule, EveryGradientIsWrittenByOneTask) {
  std::mt19937 random(0);
  const auto up_to = [&](int bits) { return static_cast<int32_t>(random() % (2 << random() % bits)); };
  for (int round = 0; round < 200; ++round) {
    std::vector<std::pair<int32_t, int32_t>> lengths(1 + up_to(2));
    for (auto& length : lengths) length = {up_to(10), up_to(11)};
    const int32_t kv_heads = 1 + up_to(2), group = 1 + up_to(2);
    const Shapes shapes(lengths, kv_heads, group);
    const GradientSchedule schedule = schedule_gradients(shapes.problem, 1 + up_to(7));

    std::vector<int> rows(int64_t{shapes.q_starts.back()} * group * kv_heads);
    std::vector<int> keys(int64_t{shapes.k_starts.back()} * kv_heads);
    for (const GradientTask& task : schedule.tasks) {
      ASSERT_TRUE(!task.wants_dkv || task.keys.size() <= schedule.most_keys);
      for (int64_t row = task.first_row; task.wants_dq && row < task.end_row; ++row)
        ++rows.at((int64_t{task.sequence.q_begin} * group + row) * kv_heads + task.kv_head);
      for (int64_t key = task.keys.begin; task.wants_dkv && key < task.keys.end; ++key)
        ++keys.at((task.sequence.k_begin + key) * kv_heads + task.kv_head);
    }
    ASSERT_THAT(rows, testing::Each(1)) << "round " << round;
    ASSERT_THAT(keys, testing::Each(1)) << "round " << round;
  }
}

TEST(CpuSchedule, ATinyCallWakesNoThread) { EXPECT_EQ(Schedule(Shapes({{1, 10}}, 2, 2).problem, 64).threads(), 1); }

}  // namespace
}  // namespace harken::cpu
