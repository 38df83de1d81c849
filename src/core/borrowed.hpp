// A plug-in's kernel as a provider.
#pragma once

#include "core/error.hpp"
#include "core/registry.hpp"

namespace harken {

class BorrowedProvider final : public Provider {
 public:
  explicit BorrowedProvider(const BorrowedKernel& kernel) : kernel_(kernel) {}

  const char* name() const override { return kernel_.name; }
  int rank() const override { return kernel_.rank; }
  int32_t device_type() const override { return kernel_.device_type; }
  const Platform* platform() const override { return platform_of(device_type()); }
  bool is_borrowed() const override { return true; }

  Refusal unavailable() const override { return as_refusal(kernel_.unavailable()); }
  // Whoever names a borrowed provider waives invariance.
  Features features() const override { return kernel_.features | Features{Feature::kTokenInvariance}; }
  Refusal refuses(const Problem& problem) const override {
    if (platform() != nullptr && platform()->capability(problem.device.index) < kernel_.oldest_capability) {
      return "it needs a newer GPU";
    }
    return as_refusal(kernel_.refuses(problem));
  }

  void forward(const Problem& problem, const Dropout& dropout, const Resources& resources) const override {
    if (const char* reason = kernel_.forward(problem, dropout, resources.stream)) {
      throw Failure(HARKEN_RUNTIME_ERROR, std::string(name()) + " failed: " + reason);
    }
  }

 private:
  static Refusal as_refusal(const char* reason) { return reason != nullptr ? Refusal(reason) : std::nullopt; }

  const BorrowedKernel& kernel_;
};

}  // namespace harken
