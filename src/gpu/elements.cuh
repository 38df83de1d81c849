// Tensors' elements to float32 and back, on any vendor's GPU.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/fp8.hpp"
#include "core/problem.hpp"
#include "gpu/runtime/platform.hpp"

namespace harken::gpu {

template <harken_dtype kType>
struct Element;

template <>
struct Element<HARKEN_FLOAT32> : Dtype<HARKEN_FLOAT32> {
  using Bits = float;

  static __device__ float decode(Bits bits) { return bits; }
  static __device__ Bits encode(float value) { return value; }
};

template <>
struct Element<HARKEN_FLOAT16> : Dtype<HARKEN_FLOAT16> {
  using Bits = uint16_t;

  static __device__ float decode(Bits bits) { return vendor::from_half(bits); }
  static __device__ Bits encode(float value) { return vendor::to_half(value); }
};

template <>
struct Element<HARKEN_BFLOAT16> : Dtype<HARKEN_BFLOAT16> {
  using Bits = uint16_t;

  static __device__ float decode(Bits bits) { return __uint_as_float(uint32_t{bits} << 16); }
  static __device__ Bits encode(float value) {
    const uint32_t bits = __float_as_uint(value);
    return static_cast<Bits>(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

// Two FP8 elements, each in the top byte of 16 bits, as two float16 of their values over fp8_unit.
__device__ inline uint32_t fp8_to_halves(uint32_t tops, harken_dtype dtype) {
  if (dtype == HARKEN_FLOAT8_E5M2) return tops;
  const uint32_t magnitudes = tops >> 1 & 0x3f803f80;
  return (tops & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);  // Only NaN carries.
}

template <harken_dtype kType>
struct Fp8Element : Dtype<kType> {
  using Bits = uint8_t;

  static __device__ float decode(Bits bits) {
    return vendor::from_half(static_cast<uint16_t>(fp8_to_halves(uint32_t{bits} << 8, kType))) * fp8_unit(kType);
  }
  static __device__ Bits encode(float value) { return static_cast<Bits>(float_to_fp8(__float_as_uint(value), kType)); }
};

template <>
struct Element<HARKEN_FLOAT8_E4M3> : Fp8Element<HARKEN_FLOAT8_E4M3> {};

template <>
struct Element<HARKEN_FLOAT8_E5M2> : Fp8Element<HARKEN_FLOAT8_E5M2> {};

// Either FP8 type, for a kernel that learns which at run time.
struct Fp8 {
  using Bits = uint8_t;
};

template <typename Type>
inline constexpr bool kIsFp8 = sizeof(typename Type::Bits) == 1;

using Float32 = Element<HARKEN_FLOAT32>;
using Float16 = Element<HARKEN_FLOAT16>;
using BFloat16 = Element<HARKEN_BFLOAT16>;

template <typename Body>
void with_type(harken_dtype dtype, Body body) {
  with_dtype<HARKEN_FLOAT32, HARKEN_FLOAT16, HARKEN_BFLOAT16>(
      dtype, [&](auto type) { body(Element<decltype(type)::value>{}); });
}

// The same choice in a kernel.
template <typename Body>
__device__ __forceinline__ void with_type_on_device(harken_dtype dtype, Body body) {
  dtype == HARKEN_FLOAT32 ? body(Float32{}) : dtype == HARKEN_FLOAT16 ? body(Float16{}) : body(BFloat16{});
}

// Neighbouring columns that move in one access.
template <typename ElementType, int kSize = kWideBytes / sizeof(typename ElementType::Bits)>
struct alignas(sizeof(typename ElementType::Bits) * kSize) Pack {
  using Type = ElementType;
  static constexpr int kColumns = kSize;

  __device__ float get(int column) const { return Type::decode(bits[column]); }
  __device__ void set(int column, float value) { bits[column] = Type::encode(value); }

  typename Type::Bits bits[kSize];
};

// Of slopes, sinks or a RoPE table, which validation holds to these three types.
__device__ inline float element(const void* data, harken_dtype dtype, int64_t offset) {
  if (dtype == HARKEN_FLOAT32) return static_cast<const float*>(data)[offset];
  const uint16_t bits = static_cast<const uint16_t*>(data)[offset];
  return dtype == HARKEN_FLOAT16 ? Float16::decode(bits) : BFloat16::decode(bits);
}

__device__ inline float head_value(const HeadValues& values, int32_t sequence, int32_t head) {
  return element(values.data, values.dtype, sequence * values.sequence_stride + head * values.head_stride);
}

// Whether all these tensors can move in packs of kWideBytes. Empty ones can.
inline bool take_wide_packs(harken_dtype dtype, std::initializer_list<const Rows*> tensors) {
  bool all = true;
  for (const Rows* rows : tensors) all &= rows->empty() || rows->is_wide(dtype);
  return all;
}

}  // namespace harken::gpu
