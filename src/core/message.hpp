// Error messages. Their parts are cheap to pass, and become text only when a call fails.
#pragma once

#include <cstdint>
#include <ostream>
#include <span>
#include <sstream>

#include "core/error.hpp"
#include "core/problem.hpp"

namespace harken {

struct DtypeName {
  int32_t dtype;
};

struct DeviceTypeName {
  int32_t type;
};

struct ShapeText {
  std::span<const int64_t> sizes;
};

std::ostream& operator<<(std::ostream& stream, DtypeName name);
std::ostream& operator<<(std::ostream& stream, DeviceTypeName name);
std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, ShapeText shape);

// NOLINTBEGIN(performance-unnecessary-value-param): a reference would make the call that passes keep its parts in
// memory.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(harken_status status, Parts... parts) {
  std::ostringstream message;
  message.imbue(std::locale::classic());  // The program's locale might put commas inside a shape's numbers.
  (message << ... << parts);
  throw Failure(status, message.str());
}

template <typename... Parts>
[[noreturn]] void fail_invalid(Parts... parts) {
  fail(HARKEN_INVALID_ARGUMENT, parts...);
}

template <typename... Parts>
[[noreturn]] void fail_unsupported(Parts... parts) {
  fail(HARKEN_UNSUPPORTED, parts...);
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace harken
