#include "read_call.hpp"

#include <array>
#include <string_view>

namespace harken::python {
namespace {

namespace rows {
using namespace op;
HARKEN_ALL_FIELDS(HARKEN_ROW)
}  // namespace rows

// Python keeps one object for all literals of the same text, so a name is found by its address.
class Names {
 public:
  using Member = nb::handle Items::*;

  Names() {
#define HARKEN_ADD(name, ...) add(PyUnicode_InternFromString(#name), &Items::name);
    HARKEN_ALL_FIELDS(HARKEN_ADD)
#undef HARKEN_ADD
  }

  Member find(PyObject* name) {
    if (const Slot& slot = slot_of(name); slot.name != nullptr) return slot.member;
    const Slot& slot = slot_of(nb::steal(PyUnicode_InternFromString(nb::cast<const char*>(nb::handle(name)))).ptr());
    if (slot.name == nullptr) fail_invalid(nb::cast<const char*>(nb::handle(name)), " is no field of a call");
    return slot.member;
  }

 private:
  struct Slot {
    PyObject* name = nullptr;
    Member member = nullptr;
  };

  void add(PyObject* name, Member member) { slot_of(name) = {name, member}; }

  // Its own, or an empty one.
  Slot& slot_of(PyObject* name) {
    auto index = static_cast<uint8_t>(reinterpret_cast<uintptr_t>(name) * 0x9e3779b97f4a7c15 >> 56);
    while (slots_[index].name != nullptr && slots_[index].name != name) ++index;
    return slots_[index];
  }

  std::array<Slot, 256> slots_;
  static_assert(kFieldCount < 128);
};

// Each takes a value of the one Python type that is usual for its field, and returns false for any other.

bool take(nb::handle item, bool& flag) {
  flag = item.is(Py_True);
  return flag || item.is(Py_False);
}

bool take(nb::handle item, float& number) {
  if (!PyFloat_CheckExact(item.ptr())) return false;
  number = static_cast<float>(PyFloat_AsDouble(item.ptr()));
  return true;
}

// Hints and bounds may be of any size, and saturate.
bool take(nb::handle item, int64_t& integer) {
  int overflow = 0;
  if (!PyLong_CheckExact(item.ptr())) return false;
  integer = PyLong_AsLongLongAndOverflow(item.ptr(), &overflow);
  if (overflow > 0) integer = INT64_MAX;
  return true;
}

template <typename Value>
bool take(nb::handle item, std::optional<Value>& value) {
  return item.is_none() || take(item, value.emplace());
}

bool take(nb::handle item, WindowSize& window) {
  return PyTuple_CheckExact(item.ptr()) && PyTuple_Size(item.ptr()) == 2 &&
         take(PyTuple_GetItem(item.ptr(), 0), window.emplace()[0]) &&
         take(PyTuple_GetItem(item.ptr(), 1), (*window)[1]);
}

bool take(nb::handle item, BlockSize& block) {
  return PyTuple_CheckExact(item.ptr()) && PyTuple_Size(item.ptr()) == 2 &&
         take(PyTuple_GetItem(item.ptr(), 0), block.queries) && take(PyTuple_GetItem(item.ptr(), 1), block.keys);
}

bool take(nb::handle item, int32_t& invariance) {
  invariance = item.is(HARKEN_NAME("token"))  ? HARKEN_INVARIANCE_TOKEN
               : item.is(HARKEN_NAME("none")) ? HARKEN_INVARIANCE_NONE
                                              : HARKEN_INVARIANCE_BATCH;
  return invariance != HARKEN_INVARIANCE_BATCH || item.is(HARKEN_NAME("batch"));
}

bool take(nb::handle item, const char*& provider) {
  if (item.is_none()) return true;
  Py_ssize_t size = 0;
  provider = PyUnicode_Check(item.ptr()) ? PyUnicode_AsUTF8AndSize(item.ptr(), &size) : nullptr;
  if (provider == nullptr) PyErr_Clear();
  return provider != nullptr && size > 0 && std::ssize(std::string_view(provider)) == size;
}

template <typename Value>
void read_scalar(const char* name, nb::handle item, Value& value) {
  if (!take(item, value) && !take(convert("check", name, item), value)) fail_invalid(name, " cannot be read");
}

nb::handle first_tensor(const Items& items, op::Set operation) {
  const nb::handle first = operation == op::kScatter ? items.key : operation == op::kMerge ? items.out_a : items.q;
  return first.is_valid() ? first : Py_None;
}

}  // namespace

Items::Items(nb::handle dict) {
  static Names names;
  PyObject *name = nullptr, *item = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(dict.ptr(), &place, &name, &item) != 0;) this->*names.find(name) = item;
}

PythonCall::PythonCall(nb::handle framework_of, op::Set operation, nb::handle dict)
    : Call(operation), items(dict), reader(framework_of, first_tensor(items, operation)) {
  const auto read = [&]<typename Value>(const Field& field, nb::handle item, Value& value) {
    if constexpr (std::is_same_v<Value, Argument>) {
      if (!item.is_none() && !value.given()) read_tensor(field, item, value);
    } else {
      read_scalar(field.name, item, value);
    }
  };
#define HARKEN_READ(name, ...) \
  if (items.name.is_valid()) read(rows::name, items.name, name);
  HARKEN_PYTHON_FIELDS(HARKEN_READ)
  read_stacks();
  HARKEN_FIELDS(HARKEN_READ)
#undef HARKEN_READ
  if (!is(op::kBackward)) deterministic = false;             // The forward pass always is.
  if (cache_seqlens.given() && cache_seqlens.rank() == 0) {  // One length for all, with a stride of 0.
    harken_tensor& lengths = reader.add_description() = cache_seqlens.tensor();
    lengths.rank = 1;
    lengths.shape[0] = q.size(0);
    cache_seqlens = {lengths, ""};
  }
}

// Those that are stacked, and what goes by another name beside them.
void PythonCall::read_stacks() {
  if (form == 3) {
    read_stack(items.q, "qkv", false, {&q, &k, &v});
    if (is_given(items.dq)) read_stack(items.dq, "dqkv", true, {&dq, &dk, &dv});
    if (!is_given(items.cu_seqlens_q)) return;
    cu_seqlens_q = cu_seqlens_k = {reader.read(items.cu_seqlens_q, "cu_seqlens", FieldKind::kIntegers), ""};
  } else if (form == 2) {
    read_tensor(rows::q, items.q, q);
    read_stack(items.k, "kv", false, {&k, &v});
    if (is_given(items.dk)) read_stack(items.dk, "dkv", true, {&dk, &dv});
  }
}

void PythonCall::read_stack(nb::handle item, const char* name, bool is_written,
                            std::initializer_list<Argument*> parts) {
  const bool packed = is_given(items.cu_seqlens_q);
  const char* layout = form == 3 ? (packed ? "[total, 3, H, D]" : "[B, S, 3, H, D]")
                                 : (packed ? "[total_k, 2, Hkv, D]" : "[B, Sk, 2, Hkv, D]");
  const harken_tensor* slice =
      reader.read_stack(item, name, is_written, {static_cast<int32_t>(parts.size()), packed ? 4 : 5, layout});
  for (Argument* part : parts) *part = {*slice++, name};
}

void PythonCall::read_tensor(const Field& field, nb::handle item, Argument& tensor) {
  if (field.kind == FieldKind::kDescale &&
      (PyFloat_CheckExact(item.ptr()) || !nb::hasattr(item, HARKEN_NAME("__dlpack__")))) {
    float& number = descales_.at(descale_count_++);
    if (!take(item, number)) take(convert("descale", field.name, item), number);
    harken_tensor& scalar = reader.add_description() = {};
    scalar.data = &number;
    scalar.dtype = HARKEN_FLOAT32;
    scalar.device_type = HARKEN_CPU;
    scalar.name = field.name;
    tensor = {scalar, field.name};
    return;
  }
  const op::Set doing = operation | (is(op::kCache) && is_given(items.k) ? op::kAppend : 0);
  tensor = {reader.read(item, field.name, field.kind, (field.writers & doing) != 0), field.name};
}

nb::list describe_fields() {
  nb::list table;
#define HARKEN_DESCRIBE(name, kind, ...) \
  table.append(nb::make_tuple(#name, #kind, rows::name.readers, rows::name.writers, rows::name.has_gradient));
  HARKEN_ALL_FIELDS(HARKEN_DESCRIBE)
#undef HARKEN_DESCRIBE
  return table;
}

nb::object convert(const char* function, const char* name, nb::handle value) {
  return nb::module_::import_("harken._arguments").attr(function)(name, value);
}

}  // namespace harken::python
