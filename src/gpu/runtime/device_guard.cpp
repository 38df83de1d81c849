// The guard of every vendor but NVIDIA.
#include "gpu/runtime/device_guard.hpp"

#include "gpu/runtime/platform.hpp"

namespace harken::gpu {

DeviceGuard::DeviceGuard(int device) {
  int current = 0;
  check(HARKEN_RUNTIME(GetDevice)(&current), "reading the current device");
  if (current == device) return;
  check(HARKEN_RUNTIME(SetDevice)(device), "selecting the tensors' device");
  previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_) static_cast<void>(HARKEN_RUNTIME(SetDevice)(static_cast<int>(*previous_)));
}

}  // namespace harken::gpu
