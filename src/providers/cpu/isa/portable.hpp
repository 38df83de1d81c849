// An instruction set's operations without intrinsics, for the kLanes of the header that includes this one.
#pragma once

#include <cstring>

#include "providers/cpu/isa/vector_type.hpp"

namespace harken::cpu::HARKEN_ISA {

// Where a decode prefetches to, as __builtin_prefetch names it: 3 is the first level of cache, and 2 the second.
inline constexpr int kDecodeLocality = 2;

using Floats = Vector<float, kLanes>;
using Words = Vector<uint32_t, kLanes>;
using Halves = Vector<uint16_t, kLanes>;
using TwoHalves = Vector<uint16_t, 2 * kLanes>;

// With one rounding, where the hardware can.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__ARM_FEATURE_FMA)
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

inline void add_product(Floats& sum, Floats a, Floats b) { sum = multiply_add(a, b, sum); }

// The same with one number, which is read from memory, in every lane.
inline void add_splat_product(Floats& sum, const float& a, Floats b) { add_product(sum, a - Floats{}, b); }

// Gives b where either is NaN.
inline Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

inline Words widen(Halves x) { return __builtin_convertvector(x, Words); }

inline constexpr uint32_t kExponentGap = (127 - 15) << 23;  // Between the biases of float32 and float16.

inline Floats from_float16_words(Words x) {
  using Signed = Vector<int32_t, kLanes>;
  const auto magnitude = Signed(x & 0x7fff);
  const Words normal = (Words(magnitude) << 13) + kExponentGap + (Words(magnitude >= 0x7c00) & kExponentGap);
  const auto subnormal = Words(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
  return Floats((magnitude < 0x400 ? subnormal : normal) | (x & 0x8000) << 16);
}

inline Floats from_float16(Halves x) { return from_float16_words(widen(x)); }

// By their signs.
inline TwoHalves widen_bytes(const void* from) {
  Vector<int8_t, 2 * kLanes> bytes;
  std::memcpy(&bytes, from, sizeof(bytes));
  return __builtin_convertvector(bytes, TwoHalves);
}

// The first half of the lanes, and the second.
inline void from_two_float16(TwoHalves x, Floats& first, Floats& second) {
  Halves parts[2];
  std::memcpy(parts, &x, sizeof(x));
  first = from_float16(parts[0]);
  second = from_float16(parts[1]);
}

// Each word holds two numbers.
inline void from_float16_pairs(Words pairs, Floats& low, Floats& high) {
  low = from_float16_words(pairs);
  high = from_float16_words(pairs >> 16);
}

// To nearest, ties to even.
inline Halves to_float16(Floats x) {
  const Words bits = Words(x) & 0x7fffffff;
  const auto magnitude = Floats(bits);
  const Words normal = (bits - kExponentGap + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = Words(magnitude + 0.5F) & 0x7ff;  // The last place of 0.5 is float16's smallest step.
  const Words special = (Words(bits > 0x7f800000) & 0x200) | 0x7c00;
  const Words result = magnitude < 0x1p-14F ? subnormal : magnitude < 0x1p16F ? normal : special;
  return __builtin_convertvector(result | (Words(x) >> 16 & 0x8000), Halves);
}

// 16 bytes from each of rows 0, 4, 8 and so on, side by side.
inline Floats gather_quads(const std::byte* const* rows, size_t offset) {
  Floats quads;
  for (size_t lane = 0; lane < kLanes; lane += 4) {
    std::memcpy(reinterpret_cast<float*>(&quads) + lane, rows[lane] + offset, 4 * sizeof(float));
  }
  return quads;
}

}  // namespace harken::cpu::HARKEN_ISA
