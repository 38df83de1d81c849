// The register block under every matrix product. Every sum takes its terms one by one in ascending order, so its bits
// do not depend on the block's height.
#pragma once

#include <cstdint>

#include "providers/cpu/vectors.hpp"

namespace harken::cpu::HARKEN_ISA {

// A block's width: keys in Q·Kᵀ, columns in P·V. A packed panel has that many floats for each step of the sum.
inline constexpr int kPanel = 2 * kLanes;
inline constexpr int kUnrolledSteps = 4;

struct Pair {
  Floats low;
  Floats high;
};

inline Pair load_pair(const float* from) { return {load(from), load(from + kLanes)}; }

inline void store_pair(float* to, Pair pair) {
  store(to, pair.low);
  store(to + kLanes, pair.high);
}

// Some rows of a matrix of floats.
struct Matrix {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index * stride; }
  Matrix from(int64_t first_row, int64_t first_column = 0) const { return {row(first_row) + first_column, stride}; }
};

// A matrix that is stored column by column.
struct Transposed {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index; }
  Transposed from(int64_t first_row, int64_t first_column) const {
    return {row(first_row) + first_column * stride, stride};
  }
};

template <typename Type, int kRows>
struct Block {
  Pair sums[kRows] = {};

  template <typename Body>
  [[gnu::always_inline]] void for_each_row(Body body) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) body(row, sums[row]);
  }

  // Adds left[row][step] * right(step) over the steps.
  template <typename Left, typename Right, typename Meanwhile>
  [[gnu::always_inline]] void accumulate(Left left, int64_t steps, Right right, Meanwhile meanwhile) {
    int64_t step = 0;
    for (; step + kUnrolledSteps <= steps; step += kUnrolledSteps) add_steps(left, step, right, meanwhile);
    for (; step < steps; ++step) add(left.from(0, step), right(step));
  }

  // Adds kUnrolledSteps of them, and tells `meanwhile` how many bytes of Type their right operands stand for.
  template <typename Left, typename Right, typename Meanwhile>
  [[gnu::always_inline]] void add_steps(Left left, int64_t first, Right right, Meanwhile meanwhile) {
#pragma GCC unroll 4
    for (int next = 0; next < kUnrolledSteps; ++next) add(left.from(0, first + next), right(first + next));
    meanwhile(int64_t{kUnrolledSteps} * Type::kStepTerms * kPanel * sizeof(typename Type::Bits));
  }

  template <typename Left>
  [[gnu::always_inline]] void add(Left left, Pair right) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(*left.row(row));
      Type::add(sums[row].low, factor, right.low);
      Type::add(sums[row].high, factor, right.high);
    }
  }
};

// Calls body<kRows>() with a count of 1 to kBlockRows as a constant.
template <int kRows = kBlockRows, typename Body>
[[gnu::always_inline]] inline void with_rows(int rows, Body body) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return with_rows<kRows - 1>(rows, body);
  }
  body.template operator()<kRows>();
}

struct Idle {
  void operator()(int64_t /*bytes*/) const {}
};

inline auto packed_panel(const float* panel) {
  return [panel](int64_t step) { return load_pair(panel + step * kPanel); };
}

// scores = scale · queries · panel.
template <typename Type, int kRows, typename Meanwhile>
[[gnu::noinline]] void score_block(Matrix queries, const float* panel, int steps, float scale, Matrix scores,
                                   Meanwhile meanwhile) {
  Block<Type, kRows> block;
  block.accumulate(queries, steps, packed_panel(panel), meanwhile);
  block.for_each_row([=](int row, Pair sum) { store_pair(scores.row(row), {sum.low * scale, sum.high * scale}); });
}

// out = out · factor + sum. A tile's sum starts from zero, which keeps the rounding error of long rows small.
inline void rescale_and_add(float* out, float factor, Pair sum) {
  const Pair old = load_pair(out);
  store_pair(out, {multiply_add(old.low, splat(factor), sum.low), multiply_add(old.high, splat(factor), sum.high)});
}

// out = out · factors + weights · panel.
template <typename Type, int kRows>
[[gnu::noinline]] void value_block(Matrix weights, const float* panel, int steps, const float* factors, Matrix out) {
  Block<Type, kRows> block;
  block.accumulate(weights, steps, packed_panel(panel), Idle{});
  block.for_each_row([=](int row, Pair sum) { rescale_and_add(out.row(row), factors[row], sum); });
}

// out += left · panel.
template <typename Type, int kRows, typename Left>
[[gnu::noinline]] void add_block(Left left, const float* panel, int steps, Matrix out) {
  Block<Type, kRows> block;
  block.accumulate(left, steps, packed_panel(panel), Idle{});
  block.for_each_row([=](int row, Pair sum) {
    const Pair old = load_pair(out.row(row));
    store_pair(out.row(row), {old.low + sum.low, old.high + sum.high});
  });
}

}  // namespace harken::cpu::HARKEN_ISA
