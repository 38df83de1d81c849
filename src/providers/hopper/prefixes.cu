// The first and the last launch of a call with share_prefixes. They overlap the kernels beside them.
#include "gpu/tensor_core/prefixes/combine.cuh"
#include "gpu/tensor_core/prefixes/planner.cuh"
#include "providers/hopper/params.hpp"

namespace harken::tensor_core::hopper {

void launch_prefix_planner(const PrefixPlan& plan, const Resources& resources) {
  launch_planner<true>(plan, resources);
}

void launch_prefix_combine(const PrefixPlan& plan, const Resources& resources) {
  launch_job_combine<true>(plan, resources);
}

}  // namespace harken::tensor_core::hopper
