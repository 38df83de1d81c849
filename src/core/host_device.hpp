// What lets integer logic be written once, run in kernels and be tested on the CPU.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(HARKEN_VENDOR_COMPILER)
#define HARKEN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HARKEN_HOST_DEVICE inline
#endif

namespace harken {

template <typename T>
HARKEN_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
HARKEN_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
HARKEN_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

// For a count of zero or more. Cannot overflow.
template <typename T>
HARKEN_HOST_DEVICE constexpr T divide_up(T count, T divisor) {
  return count == 0 ? 0 : (count - 1) / divisor + 1;
}

// To a few last places. An exact division is a subroutine on a GPU.
HARKEN_HOST_DEVICE float quick_quotient(float dividend, float divisor) {
#if defined(__CUDA_ARCH__)
  return __fdividef(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

// For a value above zero.
HARKEN_HOST_DEVICE int floor_log2(uint32_t value) {
#if defined(__CUDA_ARCH__)
  return 31 - __clz(static_cast<int>(value));
#else
  return 31 - __builtin_clz(value);
#endif
}

// For a value from 1 to 2^31.
HARKEN_HOST_DEVICE int ceil_log2(uint32_t value) { return floor_log2(2 * value - 1); }

}  // namespace harken
