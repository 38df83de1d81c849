// What the host hands to ampere's kernels, and the functions that launch them.
#pragma once

#include <cuda_runtime_api.h>

#include "gpu/tensor_core/backward/params.hpp"
#include "gpu/tensor_core/large_head/launch.hpp"
#include "providers/ampere/instances.hpp"

namespace harken::tensor_core::ampere {

struct Params : Launch {
  Params(const Problem& given, const Dropout& dropout, const MaskCells& cells, const Tiling& tiling,
         const Resources& resources)
      : Launch(given, dropout, tiling, resources), masks(given, cells, tiling.keys) {}

  bool q_aligned = !bytewise.q && is_aligned(problem.q);
  bool k_aligned = !bytewise.k && is_aligned(problem.k);
  bool v_aligned = !bytewise.v && is_aligned(problem.v);
  bool compact = is_compact(problem.k, problem.k_table) && is_compact(problem.v, problem.v_table);
  Masks masks;
  JobQueue jobs;
};

using BackwardParams = Backward;

// The device is the current one.
template <harken_dtype kType, size_t kInstance>
void launch_forward(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream);
void launch_large_head(const LargeHeadLaunch& params, unsigned blocks, cudaStream_t stream);
void launch_prefix_planner(const PrefixPlan& plan, const Resources& resources);
void launch_prefix_combine(const PrefixPlan& plan, const Resources& resources);
template <harken_dtype kType, bool kIsGeneral>
void launch_backward(size_t shape, const BackwardParams& params, cudaStream_t stream);

}  // namespace harken::tensor_core::ampere
