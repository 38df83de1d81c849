// The ampere provider: bf16, fp16 and FP8 on sm_80 and later.
#include "gpu/tensor_core/provider.hpp"

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "core/message.hpp"
#include "providers/ampere/params.hpp"

namespace harken {
namespace tensor_core::ampere {
namespace {

// The shared memory of a multiprocessor, or less if HARKEN_AMPERE_SHARED_KB says so. It is read on every call.
int multiprocessor_bytes(int device) {
  int bytes = 0;
  gpu::check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
             "reading a GPU's properties");
  const char* variable = std::getenv("HARKEN_AMPERE_SHARED_KB");
  const std::string_view text = variable != nullptr ? variable : "";
  if (text.empty()) return bytes;
  constexpr int kLeast = (kLeastSharedBytes + kReservedBytes) / 1024;
  int kilobytes = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), kilobytes).ptr;
  if (*end != '\0' || kilobytes < kLeast || kilobytes > bytes / 1024) {
    fail_invalid("HARKEN_AMPERE_SHARED_KB is \"", text, "\"; expected a number from ", kLeast, " to this GPU's ",
                 bytes / 1024);
  }
  return kilobytes * 1024;
}

Kernel kernel_for(const Problem& problem, const Policies& needs) {
  return choose_kernel(choose_shape(shapes_for(needs.storage), problem), needs,
                       multiprocessor_bytes(problem.device.index));
}

Kernel job_kernel(const Problem& problem) { return kernel_for(problem, for_fp8(kJobPolicies, storage_of(problem))); }

Tiling tiling_of(const Problem& problem, const Kernel& kernel) {
  const Shape shape = kernel.tiles();
  return {shape.rows(), shape.keys, shape.head_dim_v,
          kernel.blocks * gpu::gpus()[problem.device.index].multiprocessors};
}

Tiling large_head_tiling(const Problem& problem) {
  return {kSubtileRows, kLargeHeadTileKeys, kLargeHeadColumns / 2, gpu::gpus()[problem.device.index].multiprocessors};
}

void launch_kernel(const Kernel& kernel, const Params& params, unsigned blocks, const Resources& resources) {
  with_element(params.problem.dtype, [&](auto type) {
    with_index<kInstances.size()>(kernel.instance, [&](auto instance) {
      launch_forward<product_type(kInstances[instance].policies.storage, type), instance>(
          kernel.shape, params, blocks, static_cast<cudaStream_t>(resources.stream));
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
    return tensor_core::workspace_bytes(problem, tiling_of(problem, kernel_for(problem, policies_needed(problem, {}))));
  }

  void launch_forward(const Problem& problem, const Dropout& dropout, const MaskCells& cells,
                      const Resources& resources) const override {
    if (needs_large_head_kernel(problem)) {
      const Tiling tiling = large_head_tiling(problem);
      return launch_large_head({problem, dropout, tiling, resources}, tiling.blocks,
                               static_cast<cudaStream_t>(resources.stream));
    }
    // Only the parameters tell whether a batch is even, and they depend on the kernel's tiles.
    const auto launches_as = [&](Schedule schedule) {
      Policies needs = policies_needed(problem, dropout);
      needs.schedule = schedule;
      const Kernel kernel = kernel_for(problem, needs);
      const Tiling tiling = tiling_of(problem, kernel);
      const Params params(problem, dropout, cells, tiling, resources);
      const uint32_t blocks =
          kernel.policies().schedule == Schedule::kEvenBatch ? params.even_batch.items : tiling.blocks;
      if (blocks == 0 || blocks > INT32_MAX) return false;
      launch_kernel(kernel, params, blocks, resources);
      return true;
    };
    const bool may_be_even = !problem.ragged() && int64_t{problem.q.rows} * problem.group_size() > kSubtileRows;
    if (!may_be_even || !launches_as(Schedule::kEvenBatch)) launches_as(Schedule::kAnyBatch);
  }

  Tiling job_tiling(const Problem& problem) const override {
    return needs_large_head_kernel(problem) ? large_head_tiling(problem) : tiling_of(problem, job_kernel(problem));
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
      launch_kernel(job_kernel(plan.problem), params, plan.tiling.blocks, resources);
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
