#include "results.hpp"

#include <algorithm>
#include <cstdint>

namespace harken::python {
namespace {

// The address of a result that is only described is aligned, overlaps nothing, and is never followed.
constexpr uintptr_t kFirstAddress = uintptr_t{8} << 58, kAddressStep = uintptr_t{1} << 58;

// Every tensor that has been read has a name.
bool is_only_described(const Argument& result) { return result.given() && result.tensor().name == nullptr; }

bool is_rounded(harken_dtype dtype) { return dtype == HARKEN_FLOAT16 || dtype == HARKEN_BFLOAT16; }

// If q or v has the wrong rank, these shapes mean nothing, and validation complains of q or v first.

harken_tensor out_like(const Call& call) {
  if (call.is(op::kMerge)) return call.out_a.tensor();
  harken_tensor out = call.q.tensor();
  const Argument& v = call.values();
  if (is_fp8(out.dtype)) out.dtype = call.out.given() ? call.out.dtype() : HARKEN_BFLOAT16;
  if (out.rank > 0 && v.rank() > 0) out.shape[out.rank - 1] = v.size(v.rank() - 1);
  return out;
}

harken_tensor lse_like(harken_tensor out) {
  if (out.rank < 3) return {};
  --out.rank;
  std::swap(out.shape[out.rank - 1], out.shape[out.rank - 2]);
  out.dtype = HARKEN_FLOAT32;
  return out;
}

harken_tensor seed_like(harken_tensor q) {
  q.dtype = HARKEN_INT64;
  q.rank = 1;
  q.shape[0] = 2;
  return q;
}

harken_tensor s_dmask_like(const PythonCall& call) {
  constexpr int64_t kMultiple = 128;
  const bool packed = call.cu_seqlens_q.given();
  const auto room = [&](const Argument& dense, const char* name, nb::handle maximum) {
    const int64_t size = packed ? nb::cast<int64_t>(convert("true_maximum", name, maximum)) : dense.size(1);
    return divide_up(std::clamp<int64_t>(size, 0, INT64_MAX - kMultiple), kMultiple) * kMultiple;
  };
  harken_tensor like = out_like(call);
  like.rank = 4;
  like.shape[0] = packed ? call.cu_seqlens_q.size(0) - 1 : call.q.size(0);
  like.shape[1] = call.q.size(packed ? 1 : 2);
  like.shape[2] = room(call.q, "max_seqlen_q", call.items.max_seqlen_q);
  like.shape[3] = room(call.k, "max_seqlen_k", call.items.max_seqlen_k);
  return like;
}

nb::object shape_of(const Argument& tensor) {
  nb::object shape = nb::steal(PyTuple_New(tensor.rank()));
  for (int axis = 0; axis < tensor.rank(); ++axis)
    PyTuple_SetItem(shape.ptr(), axis, PyLong_FromLongLong(tensor.size(axis)));
  return shape;
}

// The plan was made for the description, so the tensor must bear it out.
bool fits(const harken_tensor& tensor, const Argument& described) {
  const Argument real(tensor, "");
  if (real.dtype() != described.dtype() || real.device() != described.device()) return false;
  if (!std::ranges::equal(real.shape(), described.shape())) return false;
  if (real.empty()) return true;
  for (int axis = 0; axis < real.rank(); ++axis) {
    if (real.size(axis) > 1 && real.stride(axis) != described.stride(axis)) return false;
  }
  return reinterpret_cast<uintptr_t>(real.data()) % (real.device().type == HARKEN_CPU ? 8 : kWideBytes) == 0;
}

}  // namespace

void describe_results(PythonCall& call) {
  if (call.is(op::kBackward | op::kScatter)) return;
  uintptr_t address = kFirstAddress;
  const auto describe = [&](Argument& result, harken_tensor like) {
    if (result.given()) return;
    like.name = nullptr;
    like.data = reinterpret_cast<void*>(address += kAddressStep);  // NOLINT(*-int-to-ptr)
    uint64_t stride = 1;  // Unsigned, since the shape has not been validated yet and may overflow.
    for (int32_t axis = like.rank - 1; axis >= 0; stride *= like.shape[axis--])
      like.strides[axis] = static_cast<int64_t>(stride);
    result = {call.reader.add_description() = like, result.name()};
  };
  if (!call.out.given()) describe(call.out, out_like(call));
  if (call.return_softmax_lse || call.return_attn_probs || call.will_train || call.is(op::kMerge)) {
    describe(call.lse, lse_like(out_like(call)));
  }
  if (call.dropout_p > 0) describe(call.dropout_seed, seed_like(call.q.tensor()));
  if (call.dropout_p > 0 && call.return_attn_probs) describe(call.s_dmask, s_dmask_like(call));
  if ((call.will_train && is_rounded(call.q.dtype())) || call.out_a_remainder.given()) {
    harken_tensor remainder = out_like(call);
    remainder.dtype = HARKEN_UINT8;
    describe(call.out_remainder, remainder);
  }
}

nb::dict allocate_results(PythonCall& call) {
  nb::dict results;
  const nb::handle framework = call.reader.framework(), first = call.reader.first();
  const auto adopt = [&](nb::handle name, const Field& field, Argument& result, const nb::object& tensor) {
    const harken_tensor& real = call.reader.read(tensor, field.name, field.kind);
    if (!fits(real, result))
      fail(HARKEN_RUNTIME_ERROR, field.name, " was not allocated in the layout that was asked for");
    result = {real, field.name};
    results[name] = tensor;
  };
#define HARKEN_ALLOCATE(result, method)                                       \
  if (is_only_described(call.result)) {                                       \
    adopt(HARKEN_NAME(#result), fields::result, call.result,                  \
          framework.attr(HARKEN_NAME(method))(first, shape_of(call.result))); \
  }
  // A merge has no argument `out`, so a framework that cannot allocate must fail on lse first.
  if (call.is(op::kMerge)) {
    HARKEN_ALLOCATE(lse, "empty_float32")
  }
  if (is_given(call.items.out)) {
    results[HARKEN_NAME("out")] = call.items.out;
  } else if (call.form != 3 && call.is(op::kAttention) && !is_fp8(call.q.dtype()) &&
             std::ranges::equal(call.out.shape(), call.q.shape()) &&
             std::ranges::equal(call.out.strides(), call.q.strides())) {
    // Copying q's layout is quicker than describing the same one.
    const nb::object empty_like = framework.attr(HARKEN_NAME("empty_like"));
    if (!empty_like.is_none()) adopt(HARKEN_NAME("out"), fields::out, call.out, empty_like(first));
  }
  if (is_fp8(call.q.dtype())) {
    HARKEN_ALLOCATE(out, "empty_bfloat16")
  }
  HARKEN_ALLOCATE(out, "empty")
  HARKEN_ALLOCATE(lse, "empty_float32")
  HARKEN_ALLOCATE(out_remainder, "empty_bytes")
#undef HARKEN_ALLOCATE
  if (is_only_described(call.s_dmask)) {
    const nb::object like = is_fp8(call.q.dtype()) ? nb::object(results["out"]) : nb::borrow(first);
    adopt(HARKEN_NAME("s_dmask"), fields::s_dmask, call.s_dmask, framework.attr("empty")(like, shape_of(call.s_dmask)));
  }
  if (is_only_described(call.dropout_seed)) {
    adopt(HARKEN_NAME("dropout_seed"), fields::dropout_seed, call.dropout_seed, framework.attr("draw_seed")(first));
  }
  return results;
}

}  // namespace harken::python
