// The first and the last launch of a call with share_prefixes. Each waits for the kernel before it.
#include "gpu/tensor_core/prefixes/combine.cuh"
#include "gpu/tensor_core/prefixes/planner.cuh"
#include "providers/ampere/params.hpp"

namespace harken::tensor_core::ampere {

void launch_prefix_planner(const PrefixPlan& plan, const Resources& resources) {
  launch_planner<false>(plan, resources);
}

void launch_prefix_combine(const PrefixPlan& plan, const Resources& resources) {
  launch_job_combine<false>(plan, resources);
}

}  // namespace harken::tensor_core::ampere
