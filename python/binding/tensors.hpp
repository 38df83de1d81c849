// Views of Python tensors. What differs between frameworks is in harken/_frameworks.py.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "dlpack.hpp"
#include "harken/harken.h"

// An attribute's name, made once. A plain literal would be converted and hashed on every call.
#define HARKEN_NAME(text)                                            \
  [] {                                                               \
    static PyObject* const kName = PyUnicode_InternFromString(text); \
    return nanobind::handle(kName);                                  \
  }()

namespace harken::python {

namespace nb = nanobind;

// kResult is written, and kRemainder is the bytes that are kept beside an `out`.
enum class Use : uint8_t { kValues, kIndices, kResult, kRemainder };

// Tensors stacked along the third axis from the end, as in qkv [..., 3, H, D].
struct Stack {
  std::span<harken_tensor* const> parts;
  int32_t rank;        // With that axis.
  const char* layout;  // For error messages.
};

void make_row_major(harken_tensor& tensor);

// Reads the tensors of one call and keeps their views alive. The call runs on the stream of `q`, its first tensor.
class TensorReader {
 public:
  TensorReader(nb::handle framework_of, nb::handle q);

  harken_tensor read(nb::handle object, const char* name, Use use);
  harken_tensor read_optional(nb::handle object, const char* name, Use use);
  void read_stack(nb::handle object, const char* name, const Stack& stack);

  // Tells their frameworks that the tensors read as kResult have changed.
  void mark_written() const;

  nb::handle framework() const { return framework_; }
  // Known once q has been read.
  void* stream() const { return stream_; }

 private:
  dlpack::Tensor view(nb::handle object, const char* name, Use use);
  dlpack::Tensor view_directly(nb::handle object, const char* name, Use use, bool is_q);
  dlpack::Tensor view_exported(nb::handle framework, nb::handle object, const char* name, Use use);

  nb::handle framework_of_;
  nb::handle q_;
  nb::object framework_;
  nb::object plain_type_;
  const dlpack::Exchange* exchange_ = nullptr;
  void* stream_ = nullptr;
  std::vector<nb::object> owners_;
  std::array<nb::handle, 4> written_;  // No call has more: dq, dk, dv and dsink.
  size_t written_count_ = 0;
};

}  // namespace harken::python
