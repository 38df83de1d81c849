// The integer logic of the GPU's backward pass, against brute force.
#include "gpu/tensor_core/backward/work.hpp"

#include <gmock/gmock.h>

#include <map>
#include <random>
#include <set>
#include <vector>

#include "gpu/tensor_core/backward/step_lists.hpp"

namespace harken::tensor_core {
namespace {

constexpr BackwardTiling kTiling = {.rows = 4, .keys = 6, .blocks = 10};

Problem random_problem(std::mt19937& random) {
  const auto below = [&](uint32_t end) { return static_cast<int32_t>(random() % end); };
  const auto bound = [&] { return below(3) == 0 ? Window::kUnbounded : below(12); };
  Problem problem;
  problem.sequences = 1;
  problem.q = {.pages = 1, .rows = below(30), .heads = 1 + below(3)};
  problem.k = {.pages = 1, .rows = below(30), .heads = 1};
  problem.window = {bound(), bound()};
  return problem;
}

int count_visible(const Problem& problem, int32_t row_tile, Range keys) {
  int count = 0;
  for (int32_t query = row_tile * kTiling.rows; query < smaller((row_tile + 1) * kTiling.rows, problem.q.rows);
       ++query) {
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const int64_t distance = key - (query + problem.k.rows - problem.q.rows);
      count += -problem.window.left <= distance && distance <= problem.window.right ? 1 : 0;
    }
  }
  return count;
}

void check_band(const Problem& problem, const BackwardItem& item) {
  const Range band = band_of(item, problem.window, kTiling);
  for (int32_t own = 0; own < item.keys.size(); ++own) {
    const Range queries = queries_seeing(item.sequence, problem.window, item.keys.begin + own);
    EXPECT_EQ(larger(band.begin + own, 0), queries.begin);
    EXPECT_EQ(smaller(band.end + own, problem.q.rows), queries.end);
  }
}

// Returns the visible pairs that its steps cover.
int check_item(const Problem& problem, const BackwardItem& item, std::map<int32_t, uint32_t>& semaphores) {
  int covered = 0;
  check_band(problem, item);
  const Range band = band_of(item, problem.window, kTiling);
  const SharedSteps shared = shared_steps(item, problem.window, problem.group_size(), kTiling.rows);
  for (int32_t step = item.steps.begin; step < item.steps.end; ++step) {
    const int32_t row_tile = step / problem.group_size(), visible = count_visible(problem, row_tile, item.keys);
    const int32_t queries = smaller(problem.q.rows - row_tile * kTiling.rows, kTiling.rows);
    EXPECT_GT(visible, 0);
    EXPECT_EQ(item.unmasked.contains(step), visible == queries * kTiling.keys);
    EXPECT_EQ(tiles_adding_before(item, problem.window, row_tile * kTiling.rows, kTiling.keys), semaphores[step]++);
    EXPECT_EQ(shared.is_first_in(step), count_visible(problem, row_tile, {0, item.keys.begin}) == 0);
    EXPECT_EQ(shared.is_last_in(step), count_visible(problem, row_tile, {item.keys.end, problem.k.rows}) == 0);
    for (const Range keys : {Range{0, 2}, Range{2, 4}, Range{4, 6}}) {
      const Range own = {item.keys.begin + keys.begin, smaller(item.keys.begin + keys.end, item.keys.end)};
      EXPECT_EQ(steps_seeing(item, problem.window, problem.group_size(), keys, kTiling.rows).contains(step),
                count_visible(problem, row_tile, own) > 0);
      const bool sees_all = count_visible(problem, row_tile, own) == queries * keys.size();
      const bool is_unmasked = steps_seeing_all(item, band, problem.group_size(), keys, kTiling.rows).contains(step);
      EXPECT_TRUE(is_unmasked == sees_all || (sees_all && queries < kTiling.rows));
    }
    covered += visible;
  }
  return covered;
}

TEST(BackwardItems, LeaveTheStepsThatOneSumCannotTakeToContinuations) {
  Problem problem;
  problem.q = {.pages = 1, .rows = 300'001, .heads = 3};
  problem.k = {.pages = 1, .rows = 5, .heads = 1};
  const int32_t most = 1000;
  int32_t next = divide_up(problem.q.rows, kTiling.rows) * problem.q.heads;
  for (const uint32_t part : {0, 1}) {
    BackwardItem item = backward_item(problem, {0, 0, 0}, kTiling, part, 2, most);
    for (bool is_first = true;; is_first = false, item.become_continuation(most)) {
      EXPECT_EQ(item.continues, !is_first);
      EXPECT_EQ(item.steps.end, next);
      EXPECT_LE(item.steps.size(), most);
      next = item.steps.begin;
      if (!item.has_continuation()) break;
    }
  }
  EXPECT_EQ(next, 0);
}

TEST(BackwardItems, CoverEachVisiblePairOnceAndAddToDqInOrder) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const Problem problem = random_problem(random);
    const uint32_t parts = 1 + random() % 4;
    const uint32_t tiles = count_key_tiles(dense_sequence(problem, 0), problem.window, kTiling.keys);
    std::map<int32_t, uint32_t> semaphores;
    int uncovered = 0;
    for (int32_t row_tile = 0; row_tile * kTiling.rows < problem.q.rows; ++row_tile) {
      uncovered += problem.group_size() * count_visible(problem, row_tile, {0, problem.k.rows});
    }
    for (uint32_t number = 0; number < tiles * parts; ++number) {
      const KeyTile tile = {0, 0, static_cast<int32_t>(number / parts)};
      uncovered -=
          check_item(problem, backward_item(problem, tile, kTiling, number % parts, parts, INT32_MAX), semaphores);
    }
    ASSERT_EQ(uncovered, 0) << "trial " << trial;
  }
}

TEST(TileOrder, HasEveryHeadsTilesInAscendingOrder) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    const uint32_t heads = 1 + random() % 40, tiles = 1 + random() % 30;
    const TileOrder order(heads, tiles, random() % 30, kTiling.blocks, 1 + random() % 6, trial % 2 == 0);
    std::vector<uint32_t> next(heads);
    for (uint32_t index = 0; index < heads * tiles; ++index)
      ASSERT_EQ(order[index].row_tile, next.at(order[index].unit)++);
    ASSERT_THAT(next, testing::Each(tiles));
  }
}

TEST(TileOrder, SpacesTheTilesOfAHeadTheMoreTheShorterTheyAre) {
  const auto spacing = [](int32_t tokens) {
    return chain_spacing({.q_len = tokens, .k_len = tokens}, {}, 1, kTiling, false);
  };
  EXPECT_EQ(spacing(0), 1U);
  EXPECT_EQ(spacing(400), 1U);
  EXPECT_GT(spacing(7), spacing(15));
  const TileOrder order(100, 3, 0, kTiling.blocks, 5, false);
  EXPECT_EQ(order[5].unit, 0U);
  EXPECT_EQ(order[5].row_tile, 1U);
}

TEST(CountParts, CutsOnlyLongTilesThatAreTooFew) {
  const auto parts = [](int32_t queries, int32_t keys) {
    Problem problem;
    problem.sequences = 1;
    problem.q = {.pages = 1, .rows = queries, .heads = 1};
    problem.k = {.pages = 1, .rows = keys, .heads = 1};
    return count_parts(problem, kTiling);
  };
  EXPECT_EQ(parts(4000, 120), 1);
  EXPECT_EQ(parts(4000, 12), 10);
  EXPECT_EQ(parts(40, 12), 1);
  EXPECT_EQ(parts(0, 0), 1);
}

TEST(Chains, AreForQueriesThatSeeFewKeyTiles) {
  const auto chains = [](int32_t tokens, Window window) {
    Problem problem;
    problem.sequences = 1;
    problem.q = problem.k = {.pages = 1, .rows = tokens, .heads = 1};
    problem.window = window;
    return is_worth_chaining(problem, {.rows = 4, .keys = 6, .blocks = 10, .longest_chain = 32});
  };
  EXPECT_TRUE(chains(100, {}));
  EXPECT_FALSE(chains(300, {}));
  EXPECT_TRUE(chains(300, {.right = 0}));
  EXPECT_TRUE(chains(30'000, {.left = 50, .right = 0}));
}

TEST(TileSlots, GiveEachTileASlotThatLeadsBackToIt) {
  const std::vector<int32_t> starts = {3, 4, 4, 21, 29, 32};
  const TileSlots slots({.pages = 1, .rows = 35}, {starts.data(), 1, 0, true}, 5, 4);
  std::set<int32_t> rows;
  for (int64_t slot = 0; slot < slots.count(); ++slot) {
    const int32_t index = slots.sequence_at(slot);
    const Range own = slots.rows_of(slot - slots.first_of(index), starts[index + 1] - starts[index]);
    for (int32_t row = own.begin; row < own.end; ++row) {
      EXPECT_EQ(slots.first_of(index) + slots.tile_of(row), slot);
      EXPECT_TRUE(rows.insert(starts[index] + row).second);
    }
  }
  EXPECT_EQ(rows.size(), 29U);
}

TEST(StepLists, HaveAnEntryForEachStepUnlessThatOutgrowsTheInputs) {
  const auto lists_for = [](int32_t tokens) {
    Problem problem;
    problem.sequences = 1;
    problem.q = {.pages = 1, .rows = tokens, .heads = 8, .columns = 128};
    problem.k = {.pages = 1, .rows = tokens, .heads = 2, .columns = 128};
    problem.key_indices.given = true;  // With a list for each head.
    const StepLists lists(problem, {.rows = 64, .keys = 128, .blocks = 10});
    EXPECT_LE(lists.count() * lists.capacity * 4, int64_t{tokens} * (8 + 2) * 128 * 2);
    EXPECT_GE(lists.capacity * lists.span.divisor(), tokens / 64 * 4);
    return lists;
  };
  EXPECT_EQ(lists_for(1 << 17).span.divisor(), 1U);
  EXPECT_EQ(lists_for(1 << 20).span.divisor(), 4U);
  EXPECT_EQ(lists_for(1 << 24).span.divisor(), 32U);
}

TEST(SequenceAt, SkipsEmptySequences) {
  const std::vector<int32_t> starts = {2, 4, 4, 4, 7, 9};
  std::vector<int32_t> found(11);
  for (int32_t row = 0; row < 11; ++row) found[row] = sequence_at({starts.data(), 1, 0, true}, 5, row);
  EXPECT_THAT(found, testing::ElementsAre(0, 0, 0, 0, 3, 3, 3, 4, 4, 4, 4));
}

}  // namespace
}  // namespace harken::tensor_core
