// What a remainder restores, and what the C interface asks of one.
#include "core/remainder.hpp"

#include <gmock/gmock.h>

#include <array>
#include <bit>
#include <cmath>
#include <random>

#include "harken/harken.hpp"
#include "providers/reference/floats.hpp"

namespace harken {
namespace {

float rounded(float value, harken_dtype dtype) {
  uint16_t bits = 0;
  reference::store(&bits, dtype, 0, value);
  return static_cast<float>(reference::load(&bits, dtype, 0));
}

float restored(float element, uint32_t remainder, harken_dtype dtype) {
  return std::bit_cast<float>(with_remainder(std::bit_cast<uint32_t>(element), remainder, remainder_window(dtype)));
}

float round_trip(float value, harken_dtype dtype) {
  const uint32_t remainder = remainder_on_top(std::bit_cast<uint32_t>(value), remainder_window(dtype)) >> 24;
  return restored(rounded(value, dtype), remainder, dtype);
}

TEST(Remainder, KeepsSevenMoreBitsAndZeroChangesNothing) {
  std::mt19937 random(0);
  for (const auto& [dtype, bits] : {std::pair{HARKEN_BFLOAT16, 8}, {HARKEN_FLOAT16, 11}}) {
    for (int trial = 0; trial < 20'000; ++trial) {
      // Every other one has few bits, so that ties and the ends of binades come up.
      const auto mask = trial % 2 == 0 ? ~0U : ~0U << (23 - bits);
      const float drawn = std::uniform_real_distribution<float>(0.5F, 4)(random) * (trial % 3 == 0 ? -1.0F : 1.0F);
      const auto value = std::bit_cast<float>(std::bit_cast<uint32_t>(drawn) & mask);
      ASSERT_LE(std::abs(round_trip(value, dtype) / value - 1), std::ldexp(1.0F, -bits - 7)) << value;
      ASSERT_EQ(restored(rounded(value, dtype), 0, dtype), rounded(value, dtype)) << value;
    }
  }
}

TEST(Remainder, LeavesElementsThatAreNotNormalAlone) {
  for (const float element : {0.0F, -0.0F, 0x1p-20F, INFINITY, -INFINITY}) {
    for (uint32_t remainder = 0; remainder < 256; ++remainder) {
      ASSERT_EQ(restored(element, remainder, HARKEN_FLOAT16), element);
    }
  }
}

struct TwoKeys : testing::Test {
  TwoKeys() {
    args.q = Tensor(zeros.data(), HARKEN_BFLOAT16, {1, 1, 1, 2});
    args.k = Tensor(zeros.data(), HARKEN_BFLOAT16, {1, 2, 1, 2});
    args.v = Tensor(values.data(), HARKEN_BFLOAT16, {1, 2, 1, 2});
    args.out = Tensor(out.data(), HARKEN_BFLOAT16, {1, 1, 1, 2});
    args.out_remainder = Tensor(bytes.data(), HARKEN_UINT8, {1, 1, 1, 2});
  }

  void expect_refusal(const harken_tensor& remainder, const char* message) {
    args.out_remainder = remainder;
    EXPECT_THAT([&] { forward(args); }, testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(message)));
  }

  std::array<uint16_t, 4> zeros{}, values{0x3f80, 0x3f80, 0x3f81, 0x3f80};  // 1, 1, 1 + 2^-7, 1.
  alignas(8) std::array<uint16_t, 2> out{};
  alignas(8) std::array<uint8_t, 8> bytes{};
  ForwardArgs args;
};

TEST_F(TwoKeys, TheForwardPassWritesWhatRoundingDrops) {
  forward(args);
  EXPECT_THAT(out, testing::Each(0x3f80));
  EXPECT_EQ(restored(1, bytes[0], HARKEN_BFLOAT16), 1 + 0x1p-8F);
  EXPECT_EQ(restored(1, bytes[1], HARKEN_BFLOAT16), 1);
}

TEST_F(TwoKeys, AWrongRemainderIsRefused) {
  const Tensor right(bytes.data(), HARKEN_UINT8, {1, 1, 1, 2});
  expect_refusal(Tensor(bytes.data(), HARKEN_INT32, {1, 1, 1, 2}), "out_remainder has dtype int32; expected uint8");
  expect_refusal(Tensor(bytes.data(), HARKEN_UINT8, {1, 1, 1, 3}), "expected [1, 1, 1, 2]");
  expect_refusal(right.with_strides({0, 0, 0, 2}), "has stride 2 along axis 3; expected 1");
  expect_refusal(Tensor(&bytes[1], HARKEN_UINT8, {1, 1, 1, 2}), "expected a multiple of 8");
  expect_refusal(Tensor(out.data(), HARKEN_UINT8, {1, 1, 1, 2}), "out overlaps out_remainder");
}

}  // namespace
}  // namespace harken
