// NVIDIA's guard works on contexts. cudaSetDevice alone would replace a caller's own with the device's primary one, and
// going back to a device that the thread had never used would start a context there.
#include "gpu/runtime/device_guard.hpp"
#include "gpu/runtime/driver.hpp"

namespace harken::gpu {

DeviceGuard::DeviceGuard(int device) {
  CUdevice current = -1;
  if (HARKEN_DRIVER(cuCtxGetDevice, 2000)(&current) == CUDA_SUCCESS && current == device) return;
  CUcontext context = nullptr;
  HARKEN_DRIVER(cuCtxGetCurrent, 4000)(&context);
  check(cudaSetDevice(device), "selecting the tensors' device");
  previous_ = reinterpret_cast<intptr_t>(context);
}

DeviceGuard::~DeviceGuard() {
  if (previous_) HARKEN_DRIVER(cuCtxSetCurrent, 4000)(reinterpret_cast<CUcontext>(*previous_));  // NOLINT(*-int-to-ptr)
}

}  // namespace harken::gpu
