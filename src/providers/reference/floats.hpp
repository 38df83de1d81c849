// Elements of any float type as float64, and back with one rounding.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/dtype.hpp"

namespace harken::reference {

// A 16-bit IEEE-style format.
template <int kFractionBits>
struct ShortFloat {
  using Bits = uint16_t;

  static constexpr int kSign = 0x8000;
  static constexpr int kImplicitOne = 1 << kFractionBits;
  static constexpr int kInfinity = kSign - kImplicitOne;
  static constexpr int kLeastExponent = 2 - (1 << (14 - kFractionBits));

  static double decode(uint16_t bits) {
    const int magnitude = bits & ~kSign;
    // Subnormals share the first binade's spacing.
    const int binade = std::max(magnitude / kImplicitOne - 1, 0);
    double value = std::ldexp(magnitude - binade * kImplicitOne, kLeastExponent + binade - kFractionBits);
    if (magnitude == kInfinity) value = std::numeric_limits<double>::infinity();
    if (magnitude > kInfinity) value = std::numeric_limits<double>::quiet_NaN();
    return (bits & kSign) != 0 ? -value : value;
  }

  // To nearest, ties to even. Going through float32 would round twice.
  static uint16_t encode(double value) {
    if (std::isnan(value)) return kInfinity | kImplicitOne / 2;
    const int sign = std::signbit(value) ? kSign : 0;
    if (std::isinf(value)) return sign | kInfinity;
    const int exponent = value == 0 ? kLeastExponent : std::max(std::ilogb(value), kLeastExponent);
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), kFractionBits - exponent)));
    return sign | std::min((exponent - kLeastExponent) * kImplicitOne + steps, kInfinity);
  }
};

struct SingleFloat {
  using Bits = float;

  static double decode(float bits) { return bits; }
  static float encode(double value) { return static_cast<float>(value); }
};

using Float16 = ShortFloat<10>;
using BFloat16 = ShortFloat<7>;

Float16 format_of(Dtype<HARKEN_FLOAT16>);
BFloat16 format_of(Dtype<HARKEN_BFLOAT16>);
SingleFloat format_of(Dtype<HARKEN_FLOAT32>);

template <typename Body>
auto with_format(harken_dtype dtype, Body body) {
  return with_dtype<HARKEN_FLOAT16, HARKEN_BFLOAT16, HARKEN_FLOAT32>(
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
