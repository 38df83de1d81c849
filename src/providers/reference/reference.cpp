// The contract's formulas in float64, written plainly. Kernels are judged by it, so it shares no arithmetic with them.
#include "core/provider.hpp"
#include "providers/reference/operations.hpp"
#include "providers/reference/passes.hpp"

namespace harken {
namespace reference {
namespace {

class ReferenceProvider final : public Provider {
 public:
  const char* name() const override { return "reference"; }
  int rank() const override { return 0; }
  int32_t device_type() const override { return HARKEN_CPU; }
  Features features() const override {
    using enum Feature;
    constexpr Features kFeatures = {
        kFloat16,      kBFloat16,        kFloat32,      kLse,         kPacked,    kSequsedQ,
        kSequsedK,     kDenseSequsedK,   kPaged,        kValueTable,  kCache,     kCacheBatchIdx,
        kCacheLeftpad, kRotary,          kCausal,       kWindow,      kSoftcap,   kAlibi,
        kSink,         kTokenInvariance, kDropout,      kDropoutMask, kBackward,  kRemainder,
        kLseGradient,  kDeterministic,   kFp8Keys,      kFp8Queries,  kQDescale,  kKDescale,
        kVDescale,     kLargeHeads,      kQv,           kKeyIndices,  kKeyRanges, kAttnMask,
        kMaskGradient, kIndexBlocks,     kSharePrefixes};
    return kFeatures;
  }

  void forward(const Problem& problem, const Dropout& dropout, const Resources& resources) const override {
    reference::forward(problem, dropout, *resources.interrupt);
  }
  void backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients,
                const Resources& resources) const override {
    reference::backward(problem, dropout, gradients, *resources.interrupt);
  }

  void append(const Problem& problem, const Append& append, void* /*stream*/) const override { run(problem, append); }
  void scatter(const Scatter& scatter, void* /*stream*/) const override { run(scatter); }
  void merge(const Merge& merge, void* /*stream*/) const override { run(merge); }
};

}  // namespace
}  // namespace reference

const Provider& reference_provider() {
  static const reference::ReferenceProvider provider;
  return provider;
}

}  // namespace harken
