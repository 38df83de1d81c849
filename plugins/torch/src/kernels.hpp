// The two borrowed kernels. They run on PyTorch's current device and stream, and report failures by throwing.
#pragma once

#include "core/training.hpp"
#include "vendors.hpp"

namespace harken::torch_plugin {

using Vendor = HARKEN_TORCH_VENDOR;

void require_aten();
void run_aten(const Problem& problem, const Dropout& dropout);

void require_linked();
void run_linked(const Problem& problem, const Dropout& dropout);

}  // namespace harken::torch_plugin
