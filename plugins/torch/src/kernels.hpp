// The two borrowed kernels. They run on PyTorch's current device and stream, and report failures by throwing.
#pragma once

#include "core/training.hpp"
#include "vendors.hpp"

namespace harken::torch_plugin {

void require_aten();
void run_aten(const Vendor& vendor, const Problem& problem, const Dropout& dropout);

void require_linked();
void run_linked(const Vendor& vendor, const Problem& problem, const Dropout& dropout);

}  // namespace harken::torch_plugin
