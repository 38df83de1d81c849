// What every call from Python does: it reads tensors, allocates results, and runs on its first tensor's stream.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "errors.hpp"
#include "harken/harken.hpp"
#include "tensors.hpp"

namespace harken::python {

enum class Slot : uint8_t { kOut, kLse, kSeed, kDmask, kDout, kDq, kDk, kDv };

// These stand for results until the call is known to be valid, so that a wrong shape never becomes a huge
// allocation. Their data is aligned, overlaps neither a real tensor nor another slot's, and is never followed.
inline harken_tensor planned(harken_tensor like, const char* name, Slot slot) {
  like.name = name;
  like.data = reinterpret_cast<void*>((uintptr_t{8} + static_cast<uintptr_t>(slot)) << 58);  // NOLINT(*-int-to-ptr)
  make_row_major(like);
  return like;
}

// Absent if `q` has too few dimensions, which the library will complain of.
inline harken_tensor planned_lse(const harken_tensor& q) {
  if (q.rank < 3) return {};
  harken_tensor lse = q;
  lse.dtype = HARKEN_FLOAT32;
  lse.rank = q.rank - 1;
  lse.shape[q.rank - 3] = q.shape[q.rank - 2];
  lse.shape[q.rank - 2] = q.shape[q.rank - 3];
  return planned(lse, "lse", Slot::kLse);
}

inline harken_tensor planned_seed(harken_tensor q) {
  q.dtype = HARKEN_INT64;
  q.rank = 1;
  q.shape[0] = 2;
  return planned(q, "dropout_seed", Slot::kSeed);
}

class Call {
 public:
  Call(nb::handle framework_of, nb::handle first, nb::handle provider) : reader(framework_of, first), first_(first) {
    if (!provider.is_none()) context.provider = nb::cast<const char*>(provider);
  }

  // These replace a planned result with a tensor from the first tensor's framework.
  nb::object allocate(harken_tensor& result) {
    return adopt(result, reader.framework().attr(HARKEN_NAME("empty"))(first_, shape_of(result)));
  }
  // `first` is the view of the whole first tensor. Copying its layout is quicker than describing the same one.
  nb::object allocate_like(harken_tensor& result, const harken_tensor& first) {
    const nb::object empty_like = reader.framework().attr(HARKEN_NAME("empty_like"));
    const bool is_alike =
        std::ranges::equal(result.shape, first.shape) && std::ranges::equal(result.strides, first.strides);
    return is_alike && !empty_like.is_none() ? adopt(result, empty_like(first_)) : allocate(result);
  }
  nb::object allocate_float32(harken_tensor& result) {
    return adopt(result, reader.framework().attr(HARKEN_NAME("empty_float32"))(first_, shape_of(result)));
  }
  nb::object draw_seed(harken_tensor& seed) { return adopt(seed, reader.framework().attr("draw_seed")(first_)); }

  // For attention and its backward pass. On a GPU, the library borrows a workspace that the framework does not give.
  void prepare(const harken_tensor& first, size_t workspace_bytes) {
    if (first.device_type == HARKEN_CPU) {
      thread_local PyObject* prepared_by = nullptr;  // Only compared. The first call may come before PyTorch's import.
      thread_local bool gets_signals = false;
      if (prepared_by != reader.framework().ptr()) {
        gets_signals = reader.framework().attr("prepare_thread")().is(Py_True);
        prepared_by = reader.framework().ptr();
      }
      if (gets_signals) context.should_stop = signal_handler_has_raised;
    } else if (workspace_bytes > 0) {
      take_workspace(first, workspace_bytes);
    }
  }

  // Calls a function of the C interface whose last argument is the context, without the GIL.
  template <typename Function, typename... Structs>
  void run(Function function, const Structs&... structs) {
    context.stream = reader.stream();
    harken_status status = HARKEN_OK;
    {
      const nb::gil_scoped_release unlocked;
      status = function(&structs..., &context);
    }
    if (status == HARKEN_INTERRUPTED) {
      {
        const nb::error_scope raised;  // Sets the handler's exception aside.
        reader.mark_written();
      }
      throw nb::python_error();
    }
    check(status);
    reader.mark_written();
    if (context.workspace != nullptr) reader.framework().attr(HARKEN_NAME("give_back_workspace"))(workspace_);
  }

  TensorReader reader;
  Context context;

 private:
  static int signal_handler_has_raised(void* /*argument*/) {
    const nb::gil_scoped_acquire locked;
    return PyErr_CheckSignals();
  }

  void take_workspace(const harken_tensor& first, size_t bytes) {
    uint64_t capture = 0;
    check(harken_capture_id(first.device_type, first.device_index, reader.stream(), &capture));
    const nb::object stream = nb::steal(PyLong_FromVoidPtr(reader.stream()));
    workspace_ = reader.framework().attr(HARKEN_NAME("take_workspace"))(first.device_index, stream, capture, bytes);
    if (workspace_.is_none()) return;
    context.workspace = PyLong_AsVoidPtr(nb::object(workspace_.attr(HARKEN_NAME("address"))).ptr());
    context.workspace_bytes = bytes;
  }

  static nb::tuple shape_of(const harken_tensor& tensor) {
    auto shape = nb::steal<nb::tuple>(PyTuple_New(tensor.rank));
    for (int32_t axis = 0; axis < tensor.rank; ++axis) {
      PyTuple_SetItem(shape.ptr(), axis, PyLong_FromLongLong(tensor.shape[axis]));
    }
    return shape;
  }

  nb::object adopt(harken_tensor& result, nb::object tensor) {
    result = reader.read(tensor, result.name, Use::kValues);
    return tensor;
  }

  nb::handle first_;
  nb::object workspace_;  // Keeps the memory until the work is queued.
};

}  // namespace harken::python
