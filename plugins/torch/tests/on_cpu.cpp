// The plug-in for CPU tensors, and a flash-attn library for it. tests/install/fake_kernels.py supplies both kernels.
#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <iterator>

#include "../src/boundary.hpp"
#include "../src/kernels.hpp"
#include "../src/refusals.hpp"
#include "core/plugin.hpp"

extern "C" {
// Runs after the core has checked a CPU call's values, so that a test can make them as bad as a GPU's may be.
void (*before_kernel)() = nullptr;
}

namespace flash {

using at::Tensor;
using Optional = std::optional<Tensor>;

std::vector<Tensor> mha_varlen_fwd(Tensor& q, const Tensor& k, const Tensor& v, Optional& out, const Tensor& starts_q,
                                   const Tensor& starts_k, Optional& used_k, std::optional<const Tensor>& /*left_pads*/,
                                   Optional& table, Optional& slopes, int most_q, int most_k, float dropout_p,
                                   float scale, bool /*zero_tensors*/, bool /*is_causal*/, int left, int right,
                                   float softcap, bool shows_mask,
                                   std::optional<at::Generator> /*generator*/) {  // NOLINT(*-value-param)
  std::vector<c10::IValue> stack{q,     k,    v,     starts_q, starts_k, used_k,  most_q,    most_k,
                                 scale, left, right, table,    slopes,   softcap, dropout_p, shows_mask};
  c10::Dispatcher::singleton().findSchemaOrThrow("fake_flash_attn::varlen", "").callBoxed(stack);
  return {out ? out->copy_(stack[0].toTensor()) : stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor()};
}

}  // namespace flash

namespace harken::torch_plugin {
namespace {

template <const Vendor& kVendor, auto kRun>
const char* run_on_cpu(const Problem& problem, const Dropout& dropout, void* /*stream*/) {
  if (before_kernel != nullptr) before_kernel();
  Vendor vendor = kVendor;
  vendor.device = "cpu";
  Problem unnumbered = problem;
  unnumbered.device.index = -1;  // To PyTorch, cpu:0 is not cpu.
  return failure_of([&] { kRun(vendor, unnumbered, dropout); });
}

const char* available() { return nullptr; }

template <const Vendor& kVendor>
constexpr BorrowedKernel aten_of(const char* name) {
  return {name,
          0,
          HARKEN_CPU,
          0,
          aten_features(kVendor),
          available,
          [](const Problem& problem) { return aten_refuses(kVendor, problem); },
          run_on_cpu<kVendor, run_aten>};
}

constexpr BorrowedKernel kKernels[] = {
    aten_of<kNvidia>("aten"),
    aten_of<kMusa>("musa"),
    aten_of<kOldRocm>("old_rocm"),
    {"linked", 0, HARKEN_CPU, 0, linked_features(), available, linked_refuses, run_on_cpu<kNvidia, run_linked>}};

}  // namespace
}  // namespace harken::torch_plugin

extern "C" const harken::Plugin harken_plugin = {HARKEN_VERSION, harken::kPluginLayoutBytes,
                                                 harken::torch_plugin::kKernels,
                                                 std::size(harken::torch_plugin::kKernels)};
