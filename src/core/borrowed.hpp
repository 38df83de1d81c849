// A plug-in's kernel as a provider.
#pragma once

#include "core/error.hpp"
#include "core/message.hpp"
#include "core/registry.hpp"

namespace harken {

class BorrowedProvider final : public Provider, private Trainer {
 public:
  explicit BorrowedProvider(const BorrowedKernel& kernel) : kernel_(kernel) {}

  const char* name() const override { return kernel_.name; }
  int rank() const override { return kernel_.rank; }
  int32_t device_type() const override { return kernel_.device_type; }
  const Platform* platform() const override { return platform_of(device_type()); }
  const Trainer* trainer() const override { return kernel_.refuses_dropout != nullptr ? this : nullptr; }
  bool is_borrowed() const override { return true; }

  Refusal unavailable() const override { return as_refusal(kernel_.unavailable()); }
  Refusal refuses(const Problem& problem) const override {
    if (platform() != nullptr && platform()->capability(problem.device.index) < kernel_.oldest_capability) {
      return "it needs a newer GPU";
    }
    return problem.cache.given ? "it has no operations on caches, and no merge" : as_refusal(kernel_.refuses(problem));
  }

  void forward(const Problem& problem, const Resources& resources) const override {
    forward_with_dropout(problem, {}, resources);
  }
  void append(const Problem& /*problem*/, const Append& /*append*/, void* /*stream*/) const override { refuse(); }
  void scatter(const Scatter& /*scatter*/, void* /*stream*/) const override { refuse(); }
  void merge(const Merge& /*merge*/, void* /*stream*/) const override { refuse(); }

 private:
  Refusal refuses_pass(const Problem& problem, Pass pass) const override {
    return as_refusal(pass == Pass::kBackward ? kNoBackward : kernel_.refuses_dropout(problem));
  }
  void forward_with_dropout(const Problem& problem, const Dropout& dropout, const Resources& resources) const override {
    if (const char* reason = kernel_.forward(problem, dropout, resources.stream)) {
      throw Failure(HARKEN_RUNTIME_ERROR, std::string(name()) + " failed: " + reason);
    }
  }
  void backward(const Problem& /*problem*/, const Dropout& /*dropout*/, const Gradients& /*gradients*/,
                const Resources& /*resources*/) const override {
    refuse();
  }

  static Refusal as_refusal(const char* reason) { return reason != nullptr ? Refusal(reason) : std::nullopt; }
  [[noreturn]] void refuse() const { fail_unsupported(name(), " has no operation but attention"); }

  const BorrowedKernel& kernel_;
};

}  // namespace harken
