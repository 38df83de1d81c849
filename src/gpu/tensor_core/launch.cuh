// Starting a kernel that may need more than the default 48 KB of shared memory, or overlap the one before it.
#pragma once

#include "gpu/runtime/platform.hpp"

namespace harken::tensor_core {

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  // A programmatic dependent launch, from sm_90 on. Its blocks may start once every block of the kernel before has
  // called allow_next_kernel, and some block must wait_for_earlier_kernel.
  bool overlaps = false;
};

template <typename Params>
[[nodiscard]] cudaError_t start_kernel(void (*kernel)(Params), const Params& params, const Grid& grid,
                                       cudaStream_t stream) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid.blocks, dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
                                     stream,      &overlap,           grid.overlaps ? 1U : 0U};
  void* arguments[] = {const_cast<Params*>(&params)};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments);
}

// On the current device, which is the problem's. `most_bytes` is for a kernel whose launches differ.
template <auto kKernel, typename Params>
void launch_with_shared(const Params& params, const Grid& grid, cudaStream_t stream, int most_bytes = 0) {
  // Reserving takes a microsecond, and lasts until the device is reset.
  thread_local int32_t reserved_on = -1;
  if (reserved_on == params.problem.device.index && start_kernel(kKernel, params, grid, stream) == cudaSuccess) return;
  gpu::check(
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, larger(grid.shared_bytes, most_bytes)),
      "reserving shared memory");
  reserved_on = params.problem.device.index;
  gpu::check(start_kernel(kKernel, params, grid, stream), "launching a kernel");
}

}  // namespace harken::tensor_core
