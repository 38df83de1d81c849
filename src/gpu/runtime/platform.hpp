// The runtime of the build's GPU vendor. Nothing here runs until it is asked.
#pragma once

#include <span>
#include <string>

#include "core/provider.hpp"
#include "gpu/runtime/device_guard.hpp"
#include HARKEN_VENDOR_HEADER

namespace harken::gpu {

using Status = HARKEN_RUNTIME(Error_t);
using Stream = HARKEN_RUNTIME(Stream_t);

struct Gpu {
  std::string name;
  int capability;  // 90 for sm_90.
  int multiprocessors;
  std::string architecture;  // From vendor::architecture.
  bool has_code;             // False if that is known, and is not in built_architectures().
};

// Read once, without starting a context.
std::span<const Gpu> gpus();

// With commas between them, or empty if the build's code is not for certain chips alone.
const char* built_architectures();

// Why gpus() is empty.
const std::string& why_no_gpus();

// Throws a Failure that says what was being done.
void check(Status status, const char* doing);

// On the current device.
template <typename... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int threads, void* stream, const Arguments&... arguments) {
  void* addresses[] = {const_cast<Arguments*>(&arguments)..., nullptr};
  check(vendor::launch(kernel, static_cast<unsigned>(blocks), threads, addresses, static_cast<Stream>(stream)),
        "launching a kernel");
}

const Platform& platform();

}  // namespace harken::gpu
