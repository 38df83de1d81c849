// Cache calls, scatter and merge on the reference, against values worked out by hand.
#include "calls.hpp"
#include "core/append.hpp"

namespace harken::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;

std::vector<float> values_of(const harken_tensor& tensor) {
  const auto* data = static_cast<const float*>(tensor.data);
  return {data, data + tensor.shape[0] * tensor.strides[0]};
}

// One head. Queries of zero weigh all keys alike, so `out` is the mean of the values.
struct Kvcache : testing::Test {
  void SetUp() override {
    context.provider = "reference";
    args.q = memory.filled({2, 1, 1, 1}, 0);
    args.out = memory.filled({2, 1, 1, 1}, kNan);
    args.k_cache = memory.filled({2, 3, 1, 1}, 0);
    args.v_cache = memory.floats({2, 3, 1, 1}, {1, 2, 3, 4, 5, 6});
    args.k = memory.floats({2, 1, 1, 1}, {7, 8});
    args.v = memory.floats({2, 1, 1, 1}, {30, 60});
    args.cache_seqlens = memory.ints({2}, {2, 1});
  }

  void run() const { kvcache(args, options, context); }
  void expect_refusal(const char* message) const {
    EXPECT_THAT([&] { run(); }, testing::ThrowsMessage<InvalidArgument>(HasSubstr(message)));
    EXPECT_THAT(values_of(args.k_cache), Each(0));
    EXPECT_THAT(values_of(args.out), Each(testing::IsNan()));
  }

  // One request with a key cached and one to come. Position 1 turns pair 0 by a quarter and pair 1 by a half.
  void use_rotation() {
    args.q = memory.floats({1, 1, 1, 5}, {1, 0, 0, 0, 0});
    args.out = memory.filled({1, 1, 1, 1}, kNan);
    args.lse = memory.filled({1, 1, 1}, kNan);
    args.k_cache = memory.filled({1, 2, 1, 5}, 0);
    args.v_cache = memory.filled({1, 2, 1, 1}, 0);
    args.k = memory.floats({1, 1, 1, 5}, {1, 2, 3, 4, 5});
    args.v = memory.filled({1, 1, 1, 1}, 1);
    args.cache_seqlens = memory.ints({1}, {1});
    args.rotary_cos = memory.floats({2, 2}, {1, 1, 0, -1});
    args.rotary_sin = memory.floats({2, 2}, {0, 0, 1, 0});
    options.has_softmax_scale = 1;
    options.softmax_scale = 1;
  }

  Call memory;
  KvcacheArgs args;
  Options options;
  Context context;
};

TEST_F(Kvcache, AppendsAndThenAttends) {
  run();
  EXPECT_THAT(values_of(args.k_cache), ElementsAre(0, 0, 7, 0, 8, 0));
  EXPECT_THAT(values_of(args.v_cache), ElementsAre(1, 2, 30, 4, 60, 6));
  EXPECT_THAT(values_of(args.out), ElementsAre(11, 32));
}

// In e4m3, 0x38 is 1, 0x3e is 1.75, 0x40 is 2, 0x67 is 60, 0x7e is 448, the largest, and 0x7f is NaN.
TEST_F(Kvcache, QuantisesWhatItAppendsToAnFp8Cache) {
  std::array<uint8_t, 6> keys{}, values{0x38, 0x40, 0x7f, 0x40, 0x7f, 0x7f};
  args.k_cache.data = keys.data();
  args.v_cache.data = values.data();
  args.k_cache.dtype = args.v_cache.dtype = HARKEN_FLOAT8_E4M3;
  args.k_descale = memory.floats({1}, {4});
  args.v_descale = memory.floats({2, 1}, {0.5, 0.125});
  run();
  EXPECT_THAT(keys, ElementsAre(0, 0, 0x3e, 0, 0x40, 0));
  EXPECT_THAT(values, ElementsAre(0x38, 0x40, 0x67, 0x40, 0x7e, 0x7f));
  EXPECT_THAT(values_of(args.out), ElementsAre((1 + 2 + 60) * 0.5 / 3, (2 + 448) * 0.125 / 2));
}

TEST_F(Kvcache, RowsAndLeftPads) {
  args.cache_batch_idx = memory.longs({2}, {1, 0});
  args.cache_leftpad = memory.ints({2}, {1, 1});
  run();
  EXPECT_THAT(values_of(args.v_cache), ElementsAre(1, 60, 3, 4, 5, 30));
  EXPECT_THAT(values_of(args.out), ElementsAre(17.5, 60));
}

TEST_F(Kvcache, PagesAndAPaddingRequest) {
  args.cache_seqlens = memory.ints({2}, {-1, 3});
  args.block_table = memory.ints({2, 2}, {-1, -1, 1, 0});
  run();
  EXPECT_THAT(values_of(args.v_cache), ElementsAre(60, 2, 3, 4, 5, 6));
  EXPECT_THAT(values_of(args.out), ElementsAre(0, 18.75));
}

TEST_F(Kvcache, OneLengthOrNone) {
  args.k = args.v = args.cache_seqlens = {};
  run();
  EXPECT_THAT(values_of(args.out), ElementsAre(2, 5));
  args.has_cache_seqlen = 1;
  args.cache_seqlen = 2;
  run();
  EXPECT_THAT(values_of(args.out), ElementsAre(1.5, 4.5));
  args.cache_seqlens = memory.ints({2}, {2, 2});
  EXPECT_THAT([&] { run(); }, testing::ThrowsMessage<InvalidArgument>(HasSubstr("are both given")));
}

// The query turns with the new key, so their product stays 1. Had it not turned, the product would be -3 or -2.
TEST_F(Kvcache, TurnsHalves) {
  use_rotation();
  run();
  EXPECT_THAT(values_of(args.k_cache), ElementsAre(0, 0, 0, 0, 0, -3, -2, 1, -4, 5));
  EXPECT_THAT(values_of(args.lse), ElementsAre(FloatEq(std::log(1 + std::exp(1.0F)))));
  EXPECT_THAT(values_of(args.q), ElementsAre(1, 0, 0, 0, 0));
}

TEST_F(Kvcache, TurnsInterleavedPairsInTheCallersWorkspace) {
  use_rotation();
  args.rotary_interleaved = 1;
  const Tensor workspace = memory.filled({6}, 9);
  context.workspace = workspace.data;
  context.workspace_bytes = kvcache_workspace(args, options, context);
  EXPECT_EQ(context.workspace_bytes, 5 * sizeof(float));
  EXPECT_EQ(kvcache_provider(args, options, context), "reference");
  run();
  EXPECT_THAT(values_of(args.k_cache), ElementsAre(0, 0, 0, 0, 0, -2, 1, -3, -4, 5));
  EXPECT_THAT(values_of(workspace), ElementsAre(0, 1, 0, 0, 0, 9));
  EXPECT_THAT(values_of(args.lse), ElementsAre(FloatEq(std::log(1 + std::exp(1.0F)))));
}

TEST_F(Kvcache, ALaterRequestsBadValueStopsAnEarlierOnesAppend) {
  args.cache_seqlens = memory.ints({2}, {0, 3});
  expect_refusal("cache_seqlens[1] is 3; expected at most 2, as k_cache holds 3 keys for each sequence");
  args.cache_seqlens = memory.ints({2}, {0, 1});
  args.cache_leftpad = memory.ints({2}, {0, 2});
  expect_refusal("cache_leftpad[1] is 2; expected 0 to 1");
  args.cache_batch_idx = memory.ints({2}, {0, 2});
  expect_refusal("cache_batch_idx[1] is 2; expected one of k_cache's 2 rows");
}

TEST_F(Kvcache, ANewKeyNeedsItsPageEvenIfNoQuerySeesIt) {
  args.k = args.v = memory.filled({2, 2, 1, 1}, 1);
  args.cache_seqlens = memory.ints({2}, {2, -1});
  args.block_table = memory.ints({2, 2}, {9, 0, -1, -1});
  options.has_window = 1;
  expect_refusal("block_table[0, 0] is 9; expected one of k_cache's 2 pages");
}

TEST(Rotary, EachColumnKnowsItsPair) {
  Rotary rotary;
  rotary.pairs = 3;
  EXPECT_THAT(rotary.member(2), testing::FieldsAre(2, 5, false));
  EXPECT_THAT(rotary.member(3), testing::FieldsAre(0, 0, true));
  rotary.interleaved = true;
  EXPECT_THAT(rotary.member(2), testing::FieldsAre(1, 3, false));
  EXPECT_THAT(rotary.member(5), testing::FieldsAre(2, 4, true));
}

TEST(Scatter, WritesSlotsAndSkipsNegativeOnesAndPadding) {
  Call memory;
  Context context;
  context.provider = "reference";
  ScatterArgs args;
  args.key = memory.floats({4, 1, 1}, {1, 2, 3, 4});
  args.value = memory.floats({3, 1, 2}, {10, 11, 20, 21, 30, 31});
  args.key_cache = memory.filled({2, 2, 1, 1}, 0);
  args.value_cache = memory.filled({2, 2, 1, 2}, 0);
  args.slot_mapping = memory.longs({3}, {3, -1, 4});
  EXPECT_THAT([&] { scatter(args, context); },
              testing::ThrowsMessage<InvalidArgument>(HasSubstr("slot_mapping[2] is 4; expected one of")));
  EXPECT_THAT(values_of(args.key_cache), Each(0));

  args.slot_mapping = memory.longs({3}, {3, -1, 0});
  scatter(args, context);
  EXPECT_THAT(values_of(args.key_cache), ElementsAre(3, 0, 0, 1));
  EXPECT_THAT(values_of(args.value_cache), ElementsAre(30, 31, 0, 0, 0, 0, 10, 11));
}

TEST(Merge, WeighsEachSideByItsDenominator) {
  Call memory;
  Context context;
  context.provider = "reference";
  MergeArgs args;
  args.out_a = memory.floats({3, 1, 1}, {4, kNan, kNan});
  args.lse_a = memory.floats({1, 3}, {0, -kInfinity, -kInfinity});
  args.out_b = memory.floats({3, 1, 1}, {8, 5, kInfinity});
  args.lse_b = memory.floats({1, 3}, {std::log(3.0F), -700, -kInfinity});
  args.out = memory.filled({3, 1, 1}, kNan);
  EXPECT_THAT([&] { merge(args, context); }, testing::ThrowsMessage<InvalidArgument>("lse is missing"));

  args.lse = memory.filled({1, 3}, kNan);
  EXPECT_EQ(merge_provider(args, context), "reference");
  merge(args, context);
  EXPECT_THAT(values_of(args.out), ElementsAre(FloatEq(7), 5, 0));
  EXPECT_THAT(values_of(args.lse), ElementsAre(FloatEq(std::log(4.0F)), -700, -kInfinity));
}

}  // namespace
}  // namespace harken::test
