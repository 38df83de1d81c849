// What src/gpu/runtime/vendors/musa.hpp names in device code, which this test does not run.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier): MUSA's names.
#define __device__
struct __half {};
__half __ushort_as_half(unsigned short bits);
unsigned short __half_as_ushort(__half value);
float __half2float(__half value);
__half __float2half_rn(float value);
float __shfl_xor_sync(unsigned lanes, float value, int bits);
// NOLINTEND(bugprone-reserved-identifier)
