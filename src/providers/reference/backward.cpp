#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <vector>

#include "providers/reference/passes.hpp"
#include "providers/reference/scores.hpp"

namespace harken::reference {
namespace {

// The lse has been rounded to float32, perhaps to below a very large score.
double weight_of(double score, double lse) { return std::exp(std::min(score - lse, 0.0)); }

using MaskSums = std::unordered_map<int64_t, double>;  // By their offsets in the mask's gradient.

void differentiate_head(const Problem& problem, const Dropout& dropout, const Gradients& gradients,
                        const Sequence& sequence, int32_t kv_head, std::vector<double>& dsink, MaskSums& dmask,
                        Interrupt& interrupt) {
  const KeysAndValues keys(problem, dropout, sequence, kv_head);
  std::vector dk(sequence.k_len, std::vector<double>(problem.k.columns));
  std::vector dv(sequence.k_len, std::vector<double>(problem.v.columns));
  for_each_query(problem, sequence, kv_head, [&](Place place, int32_t i) {
    interrupt.fail_if_requested();
    const double lse = read_row(problem.lse, HARKEN_FLOAT32, place)[0];
    if (lse == kMinusInfinity) return;
    const auto query = read_row(problem.q, problem.dtype, place), dout = read_row(gradients.dout, problem.dtype, place);
    const double dlse = gradients.dlse.data != nullptr ? read_row(gradients.dlse, HARKEN_FLOAT32, place)[0] : 0;
    // The gradient that reaches every logit through the denominator, for each unit of its weight.
    const double shared = dlse - dot(dout, read_out_row(problem.out, problem.out_remainder, problem.dtype, place));

    const AttnMaskRow mask_row(problem, gradients.dattn_mask, sequence, i, static_cast<int32_t>(place.head));
    std::vector<double> dq(problem.q.columns);
    for (const Score& score : keys.scores(query, i, static_cast<int32_t>(place.head))) {
      const double weight = weight_of(score.value, lse);
      const double dscore = weight * (score.gain * dot(dout, keys.value(score.key)) + shared);
      if (gradients.dattn_mask.data != nullptr && mask_row.covers(score.key))
        dmask[mask_row.offset(score.key)] += dscore;
      const double dproduct = dscore * score.derivative;
      add_scaled(dq, dproduct, keys.key(score.key));
      add_scaled(dk[score.key], dproduct, query);
      add_scaled(dv[score.key], weight * score.gain, dout);
    }
    write_row(gradients.dq, problem.dtype, place, dq);
    dsink[place.head] += weight_of(head_value(problem.sinks, sequence.index, place.head, kMinusInfinity), lse) * shared;
  });
  for (int32_t j = 0; j < sequence.k_len; ++j) {
    const Place place{sequence.k_page, sequence.k_begin + j, kv_head};
    write_row(gradients.dk, problem.dtype, place, dk[j]);
    write_row(gradients.dv, problem.dtype, place, dv[j]);
  }
}

}  // namespace

void backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients, Interrupt& interrupt) {
  for (const Rows& gradient : {gradients.dq, gradients.dk, gradients.dv}) clear(gradient, problem.dtype);
  clear(gradients.dattn_mask, HARKEN_FLOAT32);
  std::vector<double> dsink(problem.q.heads);
  MaskSums dmask;
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    for (int32_t kv_head = 0; kv_head < problem.k.heads; ++kv_head) {
      differentiate_head(problem, dropout, gradients, sequence, kv_head, dsink, dmask, interrupt);
    }
  }
  for (const auto& [offset, sum] : dmask) store(gradients.dattn_mask.data, HARKEN_FLOAT32, offset, sum);
  if (gradients.dsink == nullptr) return;
  for (int32_t head = 0; head < problem.q.heads; ++head) {
    store(gradients.dsink, HARKEN_FLOAT32, head * gradients.dsink_stride, dsink[head]);
  }
}

}  // namespace harken::reference
