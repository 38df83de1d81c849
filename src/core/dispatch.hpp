// From a call to the provider that runs it. Failures are thrown as Failure.
#pragma once

#include "core/registry.hpp"
#include "core/validate.hpp"

namespace harken {

// `argument` is what an error calls the name's source.
const Provider& find_provider(ProviderList providers, const char* name, const char* argument = "provider");

// Only a provider with a backward pass writes the remainder.
inline Pass forward_pass(const Problem& problem, const Dropout& dropout) {
  if (problem.out_remainder != nullptr) return Pass::kBackward;
  return dropout.active() ? Pass::kForwardWithDropout : Pass::kForward;
}

// The one named, else the one named by HARKEN_PROVIDER, else the best that supports the problem.
const Provider& choose_provider(ProviderList providers, const Problem& problem, const char* name,
                                Pass pass = Pass::kForward);

// What automatic choice has to say since this was last asked, or null. It speaks once in a process.
const char* take_warning();

// As choose_provider, for the operations other than attention, which any provider of the device has.
const Provider& choose_provider(ProviderList providers, Device device, const char* name);

// The workspace that run_forward asks of its caller.
size_t needed_workspace(const Provider& provider, const Problem& problem);

// Likewise for run_kvcache: the provider's own, then the turned queries.
size_t needed_workspace(const Provider& provider, const CachedProblem& cached);

// Each validates its call, checks its values where that is due, and runs it.
void run_forward(ProviderList providers, const harken_forward_args& args, const harken_options& options,
                 const harken_context& context);
void run_backward(ProviderList providers, const harken_backward_args& args, const harken_options& options,
                  const harken_context& context);
void run_kvcache(ProviderList providers, const harken_kvcache_args& args, const harken_options& options,
                 const harken_context& context);
void run_scatter(ProviderList providers, const harken_scatter_args& args, const harken_context& context);
void run_merge(ProviderList providers, const harken_merge_args& args, const harken_context& context);

}  // namespace harken
