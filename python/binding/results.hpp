// The results that a call from Python leaves to harken. They are first only described, and allocated once the call is
// known to be valid, so that a wrong shape never becomes a huge allocation.
#pragma once

#include <nanobind/nanobind.h>

#include "read_call.hpp"

namespace harken::python {

void describe_results(PythonCall& call);

// From the first tensor's framework. Returns them by name, with a given `out`.
nb::dict allocate_results(PythonCall& call);

}  // namespace harken::python
