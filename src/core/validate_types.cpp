#include "core/validate_types.hpp"

#include <cmath>
#include <initializer_list>

namespace harken {
namespace {

// `tensor` is the one that it scales, and `rows` are the new rows for that, if any.
Descale read_descale(const Argument& descale, const Argument& tensor, const Argument* rows,
                     std::initializer_list<int64_t> shape) {
  if (!descale.given()) return {};
  if (!is_fp8(tensor.dtype())) {
    fail_invalid(descale.name(), " is given, but ", tensor.name(), " has dtype ", DtypeName{tensor.dtype()},
                 "; only an FP8 tensor has a descale");
  }
  const bool is_number = descale.rank() == 0 && descale.device().type == HARKEN_CPU;
  descale.require_float32(is_number ? descale : tensor);
  const auto* data = static_cast<const float*>(descale.data());
  if (is_number) {
    const bool divides = rows != nullptr && rows->given() && !is_fp8(rows->dtype());
    if (!std::isfinite(*data) || (divides && *data == 0)) {
      fail_invalid(descale.name(), " is ", *data, "; expected a finite number", divides ? " other than 0" : "");
    }
    return {.number = *data};
  }

  // An axis counted from the last, as in broadcasting.
  const auto stride_of = [&](int back) -> int64_t {
    const int axis = descale.rank() - back;
    if (descale.rank() > std::ssize(shape) ||
        (axis >= 0 && descale.size(axis) != 1 && descale.size(axis) != shape.end()[-back])) {
      descale.fail_shape("one that broadcasts to ", ShapeText{shape});
    }
    return axis < 0 || descale.size(axis) == 1 ? 0 : descale.stride(axis);
  };
  return {.data = data, .sequence_stride = stride_of(2), .head_stride = stride_of(1)};
}

}  // namespace

void read_types(const Call& call, Problem& problem) {
  const Argument &q = call.q, &k = call.keys();
  problem.dtype = q.dtype();
  if (!is_fp8(k.dtype()) || is_fp8(q.dtype())) k.require_same_dtype(q);
  call.values().require_same_dtype(k);
  if (!is_fp8(k.dtype())) return;

  problem.fp8 = k.dtype();
  if (call.is_for_training()) {
    fail_unsupported(k.name(), " has dtype ", DtypeName{k.dtype()}, ", and a call with FP8 tensors has no gradients");
  }
  if (q.dtype() == HARKEN_FLOAT8_E5M2) {
    fail_invalid(q.name(), " has dtype float8_e5m2; expected float16, bfloat16, float32 or float8_e4m3fn");
  }
  if (q.dtype() == HARKEN_FLOAT8_E4M3) {
    call.out.require_floats(q);
    problem.dtype = call.out.dtype();
    problem.q_is_fp8 = true;
  }
}

harken_dtype read_stored_type(const Argument& rows, const Argument& cache) {
  if (!is_fp8(cache.dtype()) || is_fp8(rows.dtype())) rows.require_same_dtype(cache);
  return rows.dtype();
}

void read_descales(const Call& call, Problem& problem) {
  const std::initializer_list<int64_t> shape = {problem.sequences, problem.k.heads};
  const bool is_cache = call.is(op::kCache);
  problem.q_descale = read_descale(call.q_descale, call.q, nullptr, shape);
  problem.k_descale = read_descale(call.k_descale, call.keys(), is_cache ? &call.k : nullptr, shape);
  problem.v_descale = read_descale(call.v_descale, call.values(), is_cache ? &call.v : nullptr, shape);
}

void read_descales(const Call& call, Scatter& scatter) {
  scatter.k_descale = read_descale(call.k_descale, call.key_cache, &call.key, {scatter.k.heads});
  scatter.v_descale = read_descale(call.v_descale, call.value_cache, &call.value, {scatter.k.heads});
}

}  // namespace harken
