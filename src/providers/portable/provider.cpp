// The portable provider: every type on every vendor's GPU, without matrix instructions.
#include "gpu/provider.hpp"

#include "providers/portable/forward.hpp"

namespace harken {
namespace {

class PortableProvider final : public gpu::GpuProvider {
 public:
  PortableProvider() : GpuProvider(HARKEN_OLDEST_ARCH, kAnyLater) {}

  const char* name() const override { return "portable"; }
  int rank() const override { return 20; }
  bool is_slow_fallback() const override { return true; }

  Features features() const override {
    using enum Feature;
    return {kFloat16,      kBFloat16,        kFloat32, kLse,        kPacked,    kSequsedQ,
            kSequsedK,     kDenseSequsedK,   kPaged,   kValueTable, kCache,     kCacheBatchIdx,
            kCacheLeftpad, kRotary,          kCausal,  kWindow,     kSoftcap,   kAlibi,
            kSink,         kTokenInvariance, kFp8Keys, kFp8Queries, kQDescale,  kKDescale,
            kVDescale,     kLargeHeads,      kQv,      kKeyIndices, kKeyRanges, kAttnMask,
            kIndexBlocks,  kSharePrefixes};
  }

  size_t workspace_bytes(const Problem& problem) const override { return portable::workspace_bytes(problem); }
  void forward(const Problem& problem, const Dropout& /*dropout*/, const Resources& resources) const override {
    zero_unused_queries(problem, resources.stream);
    portable::forward(problem, resources);
  }
};

}  // namespace

const Provider& portable_provider() {
  static const PortableProvider kProvider;
  return kProvider;
}

}  // namespace harken
