#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "providers/reference/passes.hpp"
#include "providers/reference/scores.hpp"

namespace harken::reference {
namespace {

struct RowResult {
  std::vector<double> out;
  double lse = kMinusInfinity;
};

void write_result(const Problem& problem, Place place, const RowResult& result) {
  write_out_row(problem.out, problem.out_remainder, problem.dtype, place, result.out);
  if (problem.lse.data != nullptr) write_row(problem.lse, HARKEN_FLOAT32, place, {&result.lse, 1});
}

// Finite even with nothing to see.
double largest_of(const std::vector<Score>& scores) {
  double largest = std::numeric_limits<double>::lowest();
  for (const Score& score : scores) largest = std::max(largest, score.value);
  return largest;
}

RowResult attend(const Problem& problem, const KeysAndValues& keys, const std::vector<Score>& scores, double sink) {
  const double largest = std::max(largest_of(scores), sink);
  double denominator = std::exp(sink - largest);
  for (const Score& score : scores) denominator += std::exp(score.value - largest);

  RowResult result{std::vector<double>(problem.v.columns), largest + std::log(denominator)};
  for (const Score& score : scores) {
    add_scaled(result.out, std::exp(score.value - largest) / denominator * score.gain, keys.value(score.key));
  }
  return result;
}

std::vector<double> signed_weights(const std::vector<Score>& scores, int32_t columns) {
  const double largest = largest_of(scores);
  std::vector<double> weights(columns);
  for (const Score& score : scores) weights[score.key] = (score.gain > 0 ? 1 : -1) * std::exp(score.value - largest);
  return weights;
}

void attend_sequence(const Problem& problem, const Dropout& dropout, const Sequence& sequence, Interrupt& interrupt) {
  if (sequence.q_len == 0) return;
  for (int32_t kv_head = 0; kv_head < problem.k.heads; ++kv_head) {
    const KeysAndValues keys(problem, dropout, sequence, kv_head);
    for_each_query(problem, sequence, kv_head, [&](Place place, int32_t i) {
      interrupt.fail_if_requested();
      std::vector<double> query = read_row(problem.q, problem.q_dtype(), place);
      if (problem.has_qv()) append_row(problem.qv, problem.q_dtype(), place, query);
      for (double& element : query) element *= problem.q_descale.at(sequence.index, kv_head);
      const auto scores = keys.scores(query, i, static_cast<int32_t>(place.head));
      const double sink = head_value(problem.sinks, sequence.index, place.head, kMinusInfinity);
      write_result(problem, place, attend(problem, keys, scores, sink));
      if (const Rows& s_dmask = dropout.s_dmask; !s_dmask.empty()) {
        write_row(s_dmask, problem.dtype, {sequence.index, i, place.head}, signed_weights(scores, s_dmask.columns));
      }
    });
  }
}

void write_padding(const Problem& problem, int32_t page, Range rows) {
  const RowResult nothing{std::vector<double>(problem.out.columns)};
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    for (int32_t head = 0; head < problem.q.heads; ++head) write_result(problem, {page, row, head}, nothing);
  }
}

}  // namespace

void forward(const Problem& problem, const Dropout& dropout, Interrupt& interrupt) {
  clear(dropout.s_dmask, problem.dtype);
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    attend_sequence(problem, dropout, sequence, interrupt);
    write_padding(problem, sequence.q_page, padding_rows(problem, sequence));
  }
  if (!problem.packed()) return;
  const Range used = rows_in_sequences(problem);
  write_padding(problem, 0, {0, used.begin});
  write_padding(problem, 0, {used.end, problem.q.rows});
}

}  // namespace harken::reference
