// How keys are cut into chunks, which fixes the bits of a long sequence.
#include "gpu/tensor_core/split_kv/chunks.hpp"

#include <gmock/gmock.h>

#include <set>

#include "gpu/tensor_core/types.hpp"

namespace harken::tensor_core {
namespace {

constexpr uint32_t kMostBf16Keys = Limits<Dtype<HARKEN_BFLOAT16>>::kMostChunkKeys;
constexpr uint32_t kMostFp16Keys = Limits<Dtype<HARKEN_FLOAT16>>::kMostChunkKeys;

using testing::FieldsAre;

Problem problem_with(int32_t kv_heads, harken_invariance invariance, Window window = {Window::kUnbounded, 0}) {
  Problem problem;
  problem.k.heads = kv_heads;
  problem.invariance = invariance;
  problem.window = window;
  return problem;
}

Range chunks_in_use(const Problem& problem, const Sequence& sequence, uint32_t group_size, uint32_t tile_keys) {
  return chunks_of(problem, sequence, group_size, tile_keys, kMostBf16Keys)
      .covering(tiles_in_use(sequence, problem.window, tile_keys));
}

TEST(Chunks, PutEveryTileInExactlyOne) {
  for (const Chunks chunks : {Chunks(), Chunks(0, 0), Chunks(3, 0), Chunks(0, 3), Chunks(4, 5)}) {
    for (const Range tiles : {Range{0, 1}, Range{5, 3000}, Range{(1 << 25) - 40, 1 << 25}}) {
      const Range covering = chunks.covering(tiles);
      int32_t next = tiles.begin;
      for (int32_t chunk = covering.begin; chunk < covering.end; ++chunk) {
        const Range own = chunks.cut(tiles, chunk);
        ASSERT_EQ(own.begin, next);
        ASSERT_FALSE(own.empty());
        next = own.end;
      }
      EXPECT_EQ(next, tiles.end);
    }
  }
}

TEST(Chunks, SpreadALoneDecodeAndLeaveALargePrefillWhole) {
  const Problem problem = problem_with(8, HARKEN_INVARIANCE_BATCH);
  EXPECT_THAT(chunks_in_use(problem, {.q_len = 1, .k_len = 4096}, 4, 128), FieldsAre(0, 8));
  EXPECT_THAT(chunks_in_use(problem, {.q_len = 1, .k_len = 65536}, 4, 128), FieldsAre(0, 16));
  EXPECT_THAT(chunks_in_use(problem, {.q_len = 1, .k_len = 640}, 4, 128), FieldsAre(0, 2));
  EXPECT_THAT(chunks_in_use(problem, {.q_len = 4096, .k_len = 32768}, 4, 128), FieldsAre(0, 1));
}

TEST(Chunks, AreFewUpToAMillionKeysAndOneWhereThereIsNoWorkspace) {
  for (const harken_invariance invariance : {HARKEN_INVARIANCE_BATCH, HARKEN_INVARIANCE_TOKEN}) {
    for (const int32_t left : {700, 5000, 65535, 1 << 20, Window::kUnbounded}) {
      for (const uint32_t tile_keys : {64, 96, 128}) {
        const Problem problem = problem_with(1, invariance, {left, 0});
        EXPECT_EQ(
            chunks_in_use(problem, {.q_len = 1, .k_len = least_keys_to_cut(kLeastChunkKeys, true) - 1}, 1, tile_keys)
                .size(),
            1);
        for (const int32_t keys : {1024, 33333, 1 << 20}) {
          EXPECT_LE(chunks_in_use(problem, {.q_len = 1, .k_len = keys}, 1, tile_keys).size(), 160);
        }
      }
    }
  }
}

TEST(Chunks, AreNeverTooWideForOneAccumulator) {
  for (const uint32_t most_keys : {kMostFp16Keys, kMostBf16Keys}) {
    for (const harken_invariance invariance : {HARKEN_INVARIANCE_BATCH, HARKEN_INVARIANCE_TOKEN}) {
      for (const int32_t queries : {1, 100, 1 << 14}) {
        for (const int32_t keys : {20'000, 70'000, 1 << 24, INT32_MAX}) {
          const Problem problem = problem_with(8, invariance);
          const Sequence sequence{.q_len = queries, .k_len = keys};
          const Chunks chunks = chunks_of(problem, sequence, 4, 128, most_keys);
          const Range tiles = tiles_in_use(sequence, problem.window, 128), used = chunks.covering(tiles);
          for (const int32_t chunk : {used.begin, larger(used.end - 2, 0), used.end - 1}) {
            EXPECT_LE(chunks.cut(tiles, chunk).size(), most_keys / 128) << queries << " by " << keys;
          }
        }
      }
    }
  }
}

TEST(Chunks, KnowHowManyKeysShareOneOnAverage) {
  EXPECT_EQ(typical_chunk_keys({500, 1200}, 5000, 7, 96), 700);
  EXPECT_EQ(typical_chunk_keys({0, 4096}, 4097, 5, 128), 1024);
  EXPECT_FLOAT_EQ(typical_chunk_keys({0, 2148}, 4096, 4, 128), (2 * 1024 * 1024 + 100 * 100) / 2148.0F);
}

TEST(Chunks, UnderTokenInvarianceIgnoreLengthsAndHeads) {
  for (const int32_t left : {1023, 40000, Window::kUnbounded}) {
    const Chunks decode = chunks_of(problem_with(1, HARKEN_INVARIANCE_TOKEN, {left, 0}), {.q_len = 1, .k_len = 700}, 8,
                                    128, kMostFp16Keys);
    const Chunks prefill = chunks_of(problem_with(8, HARKEN_INVARIANCE_TOKEN, {left, 0}),
                                     {.q_len = 90000, .k_len = 90000}, 4, 128, kMostFp16Keys);
    EXPECT_GT(decode.of_tile(700), 0);
    for (int32_t tile = 0; tile < 1000; ++tile) ASSERT_EQ(decode.of_tile(tile), prefill.of_tile(tile));
  }
}

TEST(Split, GivesNoTwoUnitsTheSamePartialOrCounter) {
  constexpr uint32_t kHeads = 3;
  std::set<uint32_t> partials;
  std::set<uint32_t> counters;
  uint32_t end = 0;
  for (const uint32_t unit_partials : {1, 3, 1, 16, 2}) {
    for (const Range chunks : {Range{4, 7}, Range{0, 2}}) {
      const Split split{end, chunks};
      end += kHeads * chunks.size() * unit_partials;
      for (uint32_t index = 0; index < kHeads * unit_partials; ++index) {
        const uint32_t head = index / unit_partials;
        const uint32_t partial = index % unit_partials;
        EXPECT_TRUE(counters.insert(split.counter(unit_partials, head, partial * kPartialRows)).second);
        for (int32_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
          EXPECT_TRUE(partials.insert(split.partial(unit_partials, head, chunk) + partial).second);
        }
      }
      EXPECT_EQ(*partials.rbegin(), end - 1);
      EXPECT_LT(*counters.rbegin(), end / 2);
    }
  }
}

}  // namespace
}  // namespace harken::tensor_core
