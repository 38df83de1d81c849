#include "tensors.hpp"

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <sstream>
#include <string>

#include "core/message.hpp"
#include "libtorch.hpp"

namespace harken::python {
namespace {

[[noreturn]] void refuse_shape(const char* name, const DLTensor& tensor, const char* expected) {
  fail_invalid(name, " has shape ", ShapeText{{tensor.shape, static_cast<size_t>(tensor.ndim)}}, "; expected ",
               expected);
}

std::string type_name(DLDataType type) {
  // DLPack's kinds in order, and then the formats of its kinds of FP8. All later ones are narrower floats.
  static constexpr std::array kKinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  static constexpr std::array kFormats{"e3m4",     "e4m3", "e4m3b11fnuz", "e4m3fn",
                                       "e4m3fnuz", "e5m2", "e5m2fnuz",    "e8m0fnu"};
  std::ostringstream name;
  name << (type.code < kKinds.size() ? kKinds[type.code] : "float");
  if (type.code != kDLBool) name << int{type.bits};
  if (const size_t format = type.code - kKinds.size(); format < kFormats.size()) name << '_' << kFormats[format];
  if (type.lanes != 1) name << 'x' << type.lanes;
  return name.str();
}

harken_dtype dtype_of(DLDataType type, const char* name, FieldKind kind) {
  if (type.lanes == 1) {
    if (type.code == kDLBfloat && type.bits == 16) return HARKEN_BFLOAT16;
    if (type.code == kDLFloat && type.bits == 16) return HARKEN_FLOAT16;
    if (type.code == kDLFloat && type.bits == 32) return HARKEN_FLOAT32;
    if (type.code == kDLInt && type.bits == 32) return HARKEN_INT32;
    if (type.code == kDLInt && type.bits == 64) return HARKEN_INT64;
    if (type.code == kDLFloat8_e4m3fn && type.bits == 8) return HARKEN_FLOAT8_E4M3;
    if (type.code == kDLFloat8_e5m2 && type.bits == 8) return HARKEN_FLOAT8_E5M2;
    if (type.code == kDLUInt && type.bits == 8 && kind == FieldKind::kBytes) return HARKEN_UINT8;
    if (type.code == kDLBool && type.bits == 8 && kind == FieldKind::kMask) return HARKEN_BOOL;
  }
  fail_invalid(name, " has dtype ", type_name(type), "; expected ",
               kind == FieldKind::kBytes     ? "uint8"
               : kind == FieldKind::kMask    ? kMaskTypes
               : kind == FieldKind::kDescale ? "float32"
               : kind == FieldKind::kFloats
                   ? "float16, bfloat16 or float32, or for keys, values and queries float8_e4m3fn or float8_e5m2"
                   : "int32 or int64");
}

int64_t stride_of(const DLTensor& tensor, int32_t axis) {
  if (tensor.strides != nullptr) return tensor.strides[axis];
  int64_t stride = 1;
  for (int32_t inner = axis + 1; inner < tensor.ndim; ++inner) stride *= tensor.shape[inner];
  return stride;
}

// The whole of `source`, or its slice at `index` along `sliced_axis`. Sizes and strides past the rank are zero.
void convert(const DLTensor& source, const char* name, FieldKind kind, harken_tensor& tensor,
             int32_t sliced_axis = HARKEN_MAX_RANK + 1, int64_t index = 0) {
  const bool is_sliced = sliced_axis < source.ndim;
  const int64_t offset = is_sliced ? index * stride_of(source, sliced_axis) * (source.dtype.bits / 8) : 0;
  tensor.data = source.data == nullptr ? nullptr : static_cast<std::byte*>(source.data) + source.byte_offset + offset;
  tensor.dtype = dtype_of(source.dtype, name, kind);
  tensor.device_type = source.device.device_type;
  tensor.device_index = source.device.device_id;
  tensor.rank = is_sliced ? source.ndim - 1 : source.ndim;
  tensor.name = name;
  for (int32_t axis = 0; axis < HARKEN_MAX_RANK; ++axis) {
    const int32_t from = axis < sliced_axis ? axis : axis + 1;
    tensor.shape[axis] = from < source.ndim ? source.shape[from] : 0;
    tensor.strides[axis] = from < source.ndim ? stride_of(source, from) : 0;
  }
}

const DLPackExchangeAPI* exchange_of(nb::handle framework) {
  const nb::object capsule = framework.attr(HARKEN_NAME("exchange"));
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* exchange = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return exchange->header.version.major == DLPACK_MAJOR_VERSION && exchange->dltensor_from_py_object_no_sync != nullptr
             ? exchange
             : nullptr;
}

const Libtorch& libtorch_of(nb::handle tensor) {
  static std::optional<Libtorch> libtorch;  // The GIL guards it: a static's own lock could deadlock with the GIL.
  if (!libtorch) libtorch = Libtorch(tensor);
  return *libtorch;
}

// If so, Framework.check would find nothing to refuse in this PyTorch tensor.
bool is_all_in_its_view(const Libtorch& libtorch, nb::handle object, const DLTensor& tensor) {
  if (!libtorch.is_usable() || libtorch.is_neg(object)) return false;
  int64_t elements = 1;
  for (int32_t axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] == 0) return true;
    elements += (tensor.shape[axis] - 1) * stride_of(tensor, axis);
  }
  const uintptr_t first = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  return libtorch.has_memory(object, first, elements, tensor.dtype.bits / 8);
}

}  // namespace

TensorReader::TensorReader(nb::handle framework_of, nb::handle q)
    : framework_of_(framework_of),
      q_(q),
      framework_(framework_of(q.type())),
      plain_type_(framework_.attr(HARKEN_NAME("plain_type"))),
      exchange_(exchange_of(framework_)) {
  if (exchange_ == nullptr) stream_ = PyLong_AsVoidPtr(framework_.attr("stream")(q).ptr());
}

const harken_tensor& TensorReader::read(nb::handle object, const char* name, FieldKind kind, bool is_written) {
  const DLTensor source = view(object, name, is_written);
  if (source.ndim > HARKEN_MAX_RANK) refuse_shape(name, source, "at most 4 dimensions");
  harken_tensor& tensor = add_description();
  convert(source, name, kind, tensor);
  return tensor;
}

const harken_tensor* TensorReader::read_stack(nb::handle object, const char* name, bool is_written,
                                              const Stack& stack) {
  const DLTensor source = view(object, name, is_written);
  const int32_t axis = stack.rank - 3;
  if (source.ndim != stack.rank || source.shape[axis] != stack.parts) {
    refuse_shape(name, source, stack.layout);
  }
  for (int32_t part = 0; part < stack.parts; ++part)
    convert(source, name, FieldKind::kFloats, add_description(), axis, part);
  return &descriptions_[described_ - stack.parts];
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

DLTensor TensorReader::view(nb::handle object, const char* name, bool is_written) {
  const nb::object framework = object.type().is(q_.type()) ? framework_ : framework_of_(object.type());
  const bool is_q = object.is(q_);
  if (is_written) written_.at(written_count_++) = object;
  if (!object.type().is(plain_type_)) object = owners_.emplace_back(framework.attr("unwrap")(name, object));
  if (exchange_ != nullptr && framework.is(framework_)) return view_directly(object, name, is_written, is_q);
  return view_exported(framework, object, name, is_written);
}

// PyTorch's way in, with no Python code on the usual path.
DLTensor TensorReader::view_directly(nb::handle object, const char* name, bool is_written, bool is_q) {
  DLTensor tensor;
  if (exchange_->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    PyErr_Clear();  // The slower way says what is wrong.
    return view_exported(framework_, object, name, is_written);
  }
  const Libtorch& libtorch = libtorch_of(object);
  if (tensor.device.device_type == kDLExtDev || !is_all_in_its_view(libtorch, object, tensor)) {
    framework_.attr("check")(name, object);
  } else if (libtorch.requires_grad(object)) {
    framework_.attr(HARKEN_NAME("refuse_gradient"))(name, object);
  }
  if (!is_q || tensor.device.device_type == kDLCPU) return tensor;
  if (tensor.device.device_type == kDLExtDev) {  // The exchange knows only PyTorch's own devices.
    stream_ = PyLong_AsVoidPtr(framework_.attr("stream")(object).ptr());
  } else if (exchange_->current_work_stream(tensor.device.device_type, tensor.device.device_id, &stream_) != 0) {
    throw nb::python_error();
  }
  return tensor;
}

DLTensor TensorReader::view_exported(nb::handle framework, nb::handle object, const char* name, bool is_written) {
  if (is_written) framework.attr("check_mutable")(name, object);
  const nb::object exported = framework.attr("export")(name, object, nb::steal(PyLong_FromVoidPtr(stream_)));
  // Unconsumed, a capsule frees its tensor when it is dropped.
  PyObject* capsule = owners_.emplace_back(exported[0]).ptr();
  DLTensor tensor;
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    tensor = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"))->dl_tensor;
  } else if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    const auto* versioned = static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    if (versioned->version.major != DLPACK_MAJOR_VERSION) {
      fail_invalid(name, " uses DLPack ", versioned->version.major, "; expected DLPack 1");
    }
    if (is_written && (versioned->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0) {
      fail_invalid(name, " is read-only; expected a tensor that can be written in place");
    }
    tensor = versioned->dl_tensor;
  } else {
    fail_invalid(name, " has a __dlpack__ that returned no DLPack capsule");
  }
  if (!exported[1].is_none()) tensor.dtype.code = nb::cast<uint8_t>(exported[1]);
  return tensor;
}

}  // namespace harken::python
