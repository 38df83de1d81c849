// s_dmask, which is for looking at a mask and so is computed plainly, one row at a time.
#pragma once

#include <cstdint>

#include "providers/cpu/query_row.hpp"

namespace harken::cpu::HARKEN_ISA {

// For a unit of one row. Leaves the places of hidden keys as they are, or zero. `Type` is that of K.
template <typename Type>
void write_signed_weights(const Problem& problem, const Dropout& dropout, const Unit& unit) {
  QueryRow row{};
  describe_rows(problem, dropout, unit, &row);
  if (row.visible.empty()) return;
  float query[kMaxHeadDim];
  with_any_type(problem.q_dtype(), [&]<typename Query>(Query) {
    load_operands(row.in<Query>(problem.q, unit.sequence), problem.q.columns, query);
  });
  TileRows<Type> k(problem.k, problem.k_table, unit, 1);
  const auto for_each_tile = [&](auto body) {
    for (int64_t start = round_down(row.visible.begin, kTileKeys); start < row.visible.end; start += kTileKeys) {
      const Range keys = within_tile(row.visible, start);
      float tile[kTileKeys] = {};
      k.locate(start, keys);
      for (int32_t key = keys.begin; key < keys.end; ++key) {
        const RowView<Type> view(const_cast<std::byte*>(k.rows()[key]), 0, problem.k.column_stride, problem.k.columns);
        Floats sum{};
        for (int32_t column = 0; column < problem.k.columns; column += kLanes)
          sum += load(query + column) * view.read(column);
        tile[key] = row.scale * sum_of_lanes(sum);
      }
      const ScoreRow scores{tile, whole_panels(keys)};
      if (problem.softcap > 0) scores.cap(problem.softcap);
      row.bias_and_hide(problem, scores, start);
      body(scores, start, keys);
    }
  };

  float largest = -kLargestFloat;
  for_each_tile([&](ScoreRow scores, int64_t /*start*/, Range /*keys*/) { largest = scores.largest(largest); });
  for_each_tile([&](ScoreRow scores, int64_t start, Range keys) {
    scores.exponentiate(largest);
    for (int32_t key = round_down(keys.begin, kLanes); key < keys.end; key += kLanes) {
      const Floats weights = load(scores.scores + key);
      const auto dropped = lanes_within(keys, key) & ~row.mask.keeps(key_numbers(start + key));
      with_plain_type(problem.dtype, [&]<typename Out>(Out) {
        const RowView<Out> out(dropout.s_dmask, unit.sequence.index, row.query, row.head);
        out.write(static_cast<int32_t>(start + key), dropped ? -weights : weights);
      });
    }
  });
}

}  // namespace harken::cpu::HARKEN_ISA
