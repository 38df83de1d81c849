// The online softmax. Hidden keys and empty tiles or chunks change no bit of a row, except the sign of a zero.
#pragma once

#include <cstdint>
#include <cstring>

#include "providers/cpu/product.hpp"
#include "providers/cpu/tiles.hpp"
#include "providers/cpu/work.hpp"

namespace harken::cpu::HARKEN_ISA {

// A view of partial_floats() floats. Scores stay in natural units: times log2(e) they might overflow.
struct Partial {
  Matrix out;
  float* largest;
  float* sum;
  int32_t rows;

  Partial(float* memory, int32_t rows, int32_t columns)
      : out{memory, padded_columns(columns)}, largest(out.row(rows)), sum(largest + padded_columns(rows)), rows(rows) {}

  // The largest score starts finite, so that no row ever takes -inf from -inf.
  void clear() const {
    std::memset(out.data, 0, (sum + padded_columns(rows) - out.data) * sizeof(float));
    for (int32_t row = 0; row < rows; row += kLanes) store(largest + row, splat(-kLargestFloat));
  }

  // A row by itself takes out.stride + 2 floats.
  void save(int32_t row, float* to) const {
    for (int64_t column = 0; column < out.stride; column += kLanes) store(to + column, load(out.row(row) + column));
    to[out.stride] = largest[row];
    to[out.stride + 1] = sum[row];
  }

  void restore(int32_t row, const float* from) const {
    for (int64_t column = 0; column < out.stride; column += kLanes) store(out.row(row) + column, load(from + column));
    largest[row] = from[out.stride];
    sum[row] = from[out.stride + 1];
  }

  void combine(const Partial& later) const {
    for (int32_t first = 0; first < rows; first += kLanes) {
      const Floats both = maximum(load(largest + first), load(later.largest + first));
      const Floats mine = exponential(load(largest + first) - both);
      const Floats theirs = exponential(load(later.largest + first) - both);
      store(largest + first, both);
      store(sum + first, multiply_add(load(sum + first), mine, load(later.sum + first) * theirs));
      for (int lane = 0; lane < smaller(rows - first, kLanes); ++lane) {
        float* to = out.row(first + lane);
        const float* from = later.out.row(first + lane);
        const Floats my_factor = splat(mine[lane]), their_factor = splat(theirs[lane]);
        for (int64_t column = 0; column < out.stride; column += kLanes) {
          store(to + column, multiply_add(load(to + column), my_factor, load(from + column) * their_factor));
        }
      }
    }
  }
};

// Which of the keys from `first` on are among `keys`.
inline auto lanes_within(Range keys, int32_t first) {
  const Floats lanes = static_cast<float>(first) + lane_numbers();
  return (lanes >= static_cast<float>(keys.begin)) & (lanes < static_cast<float>(keys.end));
}

// One row of a tile's scores. Only the whole panels of `span` hold any.
struct ScoreRow {
  float* scores;
  Range span;

  void cap(float softcap) const {
    for (int32_t key = span.begin; key < span.end; key += kLanes) {
      store(scores + key, softcap * hyperbolic_tangent(load(scores + key) / softcap));
    }
  }

  void add_alibi(float slope, const TileKeys& tile, int32_t position) const {
    for (int32_t key = span.begin; key < span.end; key += kLanes) {
      const Floats distance = absolute(tile.distances_from(position, key));
      store(scores + key, multiply_add(distance, splat(-slope), load(scores + key)));
    }
  }

  // By selection, as a hidden score may be NaN.
  void hide_all_but(Range visible) const {
    const auto mask = [&](int32_t key) {
      store(scores + key, lanes_within(visible, key) ? load(scores + key) : splat(-kInfinity));
    };
    for (int32_t key = span.begin; key < smaller(visible.begin, span.end); key += kLanes) mask(key);
    if (visible.end >= span.end) return;
    for (int32_t key = larger(round_down(visible.end, kLanes), span.begin); key < span.end; key += kLanes) mask(key);
  }

  // The same by the keys that a tile of blocks names.
  void hide_all_but(Range visible, const int32_t* named) const {
    for (int32_t key = span.begin; key < span.end; key += kLanes) {
      const auto keys = load<Vector<int32_t, kLanes>>(named + key);
      const auto are_visible = (keys >= visible.begin) & (keys < visible.end);
      store(scores + key, are_visible ? load(scores + key) : splat(-kInfinity));
    }
  }

  // Passes over NaN, which reaches the result through its weight.
  float largest(float so_far) const {
    Pair top{splat(so_far), splat(so_far)};
    for (int32_t key = span.begin; key < span.end; key += kPanel) {
      top = {maximum(load(scores + key), top.low), maximum(load(scores + key + kLanes), top.high)};
    }
    return largest_lane(maximum(top.low, top.high));
  }

  // Turns the scores into weights, and returns their sum.
  float exponentiate(float largest) const {
    Floats sum{};
    for (int32_t key = span.begin; key < span.end; key += kPanel) {
      const Pair weights{exponential(load(scores + key) - largest), exponential(load(scores + key + kLanes) - largest)};
      store_pair(scores + key, weights);
      sum += weights.low + weights.high;
    }
    return sum_of_lanes(sum);
  }

  // Zeroes what dropout drops.
  void drop(RowMask mask, const TileKeys& tile) const {
    for (int32_t key = span.begin; key < span.end; key += kLanes) {
      store(scores + key, mask.keeps(tile.numbers(key)) ? load(scores + key) : Floats{});
    }
  }

  // Turns the weights, times `scale`, into the left operands of P·V.
  template <typename Type>
  void to_operands(float scale) const {
    if (Type::kStepTerms == 1 && scale == 1) return;
    for (int32_t key = span.begin; key < span.end; key += kPanel) {
      const Pair weights{load(scores + key) * scale, load(scores + key + kLanes) * scale};
      if constexpr (Type::kStepTerms == 2) {
        store(scores + key / 2, Type::pair_up(weights.low, weights.high));
      } else {
        store_pair(scores + key, weights);
      }
    }
  }
};

}  // namespace harken::cpu::HARKEN_ISA
