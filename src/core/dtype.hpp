// Element types. The switches have no default, so the compiler names each one that a new type must join.
#pragma once

#include <type_traits>

#include "core/host_device.hpp"
#include "harken/harken.h"

namespace harken {

HARKEN_HOST_DEVICE constexpr int dtype_bytes(harken_dtype dtype) {
  switch (dtype) {
    case HARKEN_UINT8:
    case HARKEN_BOOL:
    case HARKEN_FLOAT8_E4M3:
    case HARKEN_FLOAT8_E5M2:
      return 1;
    case HARKEN_FLOAT16:
    case HARKEN_BFLOAT16:
      return 2;
    case HARKEN_FLOAT32:
    case HARKEN_INT32:
      return 4;
    case HARKEN_INT64:
      return 8;
    case HARKEN_ABSENT:
      break;
  }
  return 1;
}

HARKEN_HOST_DEVICE constexpr bool is_fp8(int32_t dtype) {
  return dtype == HARKEN_FLOAT8_E4M3 || dtype == HARKEN_FLOAT8_E5M2;
}

template <harken_dtype kType>
using Dtype = std::integral_constant<harken_dtype, kType>;

// Returns body(Dtype<dtype>{}), on the host. Only the types listed are compiled, and any other stops the program: a
// provider lists those that it declares as features, and gets no others.
template <harken_dtype kFirst, harken_dtype... kOthers, typename Body>
inline auto with_dtype(harken_dtype dtype, Body body) {
  using Result = decltype(body(Dtype<kFirst>{}));
  const auto call = [&](auto type) -> Result {
    constexpr harken_dtype kType = decltype(type)::value;
    if constexpr (((kType == kFirst) || ... || (kType == kOthers))) {
      return body(type);
    } else {
      __builtin_trap();
    }
  };
  switch (dtype) {
    case HARKEN_FLOAT16:
      return call(Dtype<HARKEN_FLOAT16>{});
    case HARKEN_BFLOAT16:
      return call(Dtype<HARKEN_BFLOAT16>{});
    case HARKEN_FLOAT32:
      return call(Dtype<HARKEN_FLOAT32>{});
    case HARKEN_FLOAT8_E4M3:
      return call(Dtype<HARKEN_FLOAT8_E4M3>{});
    case HARKEN_FLOAT8_E5M2:
      return call(Dtype<HARKEN_FLOAT8_E5M2>{});
    case HARKEN_ABSENT:
    case HARKEN_INT32:
    case HARKEN_INT64:
    case HARKEN_UINT8:
    case HARKEN_BOOL:
      break;
  }
  __builtin_trap();
}

}  // namespace harken
