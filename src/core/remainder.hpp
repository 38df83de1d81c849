// A byte beside each 16-bit element of `out` that keeps seven more bits of the float32 result.
//
// The backward pass subtracts dout . out from every dout . v of a row. Where V has a mean the two nearly cancel, and
// the rounding of `out`, being the same for the whole row, is then multiplied by the mean key.
//
// The byte is a window on the float32's bits that starts at the element's last one. That bit tells which way the
// element was rounded, so writing the byte needs no subtraction. These functions take a uint32_t, or a vector of them.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "harken/harken.h"

namespace harken {

// The bits of a float32 that lie below the window.
HARKEN_HOST_DEVICE constexpr int remainder_shift(bool is_fp16) { return is_fp16 ? 6 : 9; }

// The remainder is the top byte of the result.
template <typename Bits>
[[gnu::always_inline]] HARKEN_HOST_DEVICE Bits remainder_on_top(Bits unrounded, bool is_fp16) {
  return (unrounded << (24 - remainder_shift(is_fp16))) + (1U << 23);
}

// The bits of a float32 near the unrounded one, from those of the element, widened. Only a normal element has its last
// bit where the window starts. No rounding drops a whole place, so that is ignored, and a remainder of 0 changes
// nothing.
template <typename Bits>
[[gnu::always_inline]] HARKEN_HOST_DEVICE Bits with_remainder(Bits rounded, Bits remainder, bool is_fp16) {
  const int shift = remainder_shift(is_fp16);
  const uint32_t least_normal = (is_fp16 ? 127U - 14 : 1U) << 23, infinity = 255U << 23;
  const Bits biased_steps = (remainder - (rounded >> shift) + 128) & 255;
  const auto is_normal = (rounded & 0x7fffffff) - least_normal < infinity - least_normal;
  return is_normal && biased_steps != 0 ? rounded + ((biased_steps - 128) << shift) : rounded;
}

}  // namespace harken
