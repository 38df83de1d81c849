// The ampere provider: bf16, fp16 and FP8 on sm_80 and later.
#include "gpu/tensor_core/provider.hpp"

#include "providers/ampere/instances.hpp"

namespace harken {
namespace tensor_core::ampere {
namespace {

Tiling tiling_of(const Problem& problem, const Policies& needs) {
  const Policies& policies = kInstances[choose_instance(kInstances, needs)].policies;
  const Shape shape = shape_of(choose_shape(shapes_for(needs.storage), problem), policies);
  constexpr int kReservedBytes = 1024;  // By the driver, for each block.
  const int device = problem.device.index;
  int shared_bytes = 0;
  gpu::check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
             "reading a GPU's properties");
  const int resident = smaller(shared_bytes / (shape.shared_bytes(policies) + kReservedBytes), shape.blocks);
  return {shape.rows(), shape.keys, shape.head_dim_v, resident * gpu::gpus()[device].multiprocessors};
}

Tiling large_head_tiling(const Problem& problem) {
  return {kSubtileRows, kLargeHeadTileKeys, kLargeHeadColumns / 2, gpu::gpus()[problem.device.index].multiprocessors};
}

void launch_instance(size_t chosen, const Problem& problem, const Params& params, unsigned blocks,
                     const Resources& resources) {
  with_element(problem.dtype, [&](auto type) {
    with_index<kInstances.size()>(chosen, [&](auto instance) {
      constexpr Storage kStorage = kInstances[instance].policies.storage;
      launch_forward<product_type(kStorage, type), instance>(choose_shape(shapes_for(kStorage), problem), params,
                                                             blocks, static_cast<cudaStream_t>(resources.stream));
    });
  });
}

class AmpereProvider final : public TensorCoreProvider {
 public:
  AmpereProvider() : TensorCoreProvider(HARKEN_OLDEST_ARCH, kAnyLater) {}

  const char* name() const override { return "ampere"; }
  int rank() const override { return 80; }

 private:
  // Dropout needs another instance, whose tiles are no larger.
  size_t kernel_workspace_bytes(const Problem& problem) const override {
    if (needs_large_head_kernel(problem)) return large_head_workspace_bytes(problem, large_head_tiling(problem));
    return tensor_core::workspace_bytes(problem, tiling_of(problem, policies_needed(problem, {})));
  }

  void launch_forward(const Problem& problem, const Dropout& dropout, const MaskCells& cells,
                      const Resources& resources) const override {
    if (needs_large_head_kernel(problem)) {
      const Tiling tiling = large_head_tiling(problem);
      return launch_large_head({problem, dropout, tiling, resources}, tiling.blocks,
                               static_cast<cudaStream_t>(resources.stream));
    }
    Policies needs = policies_needed(problem, dropout);
    const Tiling tiling = tiling_of(problem, needs);
    const Params params(problem, dropout, cells, tiling, resources);
    const uint32_t items = params.even_batch.items;
    if (items > 0 && items <= INT32_MAX && problem.q.rows * params.group.divisor() > kSubtileRows) {
      needs.schedule = Schedule::kEvenBatch;
    }
    const size_t chosen = choose_instance(kInstances, needs);
    const unsigned blocks = kInstances[chosen].policies.schedule == Schedule::kEvenBatch ? items : tiling.blocks;
    launch_instance(chosen, problem, params, blocks, resources);
  }

  Tiling job_tiling(const Problem& problem) const override {
    return needs_large_head_kernel(problem) ? large_head_tiling(problem)
                                            : tiling_of(problem, for_fp8(kJobPolicies, storage_of(problem)));
  }

  void launch_planner(const PrefixPlan& plan, const Resources& resources) const override {
    launch_prefix_planner(plan, resources);
  }

  void launch_jobs(const PrefixPlan& plan, const Resources& resources) const override {
    if (needs_large_head_kernel(plan.problem)) {
      LargeHeadLaunch params(plan.problem, {}, plan.tiling, resources);
      params.use_for_jobs(plan);
      launch_large_head(params, plan.tiling.blocks, static_cast<cudaStream_t>(resources.stream));
    } else {
      Params params(plan.problem, {}, {}, plan.tiling, resources);
      params.workspace = plan.partials;
      params.jobs = plan.queue;
      launch_instance(choose_instance(kInstances, for_fp8(kJobPolicies, storage_of(plan.problem))), plan.problem,
                      params, plan.tiling.blocks, resources);
    }
    launch_prefix_combine(plan, resources);
  }

  void launch_backward(const Backward& backward, cudaStream_t stream) const override {
    const bool general = needs_general_backward(backward.problem, backward.dropout) || backward.lists.given();
    with_element(backward.problem.dtype, [&](auto type) {
      const auto launch = general ? ampere::launch_backward<type, true> : ampere::launch_backward<type, false>;
      launch(choose_backward_shape(kBackwardShapes, backward.problem), backward, stream);
    });
  }

  BackwardTiling backward_tiling(const Problem& problem, bool /*general*/) const override {
    const BackwardShape& shape = kBackwardShapes[choose_backward_shape(kBackwardShapes, problem)];
    return {shape.rows(), shape.keys, gpu::gpus()[problem.device.index].multiprocessors, SumOrder::kFragments};
  }
};

}  // namespace
}  // namespace tensor_core::ampere

const Provider& ampere_provider() {
  static const tensor_core::ampere::AmpereProvider kProvider;
  return kProvider;
}

}  // namespace harken
