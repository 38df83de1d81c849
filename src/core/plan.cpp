#include "core/plan.hpp"

#include <memory>
#include <string_view>
#include <vector>

#include "core/check_overlap.hpp"
#include "core/check_values.hpp"
#include "core/dispatch.hpp"

namespace harken {
namespace {

constexpr size_t kScratchAlignment = 16;

bool checks_device_values() {
  const std::string_view value = environment("HARKEN_CHECK");
  if (!value.empty() && value != "0" && value != "1") fail_invalid("HARKEN_CHECK is \"", value, "\"; expected 0 or 1");
  return value == "1";
}

void require_aligned(const char* name, void* memory) {
  if (reinterpret_cast<uintptr_t>(memory) % kScratchAlignment != 0) {
    fail_invalid(name, " starts at address ", memory, "; expected a multiple of ", kScratchAlignment);
  }
}

void check_scratch(const harken_context& context, size_t workspace_bytes) {
  require_aligned("control", context.control);
  require_aligned("workspace", context.workspace);
  if (context.workspace == nullptr && context.workspace_bytes != 0) {
    fail_invalid("workspace_bytes is ", context.workspace_bytes, " but workspace is NULL");
  }
  if (context.workspace != nullptr && context.workspace_bytes < workspace_bytes) {
    fail_invalid("workspace has ", context.workspace_bytes, " bytes; expected at least ", workspace_bytes);
  }
}

}  // namespace

Plan::Plan(ProviderList providers, const Call& call, bool is_placed) : call_(call), work_(validate(call)) {
  if (is_placed) check_overlap(call);
  provider_ = call.is(op::kAttention) ? &choose_provider(providers, work_.problem, call.provider)
                                      : &choose_provider(providers, work_.problem.device, call.provider);
  workspace_bytes_ = count_workspace_bytes();
}

size_t Plan::count_workspace_bytes() const {
  constexpr size_t kCacheLine = 128;
  const Problem& problem = work_.problem;
  if (call_.is(op::kBackward)) return provider_->backward_workspace_bytes(problem, work_.dropout, work_.gradients);
  const size_t own = problem.out.empty() ? 0 : provider_->workspace_bytes(problem);
  return call_.is(op::kCache) ? divide_up(own, kCacheLine) * kCacheLine + rotated_query_bytes() : own;
}

size_t Plan::rotated_query_bytes() const {
  return work_.append.q.pages * work_.problem.q.page_stride * dtype_bytes(work_.problem.q_dtype());
}

void Plan::run(const harken_context& context, std::optional<uint64_t> capture_id) {
  Interrupt interrupt(context);
  Resources resources{context.stream, context.control, context.workspace, &interrupt, capture_id};
  follow_results();
  if (call_.is(op::kAttention)) check_scratch(context, workspace_bytes_);
  check_values_if_due(resources);
  if (resources.workspace != nullptr || workspace_bytes_ == 0) return launch(resources);

  const Platform* platform = provider_->platform();
  if (platform == nullptr) {
    std::vector<std::byte> memory(workspace_bytes_);
    resources.workspace = memory.data();
    return launch(resources);
  }
  const int32_t device = work_.problem.device.index;
  const auto give_back = [&](void* memory) { platform->give_back(device, context.stream, memory); };
  const std::unique_ptr<void, decltype(give_back)> loan(platform->borrow(device, context.stream, workspace_bytes_),
                                                        give_back);
  resources.workspace = loan.get();
  launch(resources);
}

void Plan::follow_results() {
  const auto follow = [](auto*& data, const Argument& tensor) {
    if (data != nullptr) data = static_cast<std::remove_reference_t<decltype(data)>>(tensor.data());
  };
  follow(work_.problem.out.data, call_.out);
  follow(work_.problem.lse.data, call_.lse);
  follow(work_.problem.out_remainder, call_.out_remainder);
  follow(work_.dropout.seed.data, call_.dropout_seed);
  follow(work_.dropout.s_dmask.data, call_.s_dmask);
  follow(work_.merge.merged.out.data, call_.out);
  follow(work_.merge.merged.lse.data, call_.lse);
  follow(work_.merge.merged.remainder, call_.out_remainder);
}

// Always on the CPU, and on a device only under HARKEN_CHECK.
void Plan::check_values_if_due(Resources& resources) const {
  if (call_.is(op::kMerge)) return;
  const Platform* platform = provider_->platform();
  const Device device = work_.problem.device;
  if (platform == nullptr && provider_->device_type() == HARKEN_CPU) return check_values(call_, work_);
  if (!checks_device_values()) return;
  if (platform == nullptr) fail_unsupported("HARKEN_CHECK needs a build with a native provider for ", device);
  if (!resources.capture_id) resources.capture_id = platform->capture_id(device.index, resources.stream);
  if (resources.capture_id == 0U) check_device_values(call_, *platform, resources.stream);  // Waiting breaks a capture.
}

void Plan::launch(const Resources& resources) {
  auto& [problem, dropout, gradients, append, scatter, merge] = work_;
  if (call_.is(op::kBackward)) return provider_->backward(problem, dropout, gradients, resources);
  if (!append.q.empty()) {
    // NOLINTNEXTLINE(*.NullPointerArithm): such queries count in workspace_bytes_, so there is a workspace.
    problem.q.data = static_cast<std::byte*>(resources.workspace) + (workspace_bytes_ - rotated_query_bytes());
  }
  // What a call does not do is empty.
  if (!append.empty()) provider_->append(problem, append, resources.stream);
  if (!problem.out.empty() || !dropout.s_dmask.empty()) provider_->forward(problem, dropout, resources);
  if (!scatter.k.empty() && !scatter.k_cache.empty()) provider_->scatter(scatter, resources.stream);
  if (!merge.merged.out.empty()) provider_->merge(merge, resources.stream);
}

}  // namespace harken
