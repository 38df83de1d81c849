// The checks of what training adds to a call.
#include <utility>

#include "core/read_tensor.hpp"
#include "core/validate.hpp"

namespace harken {
namespace {

Rows read_s_dmask(const Argument& s_dmask, const Argument& out, const Problem& problem) {
  s_dmask.require_floats(out);
  s_dmask.require_same_dtype(out);
  if (s_dmask.rank() != 4 || s_dmask.size(0) != problem.sequences || s_dmask.size(1) != problem.q.heads) {
    s_dmask.fail_shape('[', problem.sequences, ", ", problem.q.heads, ", queries, keys]");
  }
  Rows rows = rows_of(s_dmask);
  std::swap(rows.rows, rows.heads);
  std::swap(rows.row_stride, rows.head_stride);
  if (!problem.packed() && (rows.rows < problem.q.rows || rows.columns < problem.k.rows)) {
    s_dmask.fail_shape("room for ", problem.q.rows, " queries and ", problem.k.rows, " keys");
  }
  return rows;
}

void read_sink_gradient(const Argument& dsink, const Argument& q, const Problem& problem, Gradients& gradients) {
  if (problem.sinks.data == nullptr) fail_invalid(dsink.name(), " needs learnable_sink, which is missing");
  dsink.require_float32(q);
  dsink.require_shape({problem.q.heads});
  gradients.dsink = static_cast<float*>(dsink.data());
  gradients.dsink_stride = dsink.stride(0);
}

}  // namespace

void read_dropout(const Call& call, const Problem& problem, Dropout& dropout) {
  dropout.probability = call.dropout_p;
  if (!(dropout.probability >= 0 && dropout.probability < 1)) {
    fail_invalid("dropout_p is ", dropout.probability, "; expected at least 0 and less than 1");
  }
  if (const Argument& seed = call.dropout_seed; dropout.active() || seed.given()) {
    seed.require_integers(call.q);
    if (seed.dtype() != HARKEN_INT64)
      fail_invalid(seed.name(), " has dtype ", DtypeName{seed.dtype()}, "; expected int64");
    dropout.seed = read_indices(seed, call.q, {2});
  }
  if (dropout.active() && call.is(op::kCache)) {
    fail_unsupported("dropout_p is ", call.dropout_p, ", but a call on a KV cache has no dropout; expected 0");
  }
  if (!call.s_dmask.given()) return;
  if (!dropout.active()) fail_invalid(call.s_dmask.name(), " needs a dropout_p above 0");
  dropout.s_dmask = read_s_dmask(call.s_dmask, problem.q_is_fp8 ? call.out : call.q, problem);
}

void require_gradients(const Call& call, const Problem& problem) {
  if (problem.has_qv()) fail_unsupported(call.qv.name(), " is given, and a call with qv has no gradients");
  static_assert(kMaxValueDim <= kMaxGradientDim);
  if (problem.q.columns > kMaxGradientDim) {
    fail_unsupported(call.q.name(), " has head size ", problem.q.columns, "; sizes up to ", kMaxGradientDim,
                     " have gradients");
  }
}

void read_gradients(const Call& call, const Problem& problem, Gradients& gradients) {
  const Argument& q = call.q;
  gradients.dout = read_like(call.dout, q, q.rank(), problem.out);
  if (call.dlse.given()) gradients.dlse = read_lse(call.dlse, q, problem.out);
  gradients.dq = read_like(call.dq, q, q.rank(), problem.q);
  gradients.dk = read_like(call.dk, q, q.rank(), problem.k);
  gradients.dv = read_like(call.dv, q, q.rank(), problem.v);
  if (call.dsink.given()) read_sink_gradient(call.dsink, q, problem, gradients);
  if (call.dattn_mask.given()) gradients.dattn_mask = read_mask_gradient(call);
  gradients.deterministic = call.deterministic;
}

}  // namespace harken
