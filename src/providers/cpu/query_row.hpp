// One head of one query, and what it does to its scores in every pass.
#pragma once

#include <cstdint>

#include "core/training.hpp"
#include "providers/cpu/attn_mask.hpp"

namespace harken::cpu::HARKEN_ISA {

struct QueryRow {
  int32_t query;
  int32_t head;
  int32_t position;
  Range visible;
  float scale;  // On the product of load_query's operands with the stored keys.
  float slope;
  RowMask mask;
  int64_t biases;        // Its row of attn_mask, as TileBiases names it.
  const Member* member;  // Null unless its unit has a stretch.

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

  // The step after add_biases.
  void hide(const Problem& problem, const Sequence& sequence, ScoreRow scores, const TileKeys& tile) const {
    const int64_t start = tile.start;
    if (tile.named != nullptr) return hide_in_blocks(problem, sequence, scores, tile);
    if (visible.begin > start || visible.end < start + kTileKeys) scores.hide_all_but(within_tile(visible, start));
  }

  [[gnu::noinline, gnu::flatten]] void hide_in_blocks(const Problem& problem, const Sequence& sequence, ScoreRow scores,
                                                      const TileKeys& tile) const {
    scores.hide_all_but(visible_keys(problem, sequence, query), tile.named);
  }
};

[[gnu::noinline, gnu::flatten]] inline void add_attn_mask(const Problem& problem, const Sequence& sequence,
                                                          const QueryRow* rows, int32_t count, const TileKeys& tile,
                                                          Matrix scores, Range span) {
  with_biases(problem, sequence, tile, [&](const auto& biases) {
    for (int32_t row = 0; row < count; ++row) biases.add_to(rows[row].biases, {scores.row(row), span});
  });
}

// The step after the softcap, for some rows that have the same span.
inline void add_biases(const Problem& problem, const Sequence& sequence, const QueryRow* rows, int32_t count,
                       const TileKeys& tile, Matrix scores, Range span) {
  for (int32_t row = 0; problem.alibi_slopes.data != nullptr && row < count; ++row) {
    ScoreRow{scores.row(row), span}.add_alibi(rows[row].slope, tile, rows[row].position);
  }
  if (problem.attn_mask.given() && !span.empty()) add_attn_mask(problem, sequence, rows, count, tile, scores, span);
}

// Asks for some rows' part of attn_mask while their scores are computed: a few rows before each register block. They
// lie too far apart for the CPU to foresee them.
class MaskPrefetcher {
 public:
  [[gnu::flatten]] MaskPrefetcher(const Problem& problem, const Sequence& sequence, const QueryRow* rows, int32_t count,
                                  const TileKeys& tile)
      : next_(rows), end_(rows) {
    if (!problem.attn_mask.given() || tile.listed != nullptr) return;
    const Range keys = intersection(within_tile(AttnMaskRow::keys_of(problem, sequence), tile.start), tile.filled);
    data_ = static_cast<const std::byte*>(problem.attn_mask.values.data);
    size_ = dtype_bytes(problem.attn_mask.dtype);
    const int64_t step = problem.attn_mask.values.column_stride * size_;
    if (keys.empty() || step <= 0 || step > kLineBytes) return;
    first_ = (tile.start + keys.begin) * step;
    bytes_ = keys.size() * step;
    end_ += count;
  }

  void operator()() {
    for (int row = 0; row < divide_up(kBlockRows * kPanel, kTileKeys) && next_ != end_; ++row, ++next_) {
      const std::byte* first = data_ + (next_->biases * size_ + first_);
      for (int64_t at = 0; at < bytes_; at += kLineBytes) __builtin_prefetch(first + at, 0, 2);
    }
  }

 private:
  const QueryRow* next_;
  const QueryRow* end_;
  const std::byte* data_ = nullptr;
  int64_t size_ = 0;   // Of an element.
  int64_t first_ = 0;  // In bytes, from a row's key 0.
  int64_t bytes_ = 0;
};

// Fills unit.rows() of them.
[[gnu::noinline, gnu::flatten]] inline void describe_rows(const Problem& problem, const Dropout& dropout,
                                                          const Unit& unit, QueryRow* row) {
  const int32_t group = problem.group_size();
  for (int32_t kv_head = unit.kv_heads.begin; kv_head < unit.kv_heads.end; ++kv_head) {
    const Member* member = unit.stretch != nullptr ? unit.stretch->members : nullptr;
    auto query = static_cast<int32_t>(unit.first_row / group);
    auto in_group = static_cast<int32_t>(unit.first_row % group);
    for (int32_t count = 0; count < unit.head_rows; ++count) {
      for (; member != nullptr && query >= member->sequence.q_len; ++member) query -= member->sequence.q_len;
      const Sequence& sequence = member != nullptr ? member->sequence : unit.sequence;
      const int32_t head = kv_head * group + in_group, position = sequence.position(query);
      *row++ = {query,
                head,
                position,
                problem.window.visible(position, sequence.k_len),
                problem.shared_score_scale(sequence.index, kv_head),
                problem.alibi_slopes.data != nullptr ? head_value(problem.alibi_slopes, sequence.index, head) : 0,
                dropout.active() ? RowMask(dropout, sequence.index, head, query) : RowMask(),
                problem.attn_mask.given()
                    ? AttnMaskRow(problem, problem.attn_mask.values, sequence, query, head).offset(0)
                    : 0,
                member};
      if (++in_group == group) in_group = 0, ++query;
    }
  }
}

// In a band, later rows of a KV head never see further left, nor earlier ones further right. The rows of several
// sequences are in no such order, but all see the whole of their stretch.
inline Range seen_by(const QueryRow* first, int32_t count) {
  return {first->visible.begin, first[count - 1].visible.end};
}

// Converts a row of q or of dout into the left operands of a product that sums over its columns.
template <typename Type>
inline void load_operands(RowView<Type> row, int32_t columns, float* operands) {
  int32_t column = 0;
  if constexpr (Type::kStepTerms == 1) {
    for (; column < row.plain_columns(); column += kLanes) store(operands + column, row.read_plain(column));
  }
  for (; column < columns; column += kLanes * Type::kStepTerms) {
    if constexpr (Type::kStepTerms == 2) {
      store(operands + column / 2, Type::pair_up(row.read(column), row.read(column + kLanes)));
    } else {
      store(operands + column, row.read(column));
    }
  }
}

// The left operands of a score: the steps of q, and then those of qv.
template <typename Type>
[[gnu::always_inline]] inline void load_query(const Problem& problem, const Sequence& sequence, const QueryRow& row,
                                              float* operands) {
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
