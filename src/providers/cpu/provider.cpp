// The vectorised and threaded provider for CPU tensors.
#include "core/provider.hpp"

#include <cstdlib>
#include <string>
#include <string_view>

#include "core/message.hpp"
#include "providers/cpu/kernel.hpp"
#include "providers/cpu/passes.hpp"
#include "providers/cpu/threads.hpp"

namespace harken {
namespace cpu {
namespace {

// The one that HARKEN_CPU_ISA names, else the best. It is read on every call, like the other variables.
const InstructionSet& chosen_set() {
  const char* variable = std::getenv("HARKEN_CPU_ISA");
  const std::string_view named = variable != nullptr ? variable : "";
  for (const InstructionSet& set : instruction_sets()) {
    if (set.present && (named.empty() || named == set.name)) return set;
  }
  std::string present;
  for (const InstructionSet& set : instruction_sets()) {
    if (set.present) present.append(present.empty() ? "" : ", ").append(set.name);
  }
  fail_invalid("HARKEN_CPU_ISA is \"", named, "\"; expected one of this CPU's instruction sets: ", present);
}

double elements(const Rows& tensor) {
  return static_cast<double>(tensor.pages) * tensor.rows * tensor.heads * tensor.columns;
}

// Runs one of the kernel's operations, on as many threads as its number of elements repays.
template <typename Operation, typename... Arguments>
void in_parts(double elements, Operation Kernel::*member, const Arguments&... arguments) {
  constexpr double kLeastElementsOfAThread = 32768;
  const Operation operation = chosen_set().kernel->*member;
  const auto parts = static_cast<int>(clamped<double>(elements / kLeastElementsOfAThread, 1, available_threads()));
  // A cache must not be left half written.
  parallel_for(parts, parts, no_interrupt, [&](int64_t part, int /*thread*/) {
    operation(arguments..., Part{static_cast<int32_t>(part), parts});
  });
}

class CpuProvider final : public Provider {
 public:
  const char* name() const override { return "cpu"; }
  int rank() const override { return 10; }
  int32_t device_type() const override { return HARKEN_CPU; }
  std::string device_details() const override { return std::string("instruction set ") + chosen_set().name; }

  // A wrong HARKEN_CPU_ISA throws. A refusal would quietly hand every call to the reference.
  Refusal unavailable() const override {
    chosen_set();
    return std::nullopt;
  }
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
    cpu::forward(problem, dropout, *chosen_set().kernel, available_threads(), *resources.interrupt);
  }
  void backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients,
                const Resources& resources) const override {
    cpu::backward(problem, dropout, gradients, *chosen_set().kernel, available_threads(), *resources.interrupt);
  }
  void append(const Problem& problem, const Append& append, void* /*stream*/) const override {
    in_parts(elements(append.q) + elements(append.k) + elements(append.v), &Kernel::append, problem, append);
  }
  void scatter(const Scatter& scatter, void* /*stream*/) const override {
    in_parts(elements(scatter.k) + elements(scatter.v), &Kernel::scatter, scatter);
  }
  void merge(const Merge& merge, void* /*stream*/) const override {
    in_parts(elements(merge.merged.out), &Kernel::merge, merge);
  }
};

}  // namespace
}  // namespace cpu

const Provider& cpu_provider() {
  static const cpu::CpuProvider provider;
  return provider;
}

}  // namespace harken
