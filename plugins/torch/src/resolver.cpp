#include "resolver.hpp"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

namespace harken::torch_plugin {
namespace {

// The mangled name is the check: it holds the type of every parameter.
constexpr std::string_view kName = "_ZN5flash14mha_varlen_fwdE";
constexpr std::string_view kParameters =
    "RN2at6TensorERKS1_S4_RSt8optionalIS1_ES4_S4_S7_RS5_IS3_ES7_S7_iiffbbiifbS5_INS0_9GeneratorEE";

// The names of all its dynamic symbols, each ending in a zero.
std::string_view symbol_names(void* library) {
  const link_map* map = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&map));
  uintptr_t start = 0, size = 0;
  for (const auto* entry = map->l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_STRTAB) start = entry->d_un.d_ptr;
    if (entry->d_tag == DT_STRSZ) size = entry->d_un.d_val;
  }
  return {reinterpret_cast<const char*>(start), size};  // NOLINT(*-int-to-ptr)
}

}  // namespace

std::filesystem::path find_flash_attn(const std::filesystem::path& packages) {
  if (const char* named = std::getenv("HARKEN_FLASH_ATTN_LIBRARY"); named != nullptr && *named != '\0') return named;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(packages, unreadable)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("flash_attn_2_cuda.") && name.ends_with(".so")) return entry.path();
  }
  throw std::runtime_error("flash-attn's library is not in " + packages.string() +
                           ", and HARKEN_FLASH_ATTN_LIBRARY is not set");
}

void* resolve_mha_varlen_fwd(const std::filesystem::path& library) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY);
  if (handle == nullptr) throw std::runtime_error(std::string("flash-attn's library cannot be loaded: ") + dlerror());
  if (void* function = dlsym(handle, std::string(kName).append(kParameters).c_str())) return function;
  const std::string_view names = symbol_names(handle);
  const size_t other = names.find(kName);
  if (other == std::string_view::npos) throw std::runtime_error(library.string() + " has no flash::mha_varlen_fwd");
  throw std::runtime_error(library.string() + " has flash::mha_varlen_fwd with another signature: " + &names[other]);
}

}  // namespace harken::torch_plugin
