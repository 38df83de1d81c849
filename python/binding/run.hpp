// Runs a planned call from Python: on its first tensor's stream, with its framework's memory, and without the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>

#include "core/plan.hpp"
#include "read_call.hpp"

namespace harken::python {

inline int signal_handler_has_raised(void* /*argument*/) {
  const nb::gil_scoped_acquire locked;
  return PyErr_CheckSignals();
}

// Readies the thread for attention on the CPU, and says whether it runs the handlers of signals.
inline bool prepare_thread(nb::handle framework) {
  thread_local PyObject* prepared_by = nullptr;  // Only compared. The first call may come before PyTorch's import.
  thread_local bool gets_signals = false;
  if (prepared_by != framework.ptr()) {
    gets_signals = framework.attr("prepare_thread")().is(Py_True);
    prepared_by = framework.ptr();
  }
  return gets_signals;
}

inline void run_plan(Plan& plan, const PythonCall& call) {
  const TensorReader& reader = call.reader;
  const Device device = call.q.device();
  harken_context context{};
  context.stream = reader.stream();
  std::optional<uint64_t> capture_id;
  nb::object workspace;  // Keeps the memory until the work is queued. If the framework gives none, the plan borrows it.
  if (device.type == HARKEN_CPU) {
    if (prepare_thread(reader.framework())) context.should_stop = signal_handler_has_raised;
  } else if (plan.workspace_bytes() > 0) {
    const Platform* platform = plan.provider().platform();
    capture_id = platform != nullptr ? platform->capture_id(device.index, context.stream) : 0;
    workspace = reader.framework().attr(HARKEN_NAME("take_workspace"))(
        device.index, nb::steal(PyLong_FromVoidPtr(context.stream)), *capture_id, plan.workspace_bytes());
    if (!workspace.is_none()) {
      context.workspace = PyLong_AsVoidPtr(nb::object(workspace.attr(HARKEN_NAME("address"))).ptr());
      context.workspace_bytes = plan.workspace_bytes();
    }
  }
  try {
    const nb::gil_scoped_release unlocked;
    plan.run(context, capture_id);
  } catch (const Failure& failure) {
    if (failure.status() != HARKEN_INTERRUPTED) throw;
    {
      const nb::error_scope raised;  // Sets the handler's exception aside.
      reader.mark_written();
    }
    throw nb::python_error();
  }
  reader.mark_written();
  if (context.workspace != nullptr) reader.framework().attr(HARKEN_NAME("give_back_workspace"))(workspace);
}

}  // namespace harken::python
