// The reference against cases small enough to work out on paper.
#include <bit>
#include <numbers>

#include "calls.hpp"
#include "providers/reference/floats.hpp"

namespace harken::test {
namespace {

using reference::BFloat16;
using reference::Float16;

constexpr float kLn2 = std::numbers::ln2_v<float>;

float ln(double x) { return static_cast<float>(std::log(x)); }

// One sequence and one head of size 1, so that a score is q * k.
Call scalars(const std::vector<float>& q, const std::vector<float>& k, const std::vector<float>& v) {
  Call call;
  call.context.provider = "reference";
  call.args.q = call.floats({1, std::ssize(q), 1, 1}, q);
  call.args.k = call.floats({1, std::ssize(k), 1, 1}, k);
  call.args.v = call.floats({1, std::ssize(v), 1, 1}, v);
  call.add_outputs();
  return call;
}

// Every score is 0, so each row's output is the mean of the values it sees.
Call packed_means(int64_t queries, const std::vector<float>& v) {
  Call call;
  call.context.provider = "reference";
  call.args.q = call.filled({queries, 1, 1}, 0);
  call.args.k = call.args.v = call.floats({std::ssize(v), 1, 1}, v);
  call.add_outputs();
  return call;
}

void expect_result(const Call& call, const std::vector<float>& out, const std::vector<float>& lse) {
  call.run();
  EXPECT_THAT(call.out(), testing::Pointwise(testing::FloatEq(), out));
  EXPECT_THAT(call.lse(), testing::Pointwise(testing::FloatEq(), lse));
}

TEST(Reference, WeighsValuesBySoftmax) { expect_result(scalars({1}, {0, ln(3)}, {4, 8}), {7}, {ln(4)}); }

TEST(Reference, DefaultScaleUsesTheKeysHeadSize) {
  Call call = scalars({}, {}, {});
  call.args.q = call.floats({1, 1, 1, 4}, {1, 1, 0, 0});
  call.args.k = call.floats({1, 2, 1, 4}, {0, 0, 5, 5, ln(3), ln(3), 5, 5});
  call.args.v = call.floats({1, 2, 1, 2}, {4, 0, 8, 4});
  call.add_outputs();
  expect_result(call, {7, 3}, {ln(4)});
}

TEST(Reference, ZeroAndNegativeScalesAreOrdinary) {
  Call call = scalars({1}, {0, ln(3)}, {4, 8});
  call.set_scale(0);
  expect_result(call, {6}, {kLn2});
  call.set_scale(-1);
  expect_result(call, {5}, {ln(4.0 / 3)});
}

TEST(Reference, SoftcapSquashesScores) {
  Call call = scalars({1}, {0, 2 * kLn2}, {0, 1});  // tanh(ln 2) = 3/5
  call.options.softcap = 2;
  expect_result(call, {1 / (1 + std::exp(-1.2F))}, {ln(1 + std::exp(1.2))});
}

TEST(Reference, AlibiCountsDistanceFromTheBottomRightDiagonal) {
  Call call = scalars({0, 0}, {0, 0, 0}, {7, 14, 28});  // Weights 1/2, 1, 1/2, then 1/4, 1/2, 1.
  call.options.alibi_slopes = call.floats({1}, {kLn2});
  expect_result(call, {15.75, 21}, {kLn2, ln(1.75)});
}

TEST(Reference, AlibiComesAfterSoftcapAndMayDifferBySequence) {
  Call call = packed_means(2, {3, 6, 3, 6});
  call.args.cu_seqlens_q = call.ints({3}, {0, 1, 2});
  call.args.cu_seqlens_k = call.ints({3}, {0, 2, 4});
  call.options.softcap = 0.1F;
  call.options.alibi_slopes = call.floats({2, 1}, {0, kLn2});
  expect_result(call, {4.5, 5}, {kLn2, ln(1.5)});
}

TEST(Reference, SinkJoinsOnlyTheDenominator) {
  Call call = scalars({0, 0}, {0}, {8});
  call.options.causal = 1;
  call.options.learnable_sink = call.floats({1}, {ln(3)});
  expect_result(call, {0, 2}, {ln(3), ln(4)});
}

TEST(Reference, CausalAlignsBottomRight) {
  Call wide = scalars({0, 0}, {0, 0, 0}, {2, 4, 9});
  wide.options.causal = 1;
  expect_result(wide, {3, 5}, {kLn2, ln(3)});
  Call tall = scalars({0, 0, 0}, {0, 0}, {2, 4});
  tall.options.causal = 1;
  expect_result(tall, {0, 2, 3}, {-kInfinity, 0, kLn2});
}

TEST(Reference, WindowBoundsAreInclusive) {
  Call call = scalars({0, 0, 0}, {0, 0, 0}, {2, 4, 12});
  call.set_window(1, 0);
  expect_result(call, {2, 3, 8}, {0, kLn2, kLn2});
  call.set_window(0, 1);
  expect_result(call, {3, 8, 12}, {kLn2, kLn2, 0});
  call.set_window(-7, int64_t{1} << 40);
  expect_result(call, {6, 6, 6}, {ln(3), ln(3), ln(3)});
  call.options.causal = 1;
  expect_result(call, {2, 3, 6}, {0, kLn2, ln(3)});
}

TEST(Reference, NeighbouringQueryHeadsShareAKvHead) {
  Call call = scalars({}, {}, {});
  call.args.q = call.floats({1, 1, 4, 1}, {1, 2, 3, 4});
  call.args.k = call.floats({1, 1, 2, 1}, {1, 10});
  call.args.v = call.floats({1, 1, 2, 1}, {5, 7});
  call.add_outputs();
  expect_result(call, {5, 5, 7, 7}, {1, 2, 30, 40});
}

TEST(Reference, HugeScoresStayFinite) {
  expect_result(scalars({1e15F, -1e15F}, {1e15F, 2e15F}, {4, 8}), {8, 4}, {2e30F, -1e30F});
}

TEST(Reference, NanAmongItsOwnKeysIsNotHidden) {
  const Call call = scalars({1}, {kNan}, {1});
  call.run();
  EXPECT_THAT(call.out(), testing::ElementsAre(testing::IsNan()));
}

TEST(Reference, NoKeysGiveZeros) { expect_result(scalars({1}, {}, {}), {0}, {-kInfinity}); }

TEST(Reference, PackedSequencesSkipGapsAndClearPadding) {
  Call call = packed_means(5, {2, 4, kNan, kNan, 9, kNan});
  call.args.cu_seqlens_q = call.longs({5}, {1, 2, 2, 3, 4});
  call.args.cu_seqlens_k = call.ints({5}, {0, 3, 4, 5, 5});
  call.args.seqused_k = call.ints({4}, {2, 1, 1, 0});
  expect_result(call, {0, 3, 9, 0, 0}, {-kInfinity, kLn2, 0, -kInfinity, -kInfinity});
}

TEST(Reference, KeysAndValuesFollowTheirOwnTables) {
  Call call = packed_means(1, {});
  call.args.q = call.filled({1, 1, 1}, 1);
  call.args.k = call.floats({2, 2, 1, 1}, {ln(2), kNan, 0, 0});
  call.args.v = call.floats({3, 2, 1, 1}, {4, 8, kNan, kNan, 16, kNan});
  call.args.cu_seqlens_q = call.ints({2}, {0, 1});
  call.args.seqused_k = call.ints({1}, {3});
  call.args.block_table = call.ints({1, 3}, {1, 0, 99});
  call.args.v_block_table = call.longs({1, 3}, {0, 2, -1});
  expect_result(call, {11}, {ln(4)});
}

TEST(Reference, KeysLeftOfEveryWindowAreNotRead) {
  Call call = packed_means(1, {});
  call.args.k = call.args.v = call.floats({2, 2, 1, 1}, {kNan, 2, 4, kNan});
  call.args.cu_seqlens_q = call.ints({2}, {0, 1});
  call.args.cu_seqlens_k = call.ints({2}, {0, 5});
  call.args.block_table = call.ints({1, 3}, {INT32_MAX, 0, 1});
  call.set_window(1, 0);
  expect_result(call, {3}, {kLn2});
}

TEST(Reference, HonoursEveryStrideAndWritesNothingBetween) {
  Call call = scalars({}, {}, {});
  const float one = 1;
  const std::vector<float> keys{ln(3), 0};
  std::vector<float> out(5, -1);
  std::vector<float> lse(3, -1);
  call.args.q = Tensor(&one, HARKEN_FLOAT32, {1, 2, 1, 1}).with_strides({0, 0, 0, 0});
  call.args.k = Tensor(&keys[1], HARKEN_FLOAT32, {1, 2, 1, 1}).with_strides({0, -1, 0, 0});
  call.args.v = call.floats({1, 2, 1, 2}, {4, 8, 0, 4}).with_strides({0, 1, 0, 2});
  call.args.out = Tensor(out.data(), HARKEN_FLOAT32, {1, 2, 1, 2}).with_strides({0, 1, 0, 3});
  call.args.lse = Tensor(lse.data(), HARKEN_FLOAT32, {1, 1, 2}).with_strides({0, 0, 2});
  call.run();
  EXPECT_THAT(out, testing::Pointwise(testing::FloatEq(), {7.F, 7.F, -1.F, 3.F, 3.F}));
  EXPECT_THAT(lse, testing::Pointwise(testing::FloatEq(), {ln(4), -1.F, ln(4)}));
}

TEST(Reference, ReadsAndWritesSixteenBitTypesWithoutLse) {
  const auto mean = [](harken_dtype dtype, std::vector<uint16_t> values) {
    const uint16_t zero = 0;
    uint16_t out = 0;
    ForwardArgs args;
    args.q = Tensor(&zero, dtype, {1, 1, 1, 1});
    args.k = args.v = Tensor(values.data(), dtype, {1, 2, 1, 1});
    args.out = Tensor(&out, dtype, {1, 1, 1, 1});
    forward(args);
    return out;
  };
  EXPECT_EQ(mean(HARKEN_FLOAT16, {0x3C00, 0x4000}), 0x3E00);  // 1 and 2 give 1.5.
  EXPECT_EQ(mean(HARKEN_BFLOAT16, {0x3F80, 0x4000}), 0x3FC0);
}

TEST(ShortFloat, DecodesKnownValues) {
  EXPECT_EQ(Float16::decode(0x0001), 0x1p-24);
  EXPECT_EQ(Float16::decode(0x0400), 0x1p-14);
  EXPECT_EQ(Float16::decode(0xFBFF), -65504);
  EXPECT_EQ(Float16::decode(0x7C00), kInfinity);
  EXPECT_TRUE(std::isnan(Float16::decode(Float16::encode(kNan))));
  for (uint32_t bits = 0; bits <= UINT16_MAX; ++bits) {
    ASSERT_THAT(BFloat16::decode(bits), testing::NanSensitiveDoubleEq(std::bit_cast<float>(bits << 16)));
  }
}

template <typename Format>
void expect_nearest_even_everywhere() {
  for (int bits = 0; bits + 1 < Format::kPastFinite; ++bits) {
    const double middle = (Format::decode(bits) + Format::decode(bits + 1)) / 2;
    ASSERT_EQ(Format::encode(-Format::decode(bits)), bits | 0x8000);
    ASSERT_EQ(Format::encode(std::nextafter(middle, 0)), bits);
    ASSERT_EQ(Format::encode(middle), bits + bits % 2);
    ASSERT_EQ(Format::encode(std::nextafter(middle, 2 * middle)), bits + 1);
  }
  EXPECT_EQ(Format::encode(1e300), Format::kPastFinite);
}

TEST(ShortFloat, RoundsOnceToNearestEven) {
  expect_nearest_even_everywhere<Float16>();
  expect_nearest_even_everywhere<BFloat16>();
  EXPECT_EQ(Float16::encode(65519.9), 0x7BFF);
  EXPECT_EQ(Float16::encode(65520), 0x7C00);
}

}  // namespace
}  // namespace harken::test
