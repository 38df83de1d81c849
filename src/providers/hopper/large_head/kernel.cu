// The instances of the kernel for large heads, and the choice among them.
#include "providers/hopper/large_head/kernel.cuh"

namespace harken::tensor_core::hopper::large_head {
namespace {

template <typename Element, size_t kShape, Policies kPolicies, Variant kVariant>
void launch_as(const Params& params, unsigned blocks, cudaStream_t stream) {
  using Config = large_head::Config<Element, kShape, kPolicies, kVariant>;
  launch_attend<Config>(params, blocks, stream);
  // The kernels that are not general can share one combine.
  using Combined =
      large_head::Config<Element, kShape, kPolicies.is_general() ? kPolicies : kLargeHeadInstances[0], Variant::kPlain>;
  static_assert(sizeof(typename Combined::Item) == sizeof(typename Config::Item));
  launch_combine<Combined>(params, stream);
}

constexpr bool is_compiled(const Policies& policies, size_t shape) {
  return policies.is_general() || kLargeHeadShapes[shape].has_tail;
}

}  // namespace

void launch(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream) {
  const Policies needs = params.needs();
  size_t chosen = 0;
  while (!kLargeHeadInstances[chosen].serve(needs) || !is_compiled(kLargeHeadInstances[chosen], shape)) ++chosen;
  with_element(params.problem.dtype, [&](auto type) {
    with_index<kLargeHeadShapes.size()>(shape, [&](auto index) {
      with_index<kLargeHeadInstances.size()>(chosen, [&](auto instance) {
        constexpr Policies kPolicies = kLargeHeadInstances[decltype(instance)::value];
        constexpr size_t kShape = decltype(index)::value;
        using Element = Dtype<product_type(kPolicies.storage, decltype(type)::value)>;
        if constexpr (is_compiled(kPolicies, kShape)) {
          constexpr Variant kOther = kPolicies.is_general()              ? Variant::kPlain
                                     : kPolicies.keys == KeySource::kTma ? Variant::kPairs
                                                                         : Variant::kLists;
          params.in_pairs || params.problem.indexed()
              ? launch_as<Element, kShape, kPolicies, kOther>(params, blocks, stream)
              : launch_as<Element, kShape, kPolicies, Variant::kPlain>(params, blocks, stream);
        }
      });
    });
  });
}

}  // namespace harken::tensor_core::hopper::large_head
