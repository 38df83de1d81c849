// What a call needs and what a provider has. The core refuses the difference, so no option can be ignored.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/host_device.hpp"

namespace harken {

// Its values are in fields.hpp, where each optional argument's row makes one.
enum class Feature : uint8_t;

class Features {
 public:
  static constexpr int kMost = 64;

  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> features) {
    for (const Feature feature : features) bits_ |= bit(feature);
  }

  HARKEN_HOST_DEVICE constexpr bool has(Feature feature) const { return (bits_ & bit(feature)) != 0; }
  constexpr bool empty() const { return bits_ == 0; }
  // Of a set that is not empty.
  constexpr Feature first() const { return static_cast<Feature>(__builtin_ctzll(bits_)); }

  constexpr void set(Feature feature, bool present = true) {
    bits_ = present ? bits_ | bit(feature) : bits_ & ~bit(feature);
  }
  constexpr Features operator|(Features other) const {
    other.bits_ |= bits_;
    return other;
  }
  constexpr Features operator-(Features other) const {
    other.bits_ = bits_ & ~other.bits_;
    return other;
  }
  bool operator==(const Features&) const = default;

 private:
  static HARKEN_HOST_DEVICE constexpr uint64_t bit(Feature feature) { return uint64_t{1} << static_cast<int>(feature); }

  uint64_t bits_ = 0;
};

}  // namespace harken
