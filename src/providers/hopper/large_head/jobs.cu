// The instances of the kernel for large heads that run the jobs of shared prefixes.
#include "providers/hopper/large_head/kernel.cuh"

namespace harken::tensor_core::hopper::large_head {

void launch_jobs(const PrefixPlan& plan, const Resources& resources) {
  constexpr size_t kShape = kLargeHeadShapes.size() - 1;
  Params params(plan.problem, {}, resources, false);
  params.use_for_jobs(plan);
  const auto stream = static_cast<cudaStream_t>(resources.stream);
  if (is_fp8(plan.problem.fp8)) {
    using Own = Config<Dtype<HARKEN_FLOAT16>, kShape, kLargeHeadFp8Jobs, Variant::kPlain>;
    return launch_attend<Own>(params, plan.tiling.blocks, stream);
  }
  with_element(plan.problem.dtype, [&]<typename Element>(Element) {
    launch_attend<Config<Element, kShape, kLargeHeadJobs, Variant::kPlain>>(params, plan.tiling.blocks, stream);
  });
}

}  // namespace harken::tensor_core::hopper::large_head
