// Tensors' elements to float32 and back, on any vendor's GPU.
#pragma once

#include <cstdint>
#include <initializer_list>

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

using Float32 = Element<HARKEN_FLOAT32>;
using Float16 = Element<HARKEN_FLOAT16>;
using BFloat16 = Element<HARKEN_BFLOAT16>;

template <typename Body>
void with_type(harken_dtype dtype, Body body) {
  with_dtype<HARKEN_FLOAT32, HARKEN_FLOAT16, HARKEN_BFLOAT16>(
      dtype, [&](auto type) { body(Element<decltype(type)::value>{}); });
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
