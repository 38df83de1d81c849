#include "tensors.hpp"

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <sstream>
#include <string>

#include "dlpack.hpp"
#include "errors.hpp"
#include "harken/harken.h"
#include "libtorch.hpp"

namespace harken::python {
namespace {

template <typename... Parts>
[[noreturn]] void refuse(const char* name, const Parts&... complaint) {
  std::ostringstream message;
  ((message << name << ' ') << ... << complaint);
  fail(HARKEN_INVALID_ARGUMENT, message.str());
}

[[noreturn]] void refuse_shape(const char* name, const dlpack::Tensor& tensor, const char* expected) {
  std::ostringstream shape;
  for (int32_t axis = 0; axis < tensor.rank; ++axis) shape << (axis == 0 ? "" : ", ") << tensor.shape[axis];
  refuse(name, "has shape [", shape.str(), "]; expected ", expected);
}

std::string type_name(dlpack::Type type) {
  // DLPack's kinds in order. All later ones are narrow floats.
  static constexpr std::array kKinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  std::ostringstream name;
  name << (type.kind < kKinds.size() ? kKinds[type.kind] : "float");
  if (type.kind != dlpack::kBool) name << int{type.bits};
  if (type.lanes != 1) name << 'x' << type.lanes;
  return name.str();
}

harken_dtype dtype_of(dlpack::Type type, const char* name, Use use) {
  if (type.lanes == 1) {
    if (type.kind == dlpack::kBfloat && type.bits == 16) return HARKEN_BFLOAT16;
    if (type.kind == dlpack::kFloat && type.bits == 16) return HARKEN_FLOAT16;
    if (type.kind == dlpack::kFloat && type.bits == 32) return HARKEN_FLOAT32;
    if (type.kind == dlpack::kInt && type.bits == 32) return HARKEN_INT32;
    if (type.kind == dlpack::kInt && type.bits == 64) return HARKEN_INT64;
    if (type.kind == dlpack::kUint && type.bits == 8 && use == Use::kRemainder) return HARKEN_UINT8;
  }
  if (use == Use::kRemainder) refuse(name, "has dtype ", type_name(type), "; expected uint8");
  refuse(name, "has dtype ", type_name(type), "; expected ",
         use == Use::kIndices ? "int32 or int64" : "float16, bfloat16 or float32");
}

int64_t stride_of(const dlpack::Tensor& tensor, int32_t axis) {
  if (tensor.strides != nullptr) return tensor.strides[axis];
  int64_t stride = 1;
  for (int32_t inner = axis + 1; inner < tensor.rank; ++inner) stride *= tensor.shape[inner];
  return stride;
}

// The whole of `source`, or its slice at `index` along `sliced_axis`.
harken_tensor convert(const dlpack::Tensor& source, const char* name, Use use, int32_t sliced_axis = -1,
                      int64_t index = 0) {
  harken_tensor tensor{};
  tensor.name = name;
  tensor.dtype = dtype_of(source.type, name, use);
  tensor.device_type = source.device_type;
  tensor.device_index = source.device_index;
  auto offset = static_cast<int64_t>(source.byte_offset);
  for (int32_t axis = 0; axis < source.rank; ++axis) {
    if (axis == sliced_axis) {
      offset += index * stride_of(source, axis) * (source.type.bits / 8);
    } else {
      tensor.shape[tensor.rank] = source.shape[axis];
      tensor.strides[tensor.rank++] = stride_of(source, axis);
    }
  }
  if (source.data != nullptr) tensor.data = static_cast<std::byte*>(source.data) + offset;
  return tensor;
}

const dlpack::Exchange* exchange_of(nb::handle framework) {
  const nb::object capsule = framework.attr(HARKEN_NAME("exchange"));
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* exchange = static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return exchange->major == dlpack::kMajorVersion && exchange->view != nullptr ? exchange : nullptr;
}

bool is_true(const nb::object& flag) { return flag.ptr() == Py_True; }

const Libtorch& libtorch_of(nb::handle tensor) {
  static std::optional<Libtorch> libtorch;  // The GIL guards it: a static's own lock could deadlock with the GIL.
  if (!libtorch) libtorch = Libtorch(tensor);
  return *libtorch;
}

// If so, Framework.check would find nothing to refuse in this PyTorch tensor.
bool is_all_in_its_view(const Libtorch& libtorch, nb::handle object, const dlpack::Tensor& tensor) {
  if (!libtorch.is_usable() || libtorch.is_neg(object)) return false;
  int64_t elements = 1;
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return true;
    elements += (tensor.shape[axis] - 1) * stride_of(tensor, axis);
  }
  const uintptr_t first = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  return libtorch.has_memory(object, first, elements, tensor.type.bits / 8);
}

}  // namespace

void make_row_major(harken_tensor& tensor) {
  uint64_t stride = 1;  // Unsigned, since the shape has not been validated yet and may overflow.
  for (int32_t axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(tensor.shape[axis]);
  }
}

TensorReader::TensorReader(nb::handle framework_of, nb::handle q)
    : framework_of_(framework_of),
      q_(q),
      framework_(framework_of(q.type())),
      plain_type_(framework_.attr(HARKEN_NAME("plain_type"))),
      exchange_(exchange_of(framework_)) {
  if (exchange_ == nullptr) stream_ = PyLong_AsVoidPtr(framework_.attr("stream")(q).ptr());
}

harken_tensor TensorReader::read(nb::handle object, const char* name, Use use) {
  const dlpack::Tensor source = view(object, name, use);
  if (source.rank > HARKEN_MAX_RANK) refuse_shape(name, source, "at most 4 dimensions");
  return convert(source, name, use);
}

harken_tensor TensorReader::read_optional(nb::handle object, const char* name, Use use) {
  return object.is_none() ? harken_tensor{} : read(object, name, use);
}

void TensorReader::read_stack(nb::handle object, const char* name, const Stack& stack) {
  const dlpack::Tensor source = view(object, name, Use::kValues);
  const int32_t axis = stack.rank - 3;
  if (source.rank != stack.rank || source.shape[axis] != std::ssize(stack.parts)) {
    refuse_shape(name, source, stack.layout);
  }
  int64_t index = 0;
  for (harken_tensor* part : stack.parts) *part = convert(source, name, Use::kValues, axis, index++);
}

void TensorReader::mark_written() const {
  for (const nb::handle object : std::span(written_).first(written_count_)) {
    if (exchange_ != nullptr && object.type().is(plain_type_) && libtorch_of(object).is_usable()) {
      libtorch_of(object).increment_version(object);
    } else {
      framework_of_(object.type()).attr("mark_written")(object);
    }
  }
}

dlpack::Tensor TensorReader::view(nb::handle object, const char* name, Use use) {
  const nb::object framework = object.type().is(q_.type()) ? framework_ : framework_of_(object.type());
  const bool is_q = object.is(q_);
  if (use == Use::kResult) written_.at(written_count_++) = object;
  if (!object.type().is(plain_type_)) object = owners_.emplace_back(framework.attr("unwrap")(name, object));
  if (exchange_ != nullptr && framework.is(framework_)) return view_directly(object, name, use, is_q);
  return view_exported(framework, object, name, use);
}

// PyTorch's way in, with no Python code on the usual path.
dlpack::Tensor TensorReader::view_directly(nb::handle object, const char* name, Use use, bool is_q) {
  dlpack::Tensor tensor{};
  if (exchange_->view(object.ptr(), &tensor) != 0) {
    PyErr_Clear();  // The slower way says what is wrong.
    return view_exported(framework_, object, name, use);
  }
  const Libtorch& libtorch = libtorch_of(object);
  if (tensor.device_type == HARKEN_EXTENSION_DEVICE || !is_all_in_its_view(libtorch, object, tensor)) {
    framework_.attr("check")(name, object);
  } else if (libtorch.requires_grad(object)) {
    framework_.attr(HARKEN_NAME("refuse_gradient"))(name, object);
  }
  if (!is_q || tensor.device_type == HARKEN_CPU) return tensor;
  if (tensor.device_type == HARKEN_EXTENSION_DEVICE) {  // The exchange knows only PyTorch's own devices.
    stream_ = PyLong_AsVoidPtr(framework_.attr("stream")(object).ptr());
  } else if (exchange_->current_stream(tensor.device_type, tensor.device_index, &stream_) != 0) {
    throw nb::python_error();
  }
  return tensor;
}

dlpack::Tensor TensorReader::view_exported(nb::handle framework, nb::handle object, const char* name, Use use) {
  if (use == Use::kResult) framework.attr("check_mutable")(name, object);
  const nb::object exported = framework.attr("export")(name, object, nb::steal(PyLong_FromVoidPtr(stream_)));
  // Unconsumed, a capsule frees its tensor when it is dropped.
  PyObject* capsule = owners_.emplace_back(exported[0]).ptr();
  dlpack::Tensor tensor{};
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    tensor = *static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  } else if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    const auto* versioned = static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    if (versioned->major != dlpack::kMajorVersion) {
      refuse(name, "uses DLPack ", versioned->major, "; expected DLPack 1");
    }
    if (use == Use::kResult && (versioned->flags & (dlpack::kReadOnly | dlpack::kCopied)) != 0) {
      refuse(name, "is read-only; expected a tensor that can be written in place");
    }
    tensor = versioned->tensor;
  } else {
    refuse(name, "has a __dlpack__ that returned no DLPack capsule");
  }
  if (is_true(exported[1])) tensor.type.kind = dlpack::kBfloat;
  return tensor;
}

}  // namespace harken::python
