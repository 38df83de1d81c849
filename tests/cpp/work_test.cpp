// The integer logic of the GPU kernels, against brute force.
#include "gpu/tensor_core/schedule/work.hpp"

#include <gmock/gmock.h>

#include <random>
#include <set>

namespace harken::tensor_core {
namespace {

constexpr int32_t kNone = Window::kUnbounded;

bool sees(const Window& window, int64_t position, int64_t key) {
  return -int64_t{window.left} <= key - position && key - position <= window.right;
}

TEST(Window, GivesTheVisibleKeys) {
  for (const int32_t left : {0, 1, 5, kNone}) {
    for (const int32_t right : {0, 2, 30, kNone}) {
      const Window window{left, right};
      for (int32_t position = -12; position < 10; ++position) {
        for (int32_t key = -1; key <= 10; ++key) {
          EXPECT_EQ(window.visible(position, 10).contains(key), 0 <= key && key < 10 && sees(window, position, key));
        }
      }
    }
  }
}

TEST(Window, DoesNotOverflowAtTheLargestLengths) {
  EXPECT_THAT(Window{}.visible(INT32_MAX - 1, INT32_MAX), testing::FieldsAre(0, INT32_MAX));
  EXPECT_THAT(Window{}.visible(1 - INT32_MAX, 1), testing::FieldsAre(0, 1));
  EXPECT_THAT((Window{3, kNone - 1}.visible(INT32_MAX - 1, INT32_MAX)), testing::FieldsAre(INT32_MAX - 4, INT32_MAX));
  EXPECT_TRUE((Window{kNone - 1, 0}.visible(1 - INT32_MAX, 1).empty()));
}

TEST(Divider, IsExact) {
  std::mt19937 random(1);
  for (const uint32_t divisor : {1U, 2U, 3U, 7U, 16U, 71U, 1000U, 65537U, uint32_t{INT32_MAX}}) {
    const Divider divider(divisor);
    for (int trial = 0; trial < 1000; ++trial) {
      const uint32_t multiple = static_cast<uint32_t>(random()) / divisor * divisor;
      for (const uint32_t n : {multiple, multiple - 1, UINT32_MAX - trial}) {
        ASSERT_EQ(divider.quotient(n), n / divisor);
        ASSERT_EQ(divider.remainder(n), n % divisor);
        ASSERT_EQ(divider.short_quotient(n / 2), n / 2 / divisor);
      }
    }
  }
}

TEST(Span, HoldsExactlyTheTilesThatSomeRowSees) {
  constexpr int kRows = 8;
  constexpr int kKeys = 4;
  std::mt19937 random(2);
  const auto below = [&](int limit) { return static_cast<int32_t>(random() % limit); };
  for (int trial = 0; trial < 5000; ++trial) {
    const Sequence sequence{.q_len = 1 + below(20), .k_len = below(30)};
    const Window window{below(2) == 0 ? kNone : below(12), below(2) == 0 ? kNone : below(4)};
    const int group = 1 + below(10);
    const int first_row = below(sequence.q_len * group) / kRows * kRows;
    const int end_row = std::min(first_row + kRows, sequence.q_len * group);
    const Span span = span_of_rows(sequence, window, Divider(group), first_row, kRows, kKeys);

    int seen_in_all = 0;
    for (int tile = 7; tile >= 0; --tile) {
      int seen = 0;
      for (int row = first_row; row < end_row; ++row) {
        for (int key = tile * kKeys; key < std::min((tile + 1) * kKeys, sequence.k_len); ++key) {
          seen += static_cast<int>(sees(window, sequence.position(row / group), key));
        }
      }
      seen_in_all += seen;
      ASSERT_EQ(span.tiles.contains(tile), seen > 0 || (tile == 0 && seen_in_all == 0));
      ASSERT_EQ(span.unmasked.contains(tile), seen == (end_row - first_row) * kKeys);
    }
  }
}

TEST(Span, IsEmptyPastTheLastRow) {
  EXPECT_TRUE(span_of_rows({.q_len = 16, .k_len = 99}, {}, Divider(4), 64, 64, 128).tiles.empty());
}

TEST(FitTailInCache, ShortensOnlyATailOfManyBytesAndLeavesEachBlockAnItem) {
  constexpr uint32_t kBlocks = 132, kRowTiles = 8, kUnits = 50;
  EXPECT_EQ(fit_tail_in_cache(kUnits, 0, kRowTiles, kBlocks), kUnits);
  EXPECT_EQ(fit_tail_in_cache(kUnits, 1 << 16, kRowTiles, kBlocks), kUnits);
  EXPECT_LT(fit_tail_in_cache(kUnits, 1 << 20, kRowTiles, kBlocks), kUnits / 2);
  EXPECT_GT(fit_tail_in_cache(kUnits, uint64_t{1} << 40, kRowTiles, kBlocks) * kRowTiles, kBlocks);
  EXPECT_EQ(fit_tail_in_cache(1, uint64_t{1} << 40, kRowTiles, kBlocks), 1U);
}

TEST(PlaceItem, VisitsEachItemOnceAndEndsOnTheShortest) {
  constexpr uint32_t kUnits = 7;
  constexpr uint32_t kRowTiles = 5;
  for (uint32_t tail = 1; tail <= kUnits; ++tail) {
    std::set<uint32_t> seen;
    for (uint32_t index = 0; index < kUnits * kRowTiles; ++index) {
      const Place place = place_item(index, kUnits, Divider(kRowTiles), Divider(tail));
      ASSERT_LT(place.unit, kUnits);
      ASSERT_LT(place.row_tile, kRowTiles);
      EXPECT_TRUE(index < kUnits * kRowTiles - tail || place.row_tile == 0);
      seen.insert(place.unit * kRowTiles + place.row_tile);
    }
    EXPECT_EQ(seen.size(), kUnits * kRowTiles);
  }
}

TEST(CountDecoders, FollowsTheWorkAndLeavesABlockForPrefill) {
  EXPECT_EQ(count_decoders(4000, 3000, 133), 66U);
  EXPECT_EQ(count_decoders(4'000'000'000, 3'000'000'000, 133), 66U);
  EXPECT_EQ(count_decoders(UINT32_MAX, 1, 132), 131U);
  EXPECT_EQ(count_decoders(1, UINT32_MAX, 132), 0U);
}

TEST(WouldEndLate, SplitsALoneUnitButNotAFullWave) {
  EXPECT_TRUE(would_end_late(32, 8 * 32, true, false, 132));
  EXPECT_FALSE(would_end_late(32, 128 * 32, true, false, 132));
  EXPECT_TRUE(would_end_late(32, 4 * 32, false, false, 132));
  EXPECT_FALSE(would_end_late(12, 4 * 12, false, false, 132));
  EXPECT_TRUE(would_end_late(12, 4 * 12, false, true, 132));
}

TEST(OrderKey, RanksByItemThenUnitThenPlaceAtAnyCost) {
  EXPECT_GT(order_key(8, 8, kKeptSequences - 1), order_key(4, UINT32_MAX, 0));
  EXPECT_GT(order_key(4, 500, kKeptSequences - 1), order_key(4, 499, 0));
  EXPECT_GT(order_key(UINT32_MAX, UINT32_MAX, 0), order_key(UINT32_MAX, UINT32_MAX, 1));
  EXPECT_GT(order_key(UINT32_MAX, UINT32_MAX, 1), order_key(4000, 4000, 0));
}

TEST(ScoresLeftOf, FollowsTheFragmentLayout) {
  for (int lane = 0; lane < 4; ++lane) {
    for (int column = -3; column < 135; ++column) {
      for (int bit = 0; bit < 32; ++bit) {
        ASSERT_EQ((scores_left_of<uint32_t>(column, lane, 128) >> bit & 1) != 0,
                  bit / 2 * 8 + 2 * lane + bit % 2 < column);
      }
    }
  }
}

}  // namespace
}  // namespace harken::tensor_core
