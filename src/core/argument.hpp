// A caller's tensor under the name that messages give it, with the checks that any operation makes of one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "core/message.hpp"

namespace harken {

inline constexpr const char* kFloatsOrFp8 = "float16, bfloat16, float32, float8_e4m3fn or float8_e5m2";
inline constexpr const char* kMaskTypes = "bool, float16, bfloat16 or float32";

class Argument {
 public:
  // One that is not given.
  constexpr explicit Argument(const char* field) : tensor_(&kAbsent), name_(field) {}
  Argument(const harken_tensor& tensor, const char* field)
      : tensor_(&tensor), name_(tensor.name != nullptr ? tensor.name : field) {}

  const harken_tensor& tensor() const { return *tensor_; }
  const char* name() const { return name_; }
  bool given() const { return tensor_->dtype != HARKEN_ABSENT; }
  explicit operator bool() const { return given(); }
  void* data() const { return tensor_->data; }
  harken_dtype dtype() const { return static_cast<harken_dtype>(tensor_->dtype); }
  Device device() const {
    return {tensor_->device_type, tensor_->device_type == HARKEN_CPU ? 0 : tensor_->device_index};
  }
  int rank() const { return tensor_->rank; }
  int64_t size(int axis) const { return tensor_->shape[axis]; }
  int64_t stride(int axis) const { return tensor_->strides[axis]; }
  std::span<const int64_t> shape() const { return {tensor_->shape, static_cast<size_t>(rank())}; }
  std::span<const int64_t> strides() const { return {tensor_->strides, static_cast<size_t>(rank())}; }
  bool empty() const { return std::ranges::count(shape(), 0) > 0; }
  int element_bytes() const { return dtype_bytes(dtype()); }
  bool has_shape(std::initializer_list<int64_t> sizes) const { return std::ranges::equal(shape(), sizes); }

  // One of these comes first: the accessors trust the dtype and the rank.
  void require_floats(const Argument& beside) const {
    require_tensor(beside, HARKEN_FLOAT16, HARKEN_FLOAT32, "float16, bfloat16 or float32");
  }
  void require_floats_or_fp8(const Argument& beside) const {
    if (!is_fp8(tensor_->dtype)) return require_tensor(beside, HARKEN_FLOAT16, HARKEN_FLOAT32, kFloatsOrFp8);
    require_tensor(beside, HARKEN_FLOAT8_E4M3, HARKEN_FLOAT8_E5M2, kFloatsOrFp8);
  }
  void require_float32(const Argument& beside) const {
    require_tensor(beside, HARKEN_FLOAT32, HARKEN_FLOAT32, "float32");
  }
  void require_integers(const Argument& beside) const {
    require_tensor(beside, HARKEN_INT32, HARKEN_INT64, "int32 or int64");
  }
  void require_mask(const Argument& beside) const {
    if (tensor_->dtype == HARKEN_BOOL) return require_tensor(beside, HARKEN_BOOL, HARKEN_BOOL, kMaskTypes);
    require_tensor(beside, HARKEN_FLOAT16, HARKEN_FLOAT32, kMaskTypes);
  }
  void require_bytes(const Argument& beside) const { require_tensor(beside, HARKEN_UINT8, HARKEN_UINT8, "uint8"); }

  void require_same_dtype(const Argument& other) const {
    if (dtype() != other.dtype()) {
      fail_invalid(name_, " has dtype ", DtypeName{dtype()}, " but ", other.name_, " has dtype ",
                   DtypeName{other.dtype()});
    }
  }

  void require_shape(std::initializer_list<int64_t> sizes) const {
    if (!has_shape(sizes)) fail_shape(ShapeText{sizes});
  }

  // A size that a Problem holds in 32 bits.
  int32_t count(int axis, int64_t spare = 0) const {
    if (size(axis) - spare > INT32_MAX) {
      fail_unsupported(name_, " has shape ", ShapeText{shape()}, "; sizes up to ", INT32_MAX, " are supported");
    }
    return static_cast<int32_t>(size(axis) - spare);
  }

  template <typename... Parts>
  [[noreturn]] void fail_shape(Parts... expected) const {
    fail_invalid(name_, " has shape ", ShapeText{shape()}, "; expected ", expected...);
  }

 private:
  void require_tensor(const Argument& beside, int32_t first_dtype, int32_t last_dtype, const char* dtypes) const {
    if (!given()) fail_invalid(name_, " is missing");
    if (tensor_->dtype < first_dtype || tensor_->dtype > last_dtype) {
      fail_invalid(name_, " has dtype ", DtypeName{tensor_->dtype}, "; expected ", dtypes);
    }
    if (rank() < 0 || rank() > HARKEN_MAX_RANK) {
      fail_invalid(name_, " has ", rank(), " dimensions; expected at most ", HARKEN_MAX_RANK);
    }
    if (std::ranges::any_of(shape(), [](int64_t size) { return size < 0; })) fail_shape("no negative size");
    if (device().type <= 0 || device().index < 0) fail_invalid(name_, " is on ", device(), ", which is not a device");
    if (device() != beside.device()) {
      fail_invalid(name_, " is on ", device(), " but ", beside.name_, " is on ", beside.device());
    }
    if (data() == nullptr && !empty()) fail_invalid(name_, " has shape ", ShapeText{shape()}, " but its data is NULL");
    if ((reinterpret_cast<uintptr_t>(data()) & (element_bytes() - 1)) != 0 && !empty()) {
      fail_invalid(name_, " starts at address ", data(), "; expected a multiple of ", element_bytes(), " for ",
                   DtypeName{dtype()});
    }
  }

  static constexpr harken_tensor kAbsent{};

  const harken_tensor* tensor_;
  const char* name_;
};

inline void require_with(const Argument& argument, const Argument& needed) {
  if (argument.given() && !needed.given())
    fail_invalid(argument.name(), " needs ", needed.name(), ", which is missing");
}

}  // namespace harken
