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

  // The steps after the softcap.
  void bias_and_hide(const Problem& problem, const Sequence& sequence, ScoreRow scores, const TileKeys& tile) const {
    const int64_t start = tile.start;
    if (problem.alibi_slopes.data != nullptr) scores.add_alibi(slope, tile, position);
    if (problem.attn_mask.given() && !scores.span.empty()) add_attn_mask(problem, sequence, query, head, tile, scores);
    if (tile.named != nullptr) return hide_in_blocks(problem, sequence, scores, tile);
    if (visible.begin > start || visible.end < start + kTileKeys) scores.hide_all_but(within_tile(visible, start));
  }

  [[gnu::noinline, gnu::flatten]] void hide_in_blocks(const Problem& problem, const Sequence& sequence, ScoreRow scores,
                                                      const TileKeys& tile) const {
    scores.hide_all_but(visible_keys(problem, sequence, query), tile.named);
  }
};

// Asks for some rows' part of attn_mask while their scores are computed: a few rows before each register block.
class MaskPrefetcher {
 public:
  MaskPrefetcher(const Problem& problem, const Sequence& sequence, const QueryRow* rows, int32_t count,
                 const TileKeys& tile)
      : problem_(problem),
        sequence_(sequence),
        tile_(tile),
        next_(rows),
        end_(problem.attn_mask.given() ? rows + count : rows) {}

  void operator()() {
    for (int row = 0; row < divide_up(kBlockRows * kPanel, kTileKeys) && next_ != end_; ++row, ++next_) {
      prefetch_attn_mask(problem_, sequence_, next_->query, next_->head, tile_);
    }
  }

 private:
  const Problem& problem_;
  const Sequence& sequence_;
  const TileKeys& tile_;
  const QueryRow* next_;
  const QueryRow* end_;
};

// Fills unit.rows() of them.
inline void describe_rows(const Problem& problem, const Dropout& dropout, const Unit& unit, QueryRow* row) {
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
