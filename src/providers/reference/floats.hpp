// Elements of any float type as float64, and back with one rounding.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/dtype.hpp"

namespace harken::reference {

// An IEEE-style format. Without infinities, only the greatest magnitude is NaN.
template <typename Storage, int kFractionBits, bool kHasInfinity = true>
struct ShortFloat {
  using Bits = Storage;

  static constexpr int kSign = 1 << (8 * sizeof(Bits) - 1);
  static constexpr int kImplicitOne = 1 << kFractionBits;
  static constexpr int kPastFinite = kSign - (kHasInfinity ? kImplicitOne : 1);
  static constexpr int kLeastExponent = 2 - kSign / kImplicitOne / 2;
  static constexpr int kMost = sizeof(Bits) == 1 ? kPastFinite - 1 : kPastFinite;  // FP8 saturates.

  static double decode(Bits bits) {
    const int magnitude = bits & ~kSign;
    // Subnormals share the first binade's spacing.
    const int binade = std::max(magnitude / kImplicitOne - 1, 0);
    double value = std::ldexp(magnitude - binade * kImplicitOne, kLeastExponent + binade - kFractionBits);
    if (magnitude >= kPastFinite) value = std::numeric_limits<double>::quiet_NaN();
    if (magnitude == kPastFinite && kHasInfinity) value = std::numeric_limits<double>::infinity();
    return (bits & kSign) != 0 ? -value : value;
  }

  // To nearest, ties to even. Going through float32 would round twice.
  static Bits encode(double value) {
    if (std::isnan(value)) return kPastFinite | kImplicitOne / 2;
    const int sign = std::signbit(value) ? kSign : 0;
    if (std::isinf(value)) return sign | kMost;
    const int exponent = value == 0 ? kLeastExponent : std::max(std::ilogb(value), kLeastExponent);
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), kFractionBits - exponent)));
    return sign | std::min((exponent - kLeastExponent) * kImplicitOne + steps, kMost);
  }
};

struct SingleFloat {
  using Bits = float;

  static double decode(float bits) { return bits; }
  static float encode(double value) { return static_cast<float>(value); }
};

using Float16 = ShortFloat<uint16_t, 10>;
using BFloat16 = ShortFloat<uint16_t, 7>;

Float16 format_of(Dtype<HARKEN_FLOAT16>);
BFloat16 format_of(Dtype<HARKEN_BFLOAT16>);
SingleFloat format_of(Dtype<HARKEN_FLOAT32>);
ShortFloat<uint8_t, 3, false> format_of(Dtype<HARKEN_FLOAT8_E4M3>);
ShortFloat<uint8_t, 2> format_of(Dtype<HARKEN_FLOAT8_E5M2>);

template <typename Body>
auto with_format(harken_dtype dtype, Body body) {
  return with_dtype<HARKEN_FLOAT16, HARKEN_BFLOAT16, HARKEN_FLOAT32, HARKEN_FLOAT8_E4M3, HARKEN_FLOAT8_E5M2>(
      dtype, [&](auto type) { return body(decltype(format_of(type)){}); });
}

inline double load(const void* data, harken_dtype dtype, int64_t offset) {
  return with_format(dtype, [&]<typename Format>(Format) {
    return Format::decode(static_cast<const typename Format::Bits*>(data)[offset]);
  });
}

inline void store(void* data, harken_dtype dtype, int64_t offset, double value) {
  with_format(dtype, [&]<typename Format>(Format) {
    static_cast<typename Format::Bits*>(data)[offset] = Format::encode(value);
  });
}

}  // namespace harken::reference
