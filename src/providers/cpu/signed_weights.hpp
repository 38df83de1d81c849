// s_dmask, which is for looking at a mask and so is computed plainly, one row at a time.
#pragma once

#include <cstdint>

#include "providers/cpu/key_walk.hpp"

namespace harken::cpu::HARKEN_ISA {

// For a unit of one row. Leaves the places of hidden keys as they are. `Type` is that of K.
template <typename Type>
void write_signed_weights(const Problem& problem, const Dropout& dropout, const Unit& unit) {
  QueryRow row{};
  describe_rows(problem, dropout, unit, &row);
  KeyWalk walk(problem, unit);
  if (walk.start(&row).empty()) return;
  float query[kMostScoreTerms];
  with_any_type(problem.q_dtype(),
                [&]<typename Query>(Query) { load_query<Query>(problem, unit.sequence, row, query); });
  const auto add_products = [&](const float* left, const Rows& pool, const Indices& table, const TileKeys& tile,
                                Range keys, float* sums) {
    TileRows<Type> right(pool, table, unit, 1);
    right.locate(tile, keys);
    for (int32_t key = keys.begin; key < keys.end; ++key) {
      const RowView<Type> view(const_cast<std::byte*>(right.rows()[key]), 0, pool.column_stride, pool.columns);
      Floats sum{};
      for (int32_t column = 0; column < pool.columns; column += kLanes) sum += load(left + column) * view.read(column);
      sums[key] += row.scale * sum_of_lanes(sum);
    }
  };
  const auto for_each_tile = [&](auto body) {
    for (int64_t start = round_down(row.visible.begin, kTileKeys); start < row.visible.end; start += kTileKeys) {
      const TileKeys tile = walk.tile(start);
      const Range keys = tile.filled;
      if (keys.empty()) continue;
      float sums[kTileKeys] = {};
      add_products(query, problem.k, problem.k_table, tile, keys, sums);
      if (problem.has_qv()) add_products(query + problem.k.columns, problem.v, problem.v_table, tile, keys, sums);
      const ScoreRow scores{sums, whole_panels(keys)};
      if (problem.softcap > 0) scores.cap(problem.softcap);
      add_biases(problem, unit.sequence, &row, 1, tile, {sums, kTileKeys}, scores.span);
      row.hide(problem, unit.sequence, scores, tile);
      body(scores, tile, keys);
    }
  };

  float largest = -kLargestFloat;
  for_each_tile([&](ScoreRow scores, const TileKeys& /*tile*/, Range /*keys*/) { largest = scores.largest(largest); });
  for_each_tile([&](ScoreRow scores, const TileKeys& tile, Range keys) {
    bool is_hidden[kTileKeys];
    for (int32_t key = keys.begin; key < keys.end; ++key) is_hidden[key] = scores.scores[key] == -kInfinity;
    scores.exponentiate(largest);
    const Rows& s_dmask = dropout.s_dmask;
    const int64_t first = s_dmask.offset(unit.sequence.index, row.query, row.head);
    with_plain_type(problem.dtype, [&]<typename Out>(Out) {
      for (int32_t key = keys.begin; key < keys.end; ++key) {
        if (is_hidden[key]) continue;
        const float weight =
            row.mask.keeps(static_cast<uint32_t>(tile[key])) ? scores.scores[key] : -scores.scores[key];
        RowView<Out>(s_dmask.data, first + tile[key] * s_dmask.column_stride, 1, 1).write(0, splat(weight));
      }
    });
  });
}

}  // namespace harken::cpu::HARKEN_ISA
