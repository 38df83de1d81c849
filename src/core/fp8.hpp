// The two FP8 types, by integer arithmetic alone. `Bits` is an unsigned integer, or a vector of them.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"

namespace harken {

// Rounds a float32 to nearest, ties to even, and saturates at the largest finite value. NaN stays NaN.
template <typename Bits>
[[gnu::always_inline]] HARKEN_HOST_DEVICE Bits float_to_fp8(Bits single, harken_dtype dtype) {
  const bool is_e4m3 = dtype == HARKEN_FLOAT8_E4M3;
  const uint32_t fraction_bits = is_e4m3 ? 3 : 2, least_normal = is_e4m3 ? 127 - 6 : 127 - 14;
  const Bits zero{}, one = zero + 1, largest = zero + (is_e4m3 ? 0x7e : 0x7b), most_below = zero + fraction_bits + 2;

  // The result in fixed point. Each binade below the normal numbers loses one more bit, until none is left.
  const Bits magnitude = single & 0x7fffffff, exponent = magnitude >> 23;
  const Bits below = exponent < least_normal ? least_normal - exponent : zero;
  const Bits fixed = below == 0 ? magnitude - ((least_normal - 1) << 23) : (magnitude & 0x7fffff) | 0x800000;
  const Bits dropped = 23 - fraction_bits + (below < most_below ? below : most_below);
  const Bits rounded = (fixed + (one << (dropped - 1)) - 1 + (fixed >> dropped & 1)) >> dropped;
  return (single >> 24 & 0x80) | (magnitude > 0x7f800000 ? zero + 0x7f : rounded < largest ? rounded : largest);
}

// Both types widen to float16 by moving bits. e4m3's exponent then has another bias, which leaves this factor over.
HARKEN_HOST_DEVICE constexpr float fp8_unit(harken_dtype dtype) { return dtype == HARKEN_FLOAT8_E4M3 ? 256 : 1; }

}  // namespace harken
