// The overlap of strided tensors, against marking their bytes one by one.
#include "core/overlap.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "harken/harken.hpp"

namespace harken {
namespace {

constexpr int kMiddle = 2048;
using Counts = std::array<int, size_t{2} * kMiddle>;
alignas(8) std::array<char, size_t{2} * kMiddle> memory;

harken_tensor random_tensor(std::mt19937& random) {
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  harken_tensor tensor{};
  tensor.dtype = std::array{HARKEN_UINT8, HARKEN_FLOAT16, HARKEN_FLOAT32, HARKEN_INT64}[between(0, 3)];
  tensor.data = &memory[kMiddle + between(-10, 10) * Argument(tensor, "").element_bytes()];
  tensor.rank = between(1, HARKEN_MAX_RANK);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = between(1, 4);
    tensor.strides[axis] = between(-18, 18);
  }
  return tensor;
}

// How many of its elements hold each byte of `memory`.
Counts count_holders(const Argument& tensor) {
  Counts counts{};
  int64_t elements = 1;
  for (const int64_t size : tensor.shape()) elements *= size;
  for (int64_t element = 0; element < elements; ++element) {
    int64_t byte = static_cast<char*>(tensor.data()) - memory.data(), rest = element;
    for (int axis = 0; axis < tensor.rank(); rest /= tensor.size(axis++)) {
      byte += rest % tensor.size(axis) * tensor.stride(axis) * tensor.element_bytes();
    }
    for (int within = 0; within < tensor.element_bytes(); ++within) ++counts.at(byte + within);
  }
  return counts;
}

TEST(Overlap, IsExactForAnyStrides) {
  std::mt19937 random(0);
  int apart_in_one_span = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const harken_tensor tensors[] = {random_tensor(random), random_tensor(random)};
    const Argument a(tensors[0], "a"), b(tensors[1], "b");
    const Counts of_a = count_holders(a), of_b = count_holders(b);
    const bool apart = std::ranges::equal(of_a, of_b, [](int one, int other) { return one == 0 || other == 0; });
    ASSERT_EQ(overlap(a, b), !apart) << "trial " << trial;
    ASSERT_EQ(overlaps_itself(a), std::ranges::max(of_a) > 1) << "trial " << trial;
    apart_in_one_span += apart && ByteSpan(a).meets(ByteSpan(b)) ? 1 : 0;
  }
  EXPECT_GT(apart_in_one_span, 200);
}

// Giving up would say yes.
TEST(Overlap, TellsLargeInterleavedSlicesApart) {
  const Tensor keys =
      Tensor(memory.data(), HARKEN_BFLOAT16, {1 << 24, 256, 8, 128}).with_strides({1 << 19, 2048, 256, 1});
  Tensor values = keys;
  values.data = &memory[256];
  EXPECT_FALSE(overlap({keys, "keys"}, {values, "values"}));
  values.data = &memory[254];
  EXPECT_TRUE(overlap({keys, "keys"}, {values, "values"}));

  const Tensor even = Tensor(memory.data(), HARKEN_BFLOAT16, {1 << 30, 128}).with_strides({512, 1});
  const Tensor odd = Tensor(&memory[256], HARKEN_BFLOAT16, {1 << 29, 128}).with_strides({768, 1});
  EXPECT_FALSE(overlap({even, "even"}, {odd, "odd"}));
}

}  // namespace
}  // namespace harken
