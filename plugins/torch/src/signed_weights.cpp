// flash-attn scales each block of keys by a running maximum that it does not return, and leaves the blocks that it
// skips unwritten. So only its signs are kept, and the weights are computed again.
#include "signed_weights.hpp"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

namespace harken::torch_plugin {
namespace {

using at::Tensor;

// The first `count` rows from each start, as [sequences, heads, count, columns]. Some lie past their sequence's end.
Tensor padded(const Tensor& packed, const Tensor& starts, int64_t count) {
  const Tensor rows = starts.unsqueeze(1) + at::arange(count, starts.options());
  return packed.index_select(0, rows.clamp(0, packed.size(0) - 1).flatten())
      .unflatten(0, rows.sizes())
      .transpose(1, 2)
      .to(at::kFloat);
}

}  // namespace

void store_signed_weights(const Tensors& tensors, const Batch& batch, const Tensor& signs, const Rows& s_dmask) {
  const Problem& problem = tensors.problem();
  const int64_t queries = smaller<int64_t>(s_dmask.rows, signs.size(2));
  const int64_t keys = smaller<int64_t>(s_dmask.columns, signs.size(3));
  const auto corner = [&](const Tensor& all) { return all.slice(2, 0, queries).slice(3, 0, keys); };

  const Tensor starts_q = batch.starts_q.slice(0, 0, -1), starts_k = batch.starts_k - batch.skipped_k;
  const Tensor q_len = batch.starts_q.diff().view({-1, 1, 1, 1}), skipped = batch.skipped_k.view({-1, 1, 1, 1});
  const Tensor k_len = batch.lengths_k.view({-1, 1, 1, 1}) + skipped;
  const Tensor query = at::arange(queries, q_len.options()).unsqueeze(1), key = at::arange(keys, k_len.options());
  const Tensor ahead = key - (query + k_len - q_len);
  const Tensor hidden =
      query.ge(q_len) | key.ge(k_len) | ahead.lt(-problem.window.left) | ahead.gt(problem.window.right);

  const Tensor q = padded(tensors.packed(problem.q), starts_q, queries);
  const Tensor k = padded(tensors.packed(problem.k), starts_k, keys).repeat_interleave(problem.group_size(), 1);
  Tensor scores = q.matmul(k.mT()).mul_(problem.scale);
  if (batch.slopes) scores -= batch.slopes->unsqueeze(2).unsqueeze(3) * ahead.abs();
  scores.masked_fill_(hidden, -INFINITY);
  const Tensor signs_in_place = corner(signs).gather(3, (key - skipped).clamp_min(0).expand_as(scores));
  scores.sub_(scores.amax(-1, true)).exp_().copysign_(signs_in_place).masked_fill_(hidden, 0);
  corner(tensors.whole(s_dmask).transpose(1, 2)).copy_(scores);
}

}  // namespace harken::torch_plugin
