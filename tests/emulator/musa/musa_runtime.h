// Stands for MUSA 4's runtime, with one mp_22 GPU. It has no allocation in stream order, and only the longer query
// about captures. It notes the calls whose order matters.
#pragma once

#include <cstddef>
#include <string>

enum musaError_t { musaSuccess, musaErrorInsufficientDriver };
enum musaStreamCaptureStatus { musaStreamCaptureStatusNone, musaStreamCaptureStatusActive };
enum musaMemcpyKind { musaMemcpyDeviceToHost };
using musaStream_t = struct MusaStream*;

struct musaDeviceProp {
  const char* name = "MTT S4000";
  int major = 2;
  int minor = 2;
  int multiProcessorCount = 1;
};

inline std::string musa_calls;
inline musaError_t note(const char* call) { return musa_calls += call, musaSuccess; }

inline const char* musaGetErrorString(musaError_t) { return "error"; }
inline musaError_t musaGetDeviceCount(int* count) { return *count = 1, musaSuccess; }
inline musaError_t musaGetDeviceProperties(musaDeviceProp* properties, int) { return *properties = {}, musaSuccess; }
inline musaError_t musaGetDevice(int* device) { return *device = 0, musaSuccess; }
inline musaError_t musaSetDevice(int) { return musaSuccess; }
inline musaError_t musaMalloc(void** memory, size_t bytes) { return *memory = new char[bytes], note("malloc "); }
inline musaError_t musaFree(void* memory) { return delete[] static_cast<char*>(memory), note("free "); }
inline musaError_t musaStreamSynchronize(musaStream_t) { return note("wait "); }
inline musaError_t musaMemcpyAsync(void*, const void*, size_t, musaMemcpyKind, musaStream_t) { return musaSuccess; }
musaError_t musaLaunchKernel(const void*, unsigned, unsigned, void**, size_t, musaStream_t);

inline musaError_t musaStreamGetCaptureInfo_v2(musaStream_t, musaStreamCaptureStatus* status, unsigned long long* id,
                                               void* /*graph*/, void* /*dependencies*/, size_t* /*count*/) {
  *status = musaStreamCaptureStatusActive;
  *id = 7;
  return musaSuccess;
}
