// One call as its caller gave it, field by field and not yet checked. C structs and Python dicts both become this.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <tuple>
#include <type_traits>

#include "core/argument.hpp"
#include "core/fields.hpp"

namespace harken {

// A row of the table.
struct Field {
  const char* name;
  FieldKind kind;
  op::Set readers;
  op::Set writers;
  bool has_gradient;
  Features needs;  // If it is not at its default.
};

constexpr bool is_tensor(FieldKind kind) { return kind <= FieldKind::kBytes; }

using WindowSize = std::optional<std::array<int64_t, 2>>;

struct BlockSize {
  int64_t queries = 1;
  int64_t keys = 1;

  explicit operator bool() const { return queries != 1 || keys != 1; }
};

// In FieldKind's order.
template <FieldKind kKind>
using FieldType = std::tuple_element_t<
    static_cast<size_t>(kKind),
    std::tuple<Argument, Argument, Argument, Argument, Argument, Argument, bool, float, std::optional<float>, float,
               int64_t, std::optional<int64_t>, WindowSize, BlockSize, int32_t, const char*>>;

template <FieldKind kKind>
constexpr FieldType<kKind> default_value(const char* name) {
  if constexpr (is_tensor(kKind)) {
    return Argument(name);
  } else {
    return {};
  }
}

// These three expand a row: to a member of Call, to a Field, and to a visit of both.
#define HARKEN_MEMBER(name, kind, ...) FieldType<FieldKind::kind> name = default_value<FieldKind::kind>(#name);
#define HARKEN_ROW(name, kind, readers, writers, gradient, ...)     \
  inline constexpr Field name = {#name,   FieldKind::kind, readers, \
                                 writers, gradient,        {__VA_OPT__(Feature::__VA_ARGS__)}};
#define HARKEN_VISIT(name, ...) visit(fields::name, call.name);

namespace fields {
using namespace op;
HARKEN_FIELDS(HARKEN_ROW)
}  // namespace fields

#define HARKEN_ONE(...) +1
inline constexpr size_t kFieldCount = 0 HARKEN_FIELDS(HARKEN_ONE);
#undef HARKEN_ONE

// Its tensors are the caller's descriptions, which must outlive it.
struct Call {  // NOLINT(*.Padding): its members are in the order of the table of fields.
  explicit Call(op::Set operation) : operation(operation) {}

  op::Set operation;        // One of them, and never kAppend.
  bool will_train = false;  // A backward pass is to follow, so its lack should be found now.
  HARKEN_FIELDS(HARKEN_MEMBER)

  bool is(op::Set operations) const { return (operation & operations) != 0; }
  bool is_for_training() const { return will_train || is(op::kBackward) || out_remainder.given(); }
  // What the queries attend to. In a cache call, k and v are the new rows.
  const Argument& keys() const { return is(op::kCache) ? k_cache : k; }
  const Argument& values() const { return is(op::kCache) ? v_cache : v; }
};

template <typename AnyCall, typename Visit>
[[gnu::always_inline]] inline void for_each_field(AnyCall& call, Visit visit) {
  HARKEN_FIELDS(HARKEN_VISIT)
}

// Those that are given.
template <typename AnyCall, typename Visit>
[[gnu::always_inline]] inline void for_each_tensor(AnyCall& call, Visit visit) {
  for_each_field(call, [&]<typename Value>(const Field& field, Value& value) {
    if constexpr (std::is_same_v<const Value, const Argument>) {
      if (value.given()) visit(field, value);
    }
  });
}

}  // namespace harken
