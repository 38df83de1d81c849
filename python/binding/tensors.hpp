// Views of Python tensors. What differs between frameworks is in their subclasses of harken._frameworks.Framework.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/call.hpp"
#include "harken/harken.h"

// An attribute's name, made once. A plain literal would be converted and hashed on every call.
#define HARKEN_NAME(text)                                            \
  ([] {                                                              \
    static PyObject* const kName = PyUnicode_InternFromString(text); \
    return nanobind::handle(kName);                                  \
  }())

namespace harken::python {

namespace nb = nanobind;

// Tensors stacked along the third axis from the end, as in qkv [..., 3, H, D].
struct Stack {
  int32_t parts;
  int32_t rank;        // With that axis.
  const char* layout;  // For error messages.
};

// Reads the tensors of one call and keeps their views and descriptions. The call runs on the stream of `q`, its first
// tensor.
class TensorReader {
 public:
  TensorReader(nb::handle framework_of, nb::handle q);

  const harken_tensor& read(nb::handle object, const char* name, FieldKind kind, bool is_written = false);
  // Returns the first part, which the others follow.
  const harken_tensor* read_stack(nb::handle object, const char* name, bool is_written, const Stack& stack);
  // Room for one that is not read.
  harken_tensor& add_description() { return descriptions_.at(described_++); }

  // Tells their frameworks that the tensors read as written have changed.
  void mark_written() const;

  nb::handle framework() const { return framework_; }
  nb::handle first() const { return q_; }
  // Known once q has been read.
  void* stream() const { return stream_; }

 private:
  DLTensor view(nb::handle object, const char* name, bool is_written);
  DLTensor view_directly(nb::handle object, const char* name, bool is_written, bool is_q);
  DLTensor view_exported(nb::handle framework, nb::handle object, const char* name, bool is_written);

  nb::handle framework_of_;
  nb::handle q_;
  nb::object framework_;
  nb::object plain_type_;
  const DLPackExchangeAPI* exchange_ = nullptr;
  void* stream_ = nullptr;
  std::array<harken_tensor, kFieldCount> descriptions_;  // More than any call has tensors.
  size_t described_ = 0;
  std::vector<nb::object> owners_;
  std::array<nb::handle, 8> written_;  // No call writes more.
  size_t written_count_ = 0;
};

}  // namespace harken::python
