// Makes the tensors' device current for a scope, and leaves the thread as it found it.
#pragma once

#include <cstdint>
#include <optional>

namespace harken::gpu {

class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  std::optional<intptr_t> previous_;  // The device, or on NVIDIA the context, if the guard changed it.
};

}  // namespace harken::gpu
