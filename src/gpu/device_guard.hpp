// Makes the tensors' device current for a scope, and leaves the thread as it found it.
#pragma once

namespace harken::gpu {

class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = 0;
  int device_;
};

}  // namespace harken::gpu
