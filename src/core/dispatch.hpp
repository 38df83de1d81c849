// From a problem to the provider that runs it. Failures are thrown as Failure.
#pragma once

#include "core/registry.hpp"

namespace harken {

// Read on every call, so that a program can change it as it runs. Empty if unset.
const char* environment(const char* variable);

// `argument` is what an error calls the name's source.
const Provider& find_provider(ProviderList providers, const char* name, const char* argument = "provider");

// The one named, else the one named by HARKEN_PROVIDER, else the best that has the problem's features and takes it.
const Provider& choose_provider(ProviderList providers, const Problem& problem, const char* name);

// The same for the operations other than attention, which come with Feature::kCache.
const Provider& choose_provider(ProviderList providers, Device device, const char* name);

// What automatic choice has to say since this was last asked, or null. It speaks once in a process.
const char* take_warning();

}  // namespace harken
