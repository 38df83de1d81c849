#include "gpu/provider.hpp"

namespace harken::gpu {
namespace {

std::string lack_of_code(const Gpu& gpu) {
  return gpu.name + " is a " + gpu.architecture + ", but this build's HARKEN_ARCHS is " + built_architectures();
}

}  // namespace

Refusal GpuProvider::unavailable() const {
  if (gpus().empty()) return why_no_gpus();
  for (const Gpu& gpu : gpus()) {
    if (runs_on(gpu)) return std::nullopt;
  }
  return gpus()[0].has_code ? "no GPU here has " + capabilities() : lack_of_code(gpus()[0]);
}

Refusal GpuProvider::refuses(const Problem& problem) const {
  const auto device = static_cast<size_t>(problem.device.index);
  if (device >= gpus().size()) return "there is no GPU " + std::to_string(problem.device.index);
  if (!gpus()[device].has_code) return lack_of_code(gpus()[device]);
  if (!runs_on(gpus()[device])) return gpus()[device].name + " does not have " + capabilities();
  return std::nullopt;
}

std::string GpuProvider::capabilities() const {
  return "compute capability " + std::to_string(oldest_ / 10) + '.' + std::to_string(oldest_ % 10) +
         (newest_ == kAnyLater ? " or later" : "");
}

}  // namespace harken::gpu
