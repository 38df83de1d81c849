#include "core/dispatch.hpp"

#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/check_overlap.hpp"
#include "core/check_values.hpp"
#include "core/message.hpp"

namespace harken {
namespace {

constexpr size_t kScratchAlignment = 16;

// Read on every call, so that a program can change it as it runs. Empty if unset.
const char* environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

bool checks_device_values() {
  const std::string_view value = environment("HARKEN_CHECK");
  if (!value.empty() && value != "0" && value != "1") fail_invalid("HARKEN_CHECK is \"", value, "\"; expected 0 or 1");
  return value == "1";
}

// Asks nothing of a provider for other devices, so that a CPU call never wakes a GPU's driver.
Refusal refusal_of(const Provider& provider, const Problem& problem, Pass pass) {
  if (provider.device_type() != problem.device.type) return std::string();
  if (Refusal reason = provider.unavailable()) return reason;
  if (pass != Pass::kForward) {
    if (provider.trainer() == nullptr) return pass == Pass::kBackward ? kNoBackward : "it needs a dropout_p of 0";
    if (Refusal reason = provider.trainer()->refuses_pass(problem, pass)) return reason;
  }
  return provider.refuses(problem);
}

std::string reason_against(const Provider& provider, const Problem& problem, Pass pass) {
  if (provider.device_type() == problem.device.type) return refusal_of(provider, problem, pass).value_or("");
  return (std::ostringstream() << "it takes only " << DeviceTypeName{provider.device_type()} << " tensors").str();
}

bool needs_waiver(const Provider& provider, const Problem& problem) {
  return provider.is_borrowed() && problem.invariance != HARKEN_INVARIANCE_NONE;
}

std::string reasons_against(ProviderList providers, const Problem& problem, Pass pass) {
  std::string reasons;
  for (const Provider* provider : providers) {
    const std::string reason = reason_against(*provider, problem, pass);
    reasons.append(reasons.empty() ? "" : "; ").append(provider->name()).append(": ");
    reasons.append(reason.empty() ? "it is borrowed, and needs invariance=\"none\"" : reason);
  }
  return reasons;
}

std::atomic<const char*> pending_warning = nullptr;

void warn_of_fallback(const Provider& chosen, ProviderList better, const Problem& problem, Pass pass) {
  static std::atomic_flag warned;
  if (warned.test_and_set()) return;
  static const std::string kText =
      std::string("this call runs on ") + chosen.name() + ", without tensor cores (" +
      (better.empty() ? "this build has no faster provider" : reasons_against(better, problem, pass)) +
      "). Name the provider to avoid this warning.";
  pending_warning = kText.c_str();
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

// Always on the CPU, and on a device only under HARKEN_CHECK.
template <typename Operation, typename Arguments>
void check_values_if_due(const Provider& provider, const Operation& operation, const Arguments& call, void* stream) {
  const Platform* platform = provider.platform();
  if (platform == nullptr && provider.device_type() == HARKEN_CPU) {
    check_values(operation, call);
  } else if (checks_device_values()) {
    if (platform == nullptr)
      fail_unsupported("HARKEN_CHECK needs a build with a native provider for ", operation.device);
    // Waiting would break a capture.
    if (platform->capture_id(operation.device.index, stream) == 0)
      check_device_values(operation, call, *platform, stream);
  }
}

// Calls `launch` with the context's resources, and borrows the workspace if it lacks one.
template <typename Launch>
void with_scratch(const Provider& provider, Device device, const harken_context& context, size_t workspace_bytes,
                  Launch launch) {
  Interrupt interrupt(context);
  Resources resources{context.stream, context.control, context.workspace, &interrupt};
  if (resources.workspace != nullptr || workspace_bytes == 0) return launch(resources);
  const Platform* platform = provider.platform();
  if (platform == nullptr) {
    std::vector<std::byte> memory(workspace_bytes);
    resources.workspace = memory.data();
    return launch(resources);
  }
  const auto give_back = [&](void* memory) { platform->give_back(device.index, context.stream, memory); };
  const std::unique_ptr<void, decltype(give_back)> loan(platform->borrow(device.index, context.stream, workspace_bytes),
                                                        give_back);
  resources.workspace = loan.get();
  launch(resources);
}

size_t turned_query_bytes(const CachedProblem& cached) {
  return cached.append.q.pages * cached.problem.q.page_stride * float_bytes(cached.problem.dtype);
}

}  // namespace

const Provider& find_provider(ProviderList providers, const char* name, const char* argument) {
  for (const Provider* provider : providers) {
    if (std::string_view(name) == provider->name()) return *provider;
  }
  std::string known;
  for (const Provider* provider : providers) known.append(known.empty() ? "" : ", ").append(provider->name());
  fail_invalid(argument, " is \"", name, "\"; expected one of this build's providers: ", known);
}

const Provider& choose_provider(ProviderList providers, const Problem& problem, const char* name, Pass pass) {
  const char* forced = name != nullptr ? name : environment("HARKEN_PROVIDER");
  if (name != nullptr || *forced != '\0') {
    const Provider& provider = find_provider(providers, forced, name != nullptr ? "provider" : "HARKEN_PROVIDER");
    if (!refusal_of(provider, problem, pass)) return provider;
    fail_unsupported(forced, " cannot run this call on ", problem.device, ": ",
                     reason_against(provider, problem, pass));
  }
  for (size_t index = 0; index < providers.size(); ++index) {
    const Provider& provider = *providers[index];
    if (needs_waiver(provider, problem) || refusal_of(provider, problem, pass)) continue;
    if (provider.is_slow_fallback() && problem.sequences > 0)
      warn_of_fallback(provider, providers.first(index), problem, pass);
    return provider;
  }
  fail_unsupported("no provider can run this call on ", problem.device, " (", reasons_against(providers, problem, pass),
                   ')');
}

const char* take_warning() { return pending_warning != nullptr ? pending_warning.exchange(nullptr) : nullptr; }

const Provider& choose_provider(ProviderList providers, Device device, const char* name) {
  // An empty cache call of the plainest kind leaves a native provider only the device to refuse.
  Problem problem;
  problem.device = device;
  problem.dtype = HARKEN_BFLOAT16;
  problem.cache.given = true;
  problem.q = problem.k = problem.v = problem.out = {.column_stride = 1, .heads = 1, .columns = 64};
  return choose_provider(providers, problem, name);
}

size_t needed_workspace(const Provider& provider, const Problem& problem) {
  return problem.out.empty() ? 0 : provider.workspace_bytes(problem);
}

size_t needed_workspace(const Provider& provider, const CachedProblem& cached) {
  constexpr size_t kCacheLine = 128;
  return divide_up(needed_workspace(provider, cached.problem), kCacheLine) * kCacheLine + turned_query_bytes(cached);
}

void run_forward(ProviderList providers, const harken_forward_args& args, const harken_options& options,
                 const harken_context& context) {
  const Problem problem = validate(args, options);
  const Dropout dropout = validate_dropout(args, options, problem);
  check_overlap(args, options);
  const Provider& provider = choose_provider(providers, problem, context.provider, forward_pass(problem, dropout));
  const size_t workspace_bytes = needed_workspace(provider, problem);
  check_scratch(context, workspace_bytes);
  check_values_if_due(provider, problem, ForwardArguments(args), context.stream);
  if (problem.out.empty() && dropout.s_dmask.empty()) return;
  with_scratch(provider, problem.device, context, workspace_bytes, [&](const Resources& resources) {
    if (dropout.active()) return provider.trainer()->forward_with_dropout(problem, dropout, resources);
    provider.forward(problem, resources);
  });
}

void run_backward(ProviderList providers, const harken_backward_args& args, const harken_options& options,
                  const harken_context& context) {
  const BackwardProblem backward = validate(args, options);
  check_overlap(args, options);
  const Problem& problem = backward.problem;
  const Provider& provider = choose_provider(providers, problem, context.provider, Pass::kBackward);
  const size_t workspace_bytes =
      provider.trainer()->backward_workspace_bytes(problem, backward.dropout, backward.gradients);
  check_scratch(context, workspace_bytes);
  check_values_if_due(provider, problem, ForwardArguments(args), context.stream);
  with_scratch(provider, problem.device, context, workspace_bytes, [&](const Resources& resources) {
    provider.trainer()->backward(problem, backward.dropout, backward.gradients, resources);
  });
}

void run_kvcache(ProviderList providers, const harken_kvcache_args& args, const harken_options& options,
                 const harken_context& context) {
  CachedProblem cached = validate(args, options);
  check_overlap(args, options);
  Problem& problem = cached.problem;
  const Provider& provider = choose_provider(providers, problem, context.provider);
  const size_t workspace_bytes = needed_workspace(provider, cached);
  check_scratch(context, workspace_bytes);
  check_values_if_due(provider, problem, ForwardArguments(args), context.stream);
  if (problem.out.empty()) {
    if (!cached.append.empty()) provider.append(problem, cached.append, context.stream);
    return;
  }
  with_scratch(provider, problem.device, context, workspace_bytes, [&](const Resources& resources) {
    if (!cached.append.q.empty()) {
      problem.q.data = static_cast<std::byte*>(resources.workspace) + (workspace_bytes - turned_query_bytes(cached));
    }
    if (!cached.append.empty()) provider.append(problem, cached.append, resources.stream);
    provider.forward(problem, resources);
  });
}

void run_scatter(ProviderList providers, const harken_scatter_args& args, const harken_context& context) {
  const Scatter scatter = validate(args);
  check_overlap(args);
  const Provider& provider = choose_provider(providers, scatter.device, context.provider);
  check_values_if_due(provider, scatter, args, context.stream);
  if (!scatter.k.empty() && !scatter.k_cache.empty()) provider.scatter(scatter, context.stream);
}

void run_merge(ProviderList providers, const harken_merge_args& args, const harken_context& context) {
  const Merge merge = validate(args);
  check_overlap(args);
  const Provider& provider = choose_provider(providers, merge.device, context.provider);
  if (!merge.merged.out.empty()) provider.merge(merge, context.stream);
}

}  // namespace harken
