// From a Python dict to a Call: each item goes to the field of its name.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>

#include "core/call.hpp"
#include "tensors.hpp"

namespace harken::python {

// clang-format off
// The fields that only Python has, with the columns of core/fields.hpp.
// `form` is 3 if q is really qkv and 2 if k is really kv, and their gradients are stacked likewise.
#define HARKEN_PYTHON_FIELDS(X)                                 \
  X(form,               kHint, kBothPasses,       0, false)     \
  X(num_splits,         kHint, kCache,            0, false)     \
  X(return_softmax_lse, kFlag, kForward | kCache, 0, false)     \
  X(return_attn_probs,  kFlag, kForward,          0, false)     \
  X(will_train,         kFlag, kForward,          0, false)     \
  X(wants_dattn_mask,   kFlag, kBackward,         0, false)
// clang-format on

#define HARKEN_ALL_FIELDS(X) HARKEN_PYTHON_FIELDS(X) HARKEN_FIELDS(X)

// What a dict holds under each field's name, or null.
struct Items {
  explicit Items(nb::handle dict);

#define HARKEN_ITEM(name, ...) nb::handle name;
  HARKEN_ALL_FIELDS(HARKEN_ITEM)
#undef HARKEN_ITEM
};

inline bool is_given(nb::handle item) { return item.is_valid() && !item.is_none(); }

// Its reader keeps what its fields point to.
class PythonCall : public Call {
 public:
  PythonCall(nb::handle framework_of, op::Set operation, nb::handle dict);
  PythonCall(const PythonCall&) = delete;
  PythonCall& operator=(const PythonCall&) = delete;

  const Items items;
  TensorReader reader;
  int64_t form = 0;
  int64_t num_splits = 0;
  bool return_softmax_lse = false;
  bool return_attn_probs = false;
  bool wants_dattn_mask = false;  // It tells whoever allocates the gradients.

 private:
  void read_stacks();
  void read_stack(nb::handle item, const char* name, bool is_written, std::initializer_list<Argument*> parts);
  void read_tensor(const Field& field, nb::handle item, Argument& tensor);

  std::array<float, 3> descales_{};  // Those given as numbers, which become tensors of rank 0.
  size_t descale_count_ = 0;
};

// The table, as harken/_native.pyi describes it.
nb::list describe_fields();

// Calls a function of harken/_arguments.py, which converts a value or says what is wrong with it.
nb::object convert(const char* function, const char* name, nb::handle value);

}  // namespace harken::python
