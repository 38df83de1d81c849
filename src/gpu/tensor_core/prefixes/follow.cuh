// How the launches of a call with share_prefixes follow each other. From sm_90 on the usual kernel starts beside the
// planner, and waits as late as it can: between the caller's lengths and the plan's seqused_q.
#pragma once

#include "gpu/tensor_core/ptx.cuh"
#include "gpu/tensor_core/schedule/work.hpp"

namespace harken::tensor_core {

// Every block must call this before it reads the lengths in any other way. The kernel for jobs may start once all have.
HARKEN_DEVICE Sequence resolve_after_plan(const Problem& problem, int32_t index) {
  return resolve_sequence(problem, index, [] {
#if __CUDA_ARCH__ >= 900
    wait_for_earlier_kernel();
    allow_next_kernel();
#endif
  });
}

// From sm_90 on. The combine waits only for the kernel for jobs, which must therefore outlast the usual one.
HARKEN_DEVICE void end_jobs() {
  if (blockIdx.x == 0) wait_for_earlier_kernel();
}

// By every warp, first. False if there are none, and the block has then done all that it must.
HARKEN_DEVICE bool begin_jobs(const Control& control) {
  allow_next_kernel();
  const bool has_jobs = __any_sync(kAllLanes, __ldcg(&control.jobs[lane_index()]) > 0);
  if (!has_jobs) end_jobs();
  return has_jobs;
}

}  // namespace harken::tensor_core
