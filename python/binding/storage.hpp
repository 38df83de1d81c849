// Whether a PyTorch tensor's storage still holds its elements, which DLPack does not say. FSDP, for one, resizes the
// storage of a tensor that keeps its shape.
#pragma once

#include <dlfcn.h>

#include <cstdint>

namespace harken::python {

// Asks PyTorch's C interface, since its Python methods would take a microsecond of each call.
class Storages {
 public:
  // PyTorch has been imported.
  Storages() {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return;
    bytes_ = reinterpret_cast<Query>(dlsym(library, "aoti_torch_get_storage_size"));
    offset_ = reinterpret_cast<Query>(dlsym(library, "aoti_torch_get_storage_offset"));
  }

  // `implementation` is the tensor's `_cdata`, and `elements` the distance from its first one to past its last.
  bool surely_hold(void* implementation, uintptr_t first, int64_t elements, int64_t element_bytes) const {
    int64_t bytes = 0, offset = 0;
    // A handle is the address of an at::Tensor, which is nothing but this pointer.
    if (bytes_ == nullptr || offset_ == nullptr || bytes_(&implementation, &bytes) != 0 ||
        offset_(&implementation, &offset) != 0) {
      return false;
    }
    const bool has_memory = first > static_cast<uintptr_t>(offset * element_bytes);
    return has_memory && (offset + elements) * element_bytes <= bytes;
  }

 private:
  using Query = int32_t (*)(void** tensor, int64_t* result);

  Query bytes_ = nullptr;
  Query offset_ = nullptr;
};

}  // namespace harken::python
