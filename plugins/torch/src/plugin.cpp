#include "core/plugin.hpp"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <iterator>
#include <stdexcept>

#include "boundary.hpp"
#include "kernels.hpp"
#include "refusals.hpp"

namespace harken::torch_plugin {
namespace {

constexpr Vendor kVendor = HARKEN_TORCH_VENDOR;

class Guard {
 public:
  // PyTorch numbers a stream that is not its own by its address, and the default one 0.
  Guard(int32_t device, void* stream)
      : stream_(c10::Stream(c10::Stream::UNSAFE,
                            {c10::Device(kVendor.device).type(), static_cast<c10::DeviceIndex>(device)},
                            reinterpret_cast<c10::StreamId>(stream))) {}

 private:
  c10::StreamGuard stream_;
  // The caller's autocast would change the types.
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

void require_gpu() {
  const c10::DeviceType type = c10::Device(kVendor.device).type();
  if (!c10::impl::hasDeviceGuardImpl(type) || c10::impl::getDeviceGuardImpl(type)->deviceCount() == 0) {
    throw std::runtime_error("PyTorch has no GPU here");
  }
}

void require_linked_here() {
  if (!kVendor.is_flash_attention) throw std::runtime_error("it knows only flash-attn's kernels for NVIDIA");
  require_linked();
}

template <auto kRun>
void run_here(const Problem& problem, const Dropout& dropout) {
  kRun(kVendor, problem, dropout);
}

// Asked on every call, and answered once.
template <void (*kRequire)()>
const char* unavailable() {
  static const std::string kReason = [] {
    const char* reason = failure_of([] { kRequire(), require_gpu(); });
    return std::string(reason != nullptr ? reason : "");
  }();
  return kReason.empty() ? nullptr : kReason.c_str();
}

constexpr BorrowedKernel kKernels[] = {
    {"aten", 60, kVendor.device_type, kVendor.oldest_capability, aten_features(kVendor), unavailable<require_aten>,
     [](const Problem& problem) { return aten_refuses(kVendor, problem); }, run_guarded<Guard, run_here<run_aten>>},
    {"linked", 50, kVendor.device_type, kVendor.oldest_capability, linked_features(), unavailable<require_linked_here>,
     linked_refuses, run_guarded<Guard, run_here<run_linked>>}};

}  // namespace
}  // namespace harken::torch_plugin

extern "C" HARKEN_API const harken::Plugin harken_plugin = {HARKEN_VERSION, harken::kPluginLayoutBytes,
                                                            harken::torch_plugin::kKernels,
                                                            std::size(harken::torch_plugin::kKernels)};
