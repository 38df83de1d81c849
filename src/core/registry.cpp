#include "core/registry.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <string_view>
#include <vector>

#include "core/borrowed.hpp"
#include "core/message.hpp"

namespace harken {
namespace {

// Neither lists nor providers are ever freed: another thread may be in a call.
struct Extended {
  std::vector<const Provider*> providers;
  const Plugin* plugin;
  const Extended* earlier;
};
std::atomic<const Extended*> latest = nullptr;

}  // namespace

ProviderList all_providers() {
  const Extended* extended = latest.load(std::memory_order_acquire);
  return extended != nullptr ? extended->providers : built_providers();
}

void add_plugin(const Plugin& plugin) {
  if (std::string_view(plugin.version) != HARKEN_VERSION || plugin.layout_bytes != kPluginLayoutBytes) {
    fail_unsupported("the plug-in was built from other sources (version ", plugin.version,
                     ") than this harken " HARKEN_VERSION "; install it again");
  }
  static std::mutex adding;
  const std::lock_guard lock(adding);
  for (const Extended* known = latest; known != nullptr; known = known->earlier) {
    if (known->plugin == &plugin) return;
  }
  std::vector providers(all_providers().begin(), all_providers().end());
  for (const BorrowedKernel& kernel : std::span(plugin.kernels, plugin.count)) {
    providers.push_back(new BorrowedProvider(kernel));
  }
  std::ranges::stable_sort(providers, std::greater{}, &Provider::rank);
  latest = new Extended{std::move(providers), &plugin, latest};
}

void load_plugin(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  const void* plugin = library != nullptr ? dlsym(library, "harken_plugin") : nullptr;
  if (plugin == nullptr) fail_invalid("path is not a harken plug-in that can be loaded: ", dlerror());
  add_plugin(*static_cast<const Plugin*>(plugin));
}

const Platform* platform_of(int32_t device_type) {
  for (const Provider* provider : built_providers()) {
    if (provider->device_type() == device_type) return provider->platform();
  }
  return nullptr;
}

}  // namespace harken
