#include "gpu/tensor_core/provider.hpp"

#include <array>
#include <mutex>

#include "gpu/runtime/control_blocks.hpp"
#include "gpu/tensor_core/large_head/backward.hpp"
#include "gpu/tensor_core/large_head/launch.hpp"
#include "gpu/tensor_core/large_head/wide_queries.hpp"

namespace harken::tensor_core {
namespace {

// The workspace starts with these cells, or for the kernel for large heads, which does without, with wide queries.
MaskCells cells_of(const Problem& problem, void* workspace) {
  return needs_large_head_kernel(problem) ? MaskCells{} : MaskCells(problem.attn_mask, workspace);
}

bool widens_queries(const Problem& problem) { return problem.q_is_fp8 && needs_large_head_kernel(problem); }

size_t bytes_before_kernel(const Problem& problem) {
  return widens_queries(problem) ? wide_queries_bytes(problem) : cells_of(problem, nullptr).bytes();
}

// A control block may carry counts from one launch of a call to the next, so another thread's call on the same stream
// must not come between them.
std::mutex& mutex_of(const void* control) {
  static std::array<std::mutex, 61> mutexes;
  return mutexes[reinterpret_cast<uintptr_t>(control) % mutexes.size()];
}

}  // namespace

Features TensorCoreProvider::features() const {
  using enum Feature;
  return {kFloat16,         kBFloat16,     kLse,         kPacked,    kSequsedQ,      kSequsedK,
          kDenseSequsedK,   kPaged,        kValueTable,  kCache,     kCacheBatchIdx, kCacheLeftpad,
          kRotary,          kCausal,       kWindow,      kSoftcap,   kAlibi,         kSink,
          kTokenInvariance, kDropout,      kDropoutMask, kBackward,  kRemainder,     kLseGradient,
          kDeterministic,   kFp8Keys,      kFp8Queries,  kQDescale,  kKDescale,      kVDescale,
          kLargeHeads,      kQv,           kKeyIndices,  kKeyRanges, kAttnMask,      kIndexBlocks,
          kMaskGradient,    kSharePrefixes};
}

Refusal TensorCoreProvider::refuses(const Problem& problem) const {
  if (Refusal reason = GpuProvider::refuses(problem)) return reason;
  if (is_fp8(problem.fp8) && problem.features.has(Feature::kDropoutMask)) return "it has no s_dmask for FP8 tensors";
  if (const int64_t rows = int64_t{problem.q.pages} * problem.q.rows * problem.q.heads; rows > kMaxQueryRows) {
    return "q has " + std::to_string(rows) + " rows (tokens times heads); it takes up to " +
           std::to_string(kMaxQueryRows);
  }
  return needs_large_head_kernel(problem) ? large_head_refusal(problem) : std::nullopt;
}

std::optional<PrefixPlan> TensorCoreProvider::plan_prefixes(const Problem& problem, void* workspace) const {
  const Tiling tiling = job_tiling(problem);
  return PrefixPlan::suits(problem, tiling) ? std::optional(PrefixPlan(problem, tiling, workspace)) : std::nullopt;
}

size_t TensorCoreProvider::workspace_bytes(const Problem& problem) const {
  const size_t bytes = bytes_before_kernel(problem) + kernel_workspace_bytes(problem);
  if (!problem.share_prefixes) return bytes;
  const std::optional<PrefixPlan> plan = plan_prefixes(problem, nullptr);
  return bytes + (plan ? plan->bytes : 0);
}

// From here on, share_prefixes tells a kernel that it follows the planner.
void TensorCoreProvider::forward_sharing(Problem problem, const Dropout& dropout, const MaskCells& cells,
                                         Resources resources) const {
  const std::optional<PrefixPlan> plan = plan_prefixes(problem, resources.workspace);
  problem.share_prefixes = plan.has_value();
  if (!plan) return launch_forward(problem, dropout, cells, resources);
  resources.workspace = static_cast<char*>(resources.workspace) + plan->bytes;
  launch_planner(*plan, resources);
  launch_forward(plan->rest(), dropout, cells, resources);
  launch_jobs(*plan, resources);
}

void TensorCoreProvider::forward(const Problem& problem, const Dropout& dropout, const Resources& resources) const {
  const gpu::DeviceGuard guard(problem.device.index);
  if (!problem.out.empty()) {
    zero_unused_queries(problem, resources.stream);
    const MaskCells cells = cells_of(problem, resources.workspace);
    cells.write(problem.attn_mask, resources.stream);
    Resources complete = resources;
    complete.workspace = static_cast<char*>(resources.workspace) + bytes_before_kernel(problem);
    std::optional<gpu::ControlLease> lease;
    if (complete.control == nullptr)
      complete.control = lease.emplace(static_cast<gpu::Stream>(resources.stream), resources.capture_id != 0U).memory();
    const std::scoped_lock whole_call(mutex_of(complete.control));
    if (widens_queries(problem)) {
      Problem widened = widen_queries(problem, resources.workspace, resources.stream);
      widened.share_prefixes = false;
      launch_forward(widened, dropout, cells, complete);
    } else if (problem.share_prefixes) {
      forward_sharing(problem, dropout, cells, complete);
    } else {
      launch_forward(problem, dropout, cells, complete);
    }
  }
  if (!dropout.s_dmask.empty()) write_signed_weights(problem, dropout, resources.stream);
}

BackwardTiling TensorCoreProvider::choose_backward_tiling(const Problem& problem, const Dropout& dropout) const {
  return needs_large_head_backward(problem) ? large_head_backward_tiling(problem)
                                            : backward_tiling(problem, needs_general_backward(problem, dropout));
}

size_t TensorCoreProvider::backward_workspace_bytes(const Problem& problem, const Dropout& dropout,
                                                    const Gradients& gradients) const {
  const BackwardTiling tiling = choose_backward_tiling(problem, dropout);
  return Backward(problem, dropout, gradients, tiling, nullptr).workspace_bytes;
}

void TensorCoreProvider::backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients,
                                  const Resources& resources) const {
  const gpu::DeviceGuard guard(problem.device.index);
  const BackwardTiling tiling = choose_backward_tiling(problem, dropout);
  const Backward backward(problem, dropout, gradients, tiling, resources.workspace);
  prepare_backward(backward, problem, gradients.dout, resources.stream);
  if (const auto stream = static_cast<gpu::Stream>(resources.stream); !problem.q.empty() && !problem.k.empty())
    needs_large_head_backward(problem) ? launch_large_head_backward(backward, stream)
                                       : launch_backward(backward, stream);
  if (gradients.dattn_mask.data != nullptr) write_mask_gradient(backward, resources.stream);
  finish_backward(backward, resources.stream);
}

}  // namespace harken::tensor_core
