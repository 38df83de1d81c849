// A byte beside each 16-bit element of `out` that keeps seven more bits of the float32 result.
//
// The backward pass subtracts dout . out from every dout . v of a row. Where V has a mean the two nearly cancel, and
// the rounding of `out`, being the same for the whole row, is then multiplied by the mean key.
//
// The byte is a window on the float32's bits that starts at the element's last one. That bit tells which way the
// element was rounded, so writing the byte needs no subtraction. These functions take a uint32_t, or a vector of them.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"

namespace harken {

// Where a type's window lies in a float32.
struct RemainderWindow {
  int shift;              // The bits below it.
  uint32_t least_normal;  // The bits of the type's least normal number.
};

template <harken_dtype kType>
HARKEN_HOST_DEVICE constexpr RemainderWindow remainder_window() {
  static_assert(kType == HARKEN_FLOAT16 || kType == HARKEN_BFLOAT16, "only these are rounded");
  return kType == HARKEN_FLOAT16 ? RemainderWindow{6, (127U - 14) << 23} : RemainderWindow{9, 1U << 23};
}

inline RemainderWindow remainder_window(harken_dtype dtype) {
  return with_dtype<HARKEN_FLOAT16, HARKEN_BFLOAT16>(
      dtype, [](auto type) { return remainder_window<decltype(type)::value>(); });
}

// The remainder is the top byte of the result.
template <typename Bits>
[[gnu::always_inline]] HARKEN_HOST_DEVICE Bits remainder_on_top(Bits unrounded, RemainderWindow window) {
  return (unrounded << (24 - window.shift)) + (1U << 23);
}

// The bits of a float32 near the unrounded one, from those of the element, widened. Only a normal element has its last
// bit where the window starts. No rounding drops a whole place, so that is ignored, and a remainder of 0 changes
// nothing.
template <typename Bits>
[[gnu::always_inline]] HARKEN_HOST_DEVICE Bits with_remainder(Bits rounded, Bits remainder, RemainderWindow window) {
  const int shift = window.shift;
  const uint32_t least_normal = window.least_normal, infinity = 255U << 23;
  const Bits biased_steps = (remainder - (rounded >> shift) + 128) & 255;
  const auto is_normal = (rounded & 0x7fffffff) - least_normal < infinity - least_normal;
  return is_normal && biased_steps != 0 ? rounded + ((biased_steps - 128) << shift) : rounded;
}

}  // namespace harken
