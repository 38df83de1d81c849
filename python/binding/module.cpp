// harken._native: the core for Python. harken/_native.pyi describes its functions.
#include <nanobind/nanobind.h>

#include <cstdint>
#include <exception>
#include <new>

#include "core/dispatch.hpp"
#include "results.hpp"
#include "run.hpp"

namespace harken::python {
namespace {

[[noreturn]] void raise(const char* type, const char* message) {
  PyErr_Format(nb::module_::import_("harken._errors").attr(type).ptr(), "%s", message);
  throw nb::python_error();
}

// The core's failures become harken's exceptions.
template <typename Body>
auto translated(Body body) {
  try {
    return body();
  } catch (const Failure& failure) {
    const harken_status status = failure.status();
    raise(status == HARKEN_INVALID_ARGUMENT ? "InvalidArgument"
          : status == HARKEN_UNSUPPORTED    ? "Unsupported"
                                            : "Error",
          failure.what());
  } catch (const nb::python_error&) {
    throw;
  } catch (const std::bad_alloc&) {
    raise("Error", "out of host memory");
  } catch (const std::exception& error) {
    raise("Error", error.what());
  }
}

nb::dict run(nb::handle framework_of, op::Set operation, const nb::dict& fields) {
  constexpr int kCallersFrame = 4;  // Past the adapter, harken/_dispatch.py and the public function.
  return translated([&] {
    PythonCall call(framework_of, operation, fields);
    describe_results(call);
    Plan plan(all_providers(), call);
    const char* warning = call.is(op::kAttention) ? take_warning() : nullptr;
    if (warning != nullptr && PyErr_WarnEx(PyExc_RuntimeWarning, warning, kCallersFrame) != 0) throw nb::python_error();
    nb::dict results = allocate_results(call);
    run_plan(plan, call);
    return results;
  });
}

const char* choose(nb::handle framework_of, op::Set operation, const nb::dict& fields) {
  return translated([&] {
    PythonCall call(framework_of, operation, fields);
    describe_results(call);
    return Plan(all_providers(), call).provider().name();
  });
}

nb::object text_or_none(const char* text) { return text == nullptr ? nb::none() : nb::object(nb::str(text)); }

void define(nb::module_& module) {
  module.def("run", &run);
  module.def("choose", &choose);
  module.def("load_plugin", [](const nb::bytes& path) { translated([&] { load_plugin(path.c_str()); }); });
  module.def("version", &harken_version);
  module.def("provider_name", [](int32_t index) { return text_or_none(harken_provider_name(index)); });
  module.def("why_unavailable", [](const char* provider) {
    return text_or_none(harken_provider_available(provider) == HARKEN_OK ? nullptr : harken_last_error());
  });
  module.def("device_name", [](int32_t type, int32_t index) { return text_or_none(harken_device_name(type, index)); });
  module.attr("FIELDS") = describe_fields();
  module.attr("FORWARD") = op::kForward;
  module.attr("CACHE") = op::kCache;
  module.attr("BACKWARD") = op::kBackward;
  module.attr("SCATTER") = op::kScatter;
  module.attr("MERGE") = op::kMerge;
  module.attr("CPU") = static_cast<int>(HARKEN_CPU);
  module.attr("CUDA") = static_cast<int>(HARKEN_CUDA);
  module.attr("GPU_TYPE") = HARKEN_GPU_TYPE;
  module.attr("GPU_NAME") = HARKEN_GPU_NAME;
}

}  // namespace
}  // namespace harken::python

NB_MODULE(_native, module) { harken::python::define(module); }
