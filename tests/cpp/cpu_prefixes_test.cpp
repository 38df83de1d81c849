// How the cpu provider finds shared pages, and cuts the keys into stretches.
#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "providers/cpu/prefixes.hpp"
#include "providers/cpu/schedule.hpp"

namespace harken::cpu {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

// Tables and lengths without tensors. To begin with, every request has one query and pages of its own.
struct Tables {
  std::vector<int32_t> k_lens, q_starts, table;
  Problem problem;

  explicit Tables(std::vector<int32_t> lengths, int32_t page_size = 16) : k_lens(std::move(lengths)) {
    problem.share_prefixes = true;
    problem.sequences = static_cast<int32_t>(k_lens.size());
    problem.table_width = divide_up(std::ranges::max(k_lens), page_size);
    table.resize(k_lens.size() * problem.table_width);
    q_starts.resize(k_lens.size() + 1);
    std::iota(table.begin(), table.end(), 0);
    std::iota(q_starts.begin(), q_starts.end(), 0);
    problem.q = {.pages = 1, .rows = 1 << 20, .heads = 8, .columns = 64};
    problem.k = problem.v = {.pages = static_cast<int32_t>(table.size()), .rows = page_size, .heads = 2, .columns = 64};
    problem.cu_seqlens_q = {.data = q_starts.data(), .sequence_stride = 1, .given = true};
    problem.seqused_k = {.data = k_lens.data(), .sequence_stride = 1, .given = true};
    problem.k_table = problem.v_table = {table.data(), problem.table_width, 1, true};
  }

  int32_t& page(int32_t request, int32_t key) { return table[request * problem.table_width + key / problem.k.rows]; }

  void copy_prefix(int32_t from, int32_t to, int32_t keys) {
    for (int32_t key = 0; key + problem.k.rows <= keys; key += problem.k.rows) page(to, key) = page(from, key);
  }
};

using Shared = std::tuple<std::set<int32_t>, int32_t, int32_t>;  // Requests, and the bounds of their keys.

std::vector<Shared> shared_by(const Problem& problem) {
  const SharedPrefixes prefixes(problem);
  std::vector<Shared> found;
  for (const std::vector<Stretch>& round : prefixes.rounds()) {
    for (const Stretch& stretch : round) {
      std::set<int32_t> requests;
      for (const Member& member : std::span(stretch.members, stretch.count)) requests.insert(member.sequence.index);
      if (stretch.count > 1) found.emplace_back(requests, stretch.keys.begin, stretch.keys.end);
    }
  }
  return found;
}

TEST(CpuPrefixes, NoRoundsUnlessAWholeTileIsSharedAndThatIsAskedFor) {
  Tables tables({1000, 900, 0});
  tables.copy_prefix(0, 1, kTileKeys - 1);
  EXPECT_THAT(SharedPrefixes(tables.problem).rounds(), IsEmpty());
  tables.copy_prefix(0, 1, kTileKeys);
  EXPECT_THAT(shared_by(tables.problem), ElementsAre(Shared{{0, 1}, 0, kTileKeys}));
  tables.problem.share_prefixes = false;
  EXPECT_THAT(SharedPrefixes(tables.problem).rounds(), IsEmpty());
}

TEST(CpuPrefixes, NestedPrefixesAreFoundInAnyOrder) {
  Tables tables({3000, 3000, 700, 3000, 3000, 3000, 3000});
  for (const int32_t request : {2, 3, 5}) tables.copy_prefix(0, request, 400);
  tables.copy_prefix(0, 5, 2000);
  tables.copy_prefix(2, 3, 1000);
  tables.copy_prefix(6, 1, 1300);
  EXPECT_THAT(shared_by(tables.problem), UnorderedElementsAre(Shared{{0, 2, 3, 5}, 0, 384}, Shared{{0, 5}, 384, 1920},
                                                              Shared{{2, 3}, 384, 640}, Shared{{1, 6}, 0, 1280}));
}

TEST(CpuPrefixes, ARequestJoinsWhereItsWindowBegins) {
  Tables tables({1100, 1400, 1120});
  tables.problem.window = {999, 0};
  for (const int32_t request : {1, 2}) tables.copy_prefix(0, request, 1024);
  for (int32_t key = 0; key < 400; ++key) tables.page(1, key) = -1;
  EXPECT_THAT(shared_by(tables.problem), ElementsAre(Shared{{0, 2}, 128, 512}, Shared{{0, 1, 2}, 512, 1024}));
}

TEST(CpuPrefixes, MaskedKeysAndOtherValuesOrScalesAreNotShared) {
  Tables tables({1100, 1100});
  const std::vector<int32_t> own_pages = tables.table;
  tables.copy_prefix(0, 1, 1100);
  Problem masked = tables.problem, apart = tables.problem, scaled = tables.problem;
  masked.attn_mask = {{.columns = 100}, HARKEN_BOOL, true};
  EXPECT_THAT(shared_by(masked), ElementsAre(Shared{{0, 1}, 0, 896}));
  apart.v_table.data = own_pages.data();
  EXPECT_THAT(shared_by(apart), IsEmpty());
  float descales[] = {1, 2, 1, 2};
  scaled.scale = 1;
  scaled.fp8 = HARKEN_FLOAT8_E4M3;
  scaled.k_descale = {descales, 2, 1};
  EXPECT_THAT(shared_by(scaled), ElementsAre(Shared{{0, 1}, 0, 1024}));
  descales[3] = 3;
  EXPECT_THAT(shared_by(scaled), IsEmpty());
}

// Each request continues a part of an earlier one, and has up to three queries.
void grow_forest(Tables& tables, std::mt19937& random) {
  for (int32_t request = 1; request < tables.problem.sequences; ++request) {
    const auto keys = static_cast<int32_t>(random() % (tables.problem.table_width * tables.problem.k.rows + 1));
    tables.copy_prefix(static_cast<int32_t>(random() % request), request, keys);
  }
  for (size_t end = 1; end < tables.q_starts.size(); ++end) {
    tables.q_starts[end] = tables.q_starts[end - 1] + static_cast<int32_t>(random() % 4);
  }
}

void expect_every_row_in_one_unit(const Problem& problem, const std::vector<Stretch>& round, int threads) {
  const Schedule schedule(problem, threads, round);
  int64_t rows = 0;
  for (const Stretch& stretch : round) {
    for (const Member& member : std::span(stretch.members, stretch.count)) rows += member.sequence.q_len;
  }
  std::set<std::tuple<int32_t, int32_t, int64_t>> visited;
  const auto visit = [&](const Unit& unit, bool is_split) {
    ASSERT_LE(unit.rows(), is_split || unit.narrow ? kFewRows : kUnitRows);
    for (int32_t row = 0; row < unit.rows(); ++row) {
      const int32_t head = unit.kv_heads.begin + row / unit.head_rows;
      ASSERT_TRUE(visited.emplace(unit.sequence.index, head, unit.first_row + row % unit.head_rows).second);
    }
  };
  for (int64_t index = 0; index < schedule.units(); ++index) visit(schedule.unit(index), false);
  for (const SplitUnit& split : schedule.split_units()) visit(split.unit, true);
  EXPECT_EQ(std::ssize(visited), rows * problem.q.heads);
}

TEST(CpuPrefixes, StretchesFollowEachOtherAndReadEachSharedTileOnce) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 100; ++trial) {
    SCOPED_TRACE(trial);
    std::vector<int32_t> lengths(2 + random() % (trial % 10 == 0 ? 150 : 12));
    for (int32_t& length : lengths) length = 3 + static_cast<int32_t>(random() % 1500);
    Tables tables(lengths, std::vector{7, 16, 256}[trial % 3]);
    const Problem& problem = tables.problem;
    tables.problem.window = {trial % 2 == 0 ? Window::kUnbounded : 700, 0};
    grow_forest(tables, random);

    std::map<int32_t, int32_t> done;
    std::set<std::vector<int32_t>> tiles_read;  // Of those that all a request's queries see.
    const SharedPrefixes prefixes(problem);
    for (const std::vector<Stretch>& round : prefixes.rounds()) {
      expect_every_row_in_one_unit(problem, round, 1 + trial % 9);
      std::set<int32_t> busy;
      for (const Stretch& stretch : round) {
        ASSERT_EQ(stretch.is_last, &round == &prefixes.rounds().back());
        for (const Member& member : std::span(stretch.members, stretch.count)) {
          const Sequence& sequence = member.sequence;
          ASSERT_TRUE(busy.insert(sequence.index).second);
          ASSERT_EQ(stretch.keys.begin, done.try_emplace(sequence.index, member.first_key).first->second);
          ASSERT_LE(member.first_key, sequence.keys_in_use(problem.window).begin);
          done[sequence.index] = stretch.keys.end;
          const Range seen =
              intersection(visible_keys(problem, sequence, 0), visible_keys(problem, sequence, sequence.q_len - 1));
          for (int32_t key = stretch.keys.begin / kTileKeys * kTileKeys; key < stretch.keys.end; key += kTileKeys) {
            const bool sees_tile = seen.begin <= key && key + kTileKeys <= seen.end;
            ASSERT_TRUE(sees_tile || stretch.count == 1);
            if (!sees_tile) continue;
            std::vector<int32_t> tile{key};
            for (int32_t next = 0; next < kTileKeys; ++next) tile.push_back(tables.page(sequence.index, key + next));
            ASSERT_EQ(tiles_read.insert(tile).second, &member == stretch.members);
          }
        }
      }
    }
    for (int32_t index = 0; index < problem.sequences && !prefixes.rounds().empty(); ++index) {
      EXPECT_EQ(done[index], resolve_sequence(problem, index).q_len > 0 ? lengths[index] : 0);
    }
  }
}

}  // namespace
}  // namespace harken::cpu
