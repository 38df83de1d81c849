// Functions of NVIDIA's driver. They are found at run time, so that the library loads without one.
#pragma once

#include <cudaTypedefs.h>

#include "gpu/runtime/platform.hpp"

// The function `name` with the signature that it has had since CUDA `version`.
#define HARKEN_DRIVER(name, version)                                                                               \
  [] {                                                                                                             \
    static const auto kFunction = reinterpret_cast<PFN_##name##_v##version>(::harken::gpu::find_in_driver(#name)); \
    return kFunction;                                                                                              \
  }()

namespace harken::gpu {

inline void* find_in_driver(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "finding a driver's function");
  return function;
}

}  // namespace harken::gpu
