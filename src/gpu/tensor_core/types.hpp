// The element types that tensor cores take, and what differs between them. In a kernel, Element is a Dtype.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"

namespace harken::tensor_core {

template <typename Body>
auto with_element(harken_dtype dtype, Body body) {
  return with_dtype<HARKEN_BFLOAT16, HARKEN_FLOAT16>(dtype, body);
}

// Tensor cores truncate as they accumulate (see kLossPerKey), which limits the terms of one sum.
template <typename Element>
struct Limits;

template <>
struct Limits<Dtype<HARKEN_BFLOAT16>> {
  static constexpr bool kIsFp16 = false;
  static constexpr uint32_t kMostChunkKeys = 1 << 15;
  // Of dk and dv. A gradient's bound is wider, and has room for rounding the sum once more for each such run of rows.
  static constexpr int32_t kMostSummedRows = 1 << 19;
  static constexpr int kWeightShift = 0;
};

template <>
struct Limits<Dtype<HARKEN_FLOAT16>> {
  static constexpr bool kIsFp16 = true;
  static constexpr uint32_t kMostChunkKeys = 1 << 14;
  static constexpr int32_t kMostSummedRows = 1 << 17;
  // The backward pass makes weights 2^this times too large, or those of a long row would be subnormal.
  static constexpr int kWeightShift = 14;
};

}  // namespace harken::tensor_core
