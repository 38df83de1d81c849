// What the providers on NVIDIA's tensor cores have in common.
#pragma once

#include <optional>

#include "gpu/provider.hpp"
#include "gpu/tensor_core/backward/params.hpp"
#include "gpu/tensor_core/mask/cells.hpp"
#include "gpu/tensor_core/prefixes/plan.hpp"

namespace harken::tensor_core {

class TensorCoreProvider : public gpu::GpuProvider {
 public:
  Features features() const override;
  Refusal refuses(const Problem& problem) const override;
  size_t workspace_bytes(const Problem& problem) const final;
  void forward(const Problem& problem, const Dropout& dropout, const Resources& resources) const final;
  size_t backward_workspace_bytes(const Problem& problem, const Dropout& dropout,
                                  const Gradients& gradients) const final;
  void backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients,
                const Resources& resources) const final;

 protected:
  using GpuProvider::GpuProvider;

  virtual size_t kernel_workspace_bytes(const Problem& problem) const = 0;
  // The problem's device is the current one in these two.
  virtual void launch_forward(const Problem& problem, const Dropout& dropout, const MaskCells& cells,
                              const Resources& resources) const = 0;
  virtual void launch_backward(const Backward& backward, gpu::Stream stream) const = 0;
  virtual BackwardTiling backward_tiling(const Problem& problem, bool general) const = 0;

  // For shared prefixes. The tiling has no rows if the provider has no kernel for the problem's jobs.
  virtual Tiling job_tiling(const Problem& problem) const = 0;
  virtual void launch_planner(const PrefixPlan& plan, const Resources& resources) const = 0;
  // Their combine too.
  virtual void launch_jobs(const PrefixPlan& plan, const Resources& resources) const = 0;

 private:
  std::optional<PrefixPlan> plan_prefixes(const Problem& problem, void* workspace) const;
  void forward_sharing(Problem problem, const Dropout& dropout, const MaskCells& cells, Resources resources) const;
  BackwardTiling choose_backward_tiling(const Problem& problem, const Dropout& dropout) const;
};

// On the current device.
void write_signed_weights(const Problem& problem, const Dropout& dropout, void* stream);

}  // namespace harken::tensor_core
