// The resolver, which is all that stands between bad lengths on a GPU and memory outside the tensors.
#include "core/sequence.hpp"

#include <array>
#include <random>

#include "calls.hpp"

namespace harken::test {
namespace {

using testing::FieldsAre;

TEST(Resolver, DenseSequenceIsAPage) {
  EXPECT_THAT(resolve_sequence(dense_call().problem(), 1), FieldsAre(1, 1, 0, 3, 1, 0, 5, Fault::kNone));
}

TEST(Resolver, SequsedKCutsADenseSequenceAndMakesItRagged) {
  Call call = dense_call();
  EXPECT_FALSE(call.problem().ragged());
  call.args.seqused_k = call.longs({2}, {(int64_t{1} << 32) + 2, 2});
  EXPECT_TRUE(call.problem().ragged());
  EXPECT_THAT(resolve_sequence(call.problem(), 0), FieldsAre(0, 0, 0, 3, 0, 0, 0, Fault::kSequsedK));
  EXPECT_THAT(resolve_sequence(call.problem(), 1), FieldsAre(1, 1, 0, 3, 1, 0, 2, Fault::kNone));
}

TEST(Resolver, SequsedQTurnsASequencesLastRowsIntoPadding) {
  for (Call (*make)() : {dense_call, packed_call, paged_call}) {
    Call call = make();
    const Sequence whole = resolve_sequence(call.problem(), 1);
    EXPECT_TRUE(padding_rows(call.problem(), whole).empty());
    call.args.seqused_q = call.ints({2}, {0, 1});
    const Problem problem = call.problem();
    const Sequence cut = resolve_sequence(problem, 1);
    EXPECT_TRUE(problem.ragged());
    EXPECT_THAT(cut,
                FieldsAre(1, whole.q_page, whole.q_begin, 1, whole.k_page, whole.k_begin, whole.k_len, Fault::kNone));
    EXPECT_EQ(cut.position(0), cut.k_len - 1);
    EXPECT_THAT(padding_rows(problem, cut), FieldsAre(whole.q_begin + 1, whole.q_begin + 3));
  }
}

TEST(Resolver, BadSequsedQSpoilsAllOfItsSequencesRows) {
  for (Call (*make)() : {dense_call, packed_call}) {
    for (const int64_t used : {int64_t{-1}, int64_t{4}, (int64_t{1} << 32) + 1}) {
      Call call = make();
      call.args.seqused_q = call.longs({2}, {1, used});
      const Problem problem = call.problem();
      const Sequence bad = resolve_sequence(problem, 1);
      EXPECT_EQ(bad.fault, Fault::kSequsedQ);
      EXPECT_EQ(bad.k_len, 0);
      EXPECT_EQ(rows_to_poison(problem, bad).size(), 3);
      EXPECT_TRUE(padding_rows(problem, bad).empty());
      EXPECT_EQ(resolve_sequence(problem, 0).fault, Fault::kNone);
    }
  }
}

TEST(Resolver, PaddingStaysInsideQWhateverTheStarts) {
  Call call = packed_call();
  call.args.seqused_q = call.ints({2}, {1, 1});
  for (const int32_t middle : {INT32_MIN, -1, 0, 4, 5, 6, INT32_MAX}) {
    call.args.cu_seqlens_q = call.ints({3}, {1, middle, 9});
    for (const int32_t index : {0, 1}) {
      const Range rows = padding_rows(call.problem(), resolve_sequence(call.problem(), index));
      EXPECT_TRUE(0 <= rows.begin && rows.begin <= rows.end && rows.end <= 5) << middle;
    }
  }
}

TEST(Resolver, PackedSequenceIsARunOfRows) {
  Call call = packed_call();
  EXPECT_THAT(resolve_sequence(call.problem(), 1), FieldsAre(1, 0, 2, 3, 0, 3, 4, Fault::kNone));
  call.args.seqused_k = call.longs({2}, {0, 2});
  EXPECT_THAT(resolve_sequence(call.problem(), 1), FieldsAre(1, 0, 2, 3, 0, 3, 2, Fault::kNone));
}

TEST(Resolver, FaultySequenceKeepsItsQueriesAndLosesItsKeys) {
  Call call = packed_call();
  call.args.cu_seqlens_q = call.ints({3}, {0, 2, 9});
  EXPECT_THAT(resolve_sequence(call.problem(), 1), FieldsAre(1, 0, 2, 3, 0, 0, 0, Fault::kCuSeqlensQ));
  EXPECT_EQ(resolve_sequence(call.problem(), 0).fault, Fault::kNone);
}

TEST(Resolver, ColumnsInUseStartAtTheFirstQuerysWindow) {
  Call call = paged_call();
  const auto columns = [&](int32_t index) {
    const Problem problem = call.problem();
    return columns_in_use(problem, resolve_sequence(problem, index));
  };
  EXPECT_THAT(columns(0), FieldsAre(0, 2));
  call.set_window(1, 0);
  EXPECT_THAT(columns(1), FieldsAre(1, 3));
  call.set_window(2, 0);
  EXPECT_THAT(columns(1), FieldsAre(0, 3));
}

TEST(Resolver, PagesOutsideThePoolAreBad) {
  Call call = paged_call();
  call.args.block_table = call.longs({2, 3}, {4, 5, -1, int64_t{1} << 32, 0, 0});
  const Problem problem = call.problem();
  EXPECT_EQ(resolve_page(problem.k_table, problem.k, 0, 0), 4);
  EXPECT_EQ(resolve_page(problem.k_table, problem.k, 0, 1), kBadPage);
  EXPECT_EQ(resolve_page(problem.k_table, problem.k, 0, 2), kBadPage);
  EXPECT_EQ(resolve_page(problem.k_table, problem.k, 1, 0), kBadPage);
}

bool stays_inside(const Problem& problem, const Sequence& sequence) {
  const auto inside = [](int64_t begin, int64_t length, int64_t size) {
    return begin >= 0 && length >= 0 && begin + length <= size;
  };
  const int64_t keys = problem.paged() ? problem.table_width * problem.k.rows : problem.k.rows;
  return inside(sequence.q_begin, sequence.q_len, problem.q.rows) && inside(sequence.k_begin, sequence.k_len, keys);
}

TEST(Resolver, NoValuesLeadOutsideTheTensors) {
  constexpr auto kValues =
      std::to_array<int64_t>({INT64_MIN, INT32_MIN, -1, 0, 1, 3, 5, 6, 7, 8, INT32_MAX, INT64_MAX});
  std::mt19937 random(1);
  const auto pick = [&] { return kValues[random() % kValues.size()]; };
  for (int trial = 0; trial < 20000; ++trial) {
    Call call = trial % 2 == 0 ? packed_call() : paged_call();
    call.args.cu_seqlens_q = call.longs({3}, {pick(), pick(), pick()});
    call.args.cu_seqlens_k = call.longs({3}, {pick(), pick(), pick()});
    call.args.seqused_k = call.longs({2}, {pick(), pick()});
    if (trial % 3 == 0) call.args.seqused_k = {};
    const Problem problem = call.problem();
    ASSERT_TRUE(stays_inside(problem, resolve_sequence(problem, 1))) << "trial " << trial;
  }
}

}  // namespace
}  // namespace harken::test
