// One head of one query, and what it does to its scores in every pass.
#pragma once

#include <cstdint>

#include "core/training.hpp"
#include "providers/cpu/softmax.hpp"

namespace harken::cpu::HARKEN_ISA {

struct QueryRow {
  int32_t query;
  int32_t head;
  int32_t position;
  Range visible;
  float scale;  // On the product of load_query's operands with the stored keys.
  float slope;
  RowMask mask;

  template <typename Type>
  RowView<Type> in(const Rows& tensor, const Sequence& sequence) const {
    return {tensor, sequence.q_page, sequence.q_begin + query, head};
  }
  template <typename Type>
  OutRow<Type> out_in(const Problem& problem, const Sequence& sequence) const {
    return {problem.out, problem.out_remainder, sequence.q_page, sequence.q_begin + query, head};
  }
  // For a tensor like lse.
  float& number_in(const Rows& tensor, const Sequence& sequence) const {
    return static_cast<float*>(tensor.data)[tensor.offset(sequence.q_page, sequence.q_begin + query, head)];
  }

  // The steps after the softcap.
  void bias_and_hide(const Problem& problem, ScoreRow scores, TileKeys tile) const {
    const int64_t start = tile.start;
    if (problem.alibi_slopes.data != nullptr) scores.add_alibi(slope, tile, position);
    if (visible.begin > start || visible.end < start + kTileKeys) scores.hide_all_but(within_tile(visible, start));
  }
};

// Fills unit.rows() of them.
inline void describe_rows(const Problem& problem, const Dropout& dropout, const Unit& unit, QueryRow* row) {
  const Sequence& sequence = unit.sequence;
  const int32_t group = problem.group_size();
  for (int32_t kv_head = unit.kv_heads.begin; kv_head < unit.kv_heads.end; ++kv_head) {
    auto query = static_cast<int32_t>(unit.first_row / group);
    auto member = static_cast<int32_t>(unit.first_row % group);
    for (int32_t count = 0; count < unit.head_rows; ++count) {
      const int32_t head = kv_head * group + member, position = sequence.position(query);
      *row++ = {query,
                head,
                position,
                problem.window.visible(position, sequence.k_len),
                problem.shared_score_scale(sequence.index, kv_head),
                problem.alibi_slopes.data != nullptr ? head_value(problem.alibi_slopes, sequence.index, head) : 0,
                dropout.active() ? RowMask(dropout, sequence.index, head, query) : RowMask()};
      if (++member == group) member = 0, ++query;
    }
  }
}

// Later rows of a KV head never see further left, nor earlier ones further right.
inline Range seen_by(const QueryRow* first, int32_t count) {
  return {first->visible.begin, first[count - 1].visible.end};
}

// Converts a row of q or of dout into the left operands of a product that sums over its columns.
template <typename Type>
inline void load_operands(RowView<Type> row, int32_t columns, float* operands) {
  for (int32_t column = 0; column < columns; column += kLanes * Type::kStepTerms) {
    if constexpr (Type::kStepTerms == 2) {
      store(operands + column / 2, Type::pair_up(row.read(column), row.read(column + kLanes)));
    } else {
      store(operands + column, row.read(column));
    }
  }
}

// The left operands of a score: the steps of q, and then those of qv.
template <typename Type>
inline void load_query(const Problem& problem, const Sequence& sequence, const QueryRow& row, float* operands) {
  load_operands(row.in<Type>(problem.q, sequence), problem.q.columns, operands);
  if (!problem.has_qv()) return;
  float* qv = operands + divide_up(problem.q.columns, Type::kStepTerms);
  load_operands(row.in<Type>(problem.qv, sequence), problem.qv.columns, qv);
  if (problem.fp8 == HARKEN_ABSENT) return;
  // One sum takes both products, so each side brings its own descale.
  const int32_t kv_head = row.head / problem.group_size();
  const float k_descale = problem.k_descale.at(sequence.index, kv_head);
  const float v_descale = problem.v_descale.at(sequence.index, kv_head);
  for (int32_t column = 0; column < problem.q.columns; ++column) operands[column] *= k_descale;
  for (int32_t column = 0; column < problem.qv.columns; ++column) qv[column] *= v_descale;
}

// The steps of a product that cover some of its terms. A term that only fills a step must be zero on one side.
template <typename Type>
inline Range steps_of(Range terms) {
  return {terms.begin / Type::kStepTerms, divide_up(terms.end, Type::kStepTerms)};
}

}  // namespace harken::cpu::HARKEN_ISA
