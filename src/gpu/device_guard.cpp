#include "gpu/device_guard.hpp"

#include "gpu/platform.hpp"

namespace harken::gpu {

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(HARKEN_RUNTIME(GetDevice)(&previous_), "reading the current device");
  // A new thread has no context until it selects a device, and the driver's functions need one.
  thread_local bool has_context = false;
  if (previous_ != device || !has_context) check(HARKEN_RUNTIME(SetDevice)(device), "selecting the tensors' device");
  has_context = true;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) static_cast<void>(HARKEN_RUNTIME(SetDevice)(previous_));
}

}  // namespace harken::gpu
