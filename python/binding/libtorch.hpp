// What DLPack does not carry of a PyTorch tensor, asked of the loaded PyTorch directly: its Python methods would add
// microseconds to each call. Where a symbol or the layout is not as expected, harken/torch/_framework.py does it.
#pragma once

#include <dlfcn.h>
#include <nanobind/nanobind.h>

#include <cstdint>

namespace harken::python {

class Libtorch {
 public:
  // `sample` is any PyTorch tensor.
  explicit Libtorch(nanobind::handle sample) {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [library]<typename Function>(Function*& function, const char* symbol) {
      function = reinterpret_cast<Function*>(dlsym(library, symbol));
      return function != nullptr;
    };
    usable_ = library != nullptr && *tensor_of(sample) == PyLong_AsVoidPtr(nanobind::getattr(sample, "_cdata").ptr()) &&
              find(storage_bytes_, "aoti_torch_get_storage_size") &&
              find(storage_offset_, "aoti_torch_get_storage_offset") &&
              find(is_neg_, "_ZN2at6native6is_negERKNS_6TensorE") &&
              find(is_inference_, "_ZN2at6native12is_inferenceERKNS_6TensorE") &&
              find(bump_version_, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE") &&
              find(requires_grad_, "_ZNK3c1010TensorImpl13requires_gradEv");
  }

  // The others may be called only if this holds.
  bool is_usable() const { return usable_; }

  bool requires_grad(nanobind::handle object) const { return usable_ && requires_grad_(*tensor_of(object)); }
  bool is_neg(nanobind::handle object) const { return is_neg_(tensor_of(object)); }

  // Whether its storage holds so many elements from `first` on. FSDP, for one, frees that of a tensor that it keeps.
  bool has_memory(nanobind::handle object, uintptr_t first, int64_t elements, int64_t element_bytes) const {
    int64_t bytes = 0, offset = 0;
    return storage_bytes_(tensor_of(object), &bytes) == 0 && storage_offset_(tensor_of(object), &offset) == 0 &&
           first > static_cast<uintptr_t>(offset * element_bytes) && (offset + elements) * element_bytes <= bytes;
  }

  void increment_version(nanobind::handle object) const {
    if (!is_inference_(tensor_of(object))) bump_version_(tensor_of(object));
  }

 private:
  // The address of an at::Tensor, which is a pointer to a TensorImpl and comes first in its Python object.
  using Tensor = void* const*;
  static Tensor tensor_of(nanobind::handle object) { return reinterpret_cast<Tensor>(object.ptr() + 1); }

  bool usable_ = false;
  int32_t (*storage_bytes_)(Tensor, int64_t*) = nullptr;
  int32_t (*storage_offset_)(Tensor, int64_t*) = nullptr;
  bool (*is_neg_)(Tensor) = nullptr;
  bool (*is_inference_)(Tensor) = nullptr;
  void (*bump_version_)(Tensor) = nullptr;
  bool (*requires_grad_)(void* implementation) = nullptr;
};

}  // namespace harken::python
