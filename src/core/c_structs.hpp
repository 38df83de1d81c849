// From the structs of harken.h to a Call: each member goes to the field of its name.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/call.hpp"

namespace harken {

// Where the last member that has a row ends.
template <typename Struct>
constexpr size_t end_of_fields() {
  size_t end = 0;
#define HARKEN_EXTEND(name, ...) \
  if constexpr (requires { &Struct::name; }) end = std::max(end, offsetof(Struct, name) + sizeof(Struct::name));
  HARKEN_FIELDS(HARKEN_EXTEND)
#undef HARKEN_EXTEND
  return end;
}

inline void copy_member(const harken_tensor& tensor, Argument& field) { field = {tensor, field.name()}; }
inline void copy_member(const int64_t (&bounds)[2], WindowSize& field) { field = std::to_array(bounds); }
inline void copy_member(const int64_t (&sizes)[2], BlockSize& field) {
  field = {sizes[0] == 0 ? 1 : sizes[0], sizes[1] == 0 ? 1 : sizes[1]};
}
template <typename Member, typename Value>
void copy_member(const Member& member, Value& field) {
  field = member;
}

// `call` is a Call, as a template parameter so that only the rows that the struct has are compiled.
template <typename Struct>
void copy_members(const Struct& given, auto& call) {
  // A member that fitted in padding at the end would leave the size as it was, and so pass for an older header's.
  static_assert(sizeof(Struct) == end_of_fields<Struct>(),
                "a new member needs a row in fields.hpp, and must fill its 8 bytes");
#define HARKEN_COPY(name, ...)                                                \
  if constexpr (requires { given.name; }) copy_member(given.name, call.name); \
  if constexpr (requires { given.has_##name; }) {                             \
    if (given.has_##name == 0) call.name = {};                                \
  }
  HARKEN_FIELDS(HARKEN_COPY)
#undef HARKEN_COPY
}

// The structs must outlive the call.
template <typename Args>
Call call_of(op::Set operation, const Args& args, const harken_options& options, const harken_context& context) {
  Call call(operation);
  copy_members(args, call);
  copy_members(options, call);
  if (options.has_window == 0) call.window_size = {};
  call.provider = context.provider;
  return call;
}

}  // namespace harken
