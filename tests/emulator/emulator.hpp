// A vendor whose GPUs are fibers on the CPU, and whose memory is the host's. src/gpu/runtime/vendors/cuda.hpp says what
// a policy defines. HARKEN_EMULATED_WARP sets the width of a warp, which is 32 by default. The GPUs' architecture is
// HARKEN_EMULATED_ARCH, and by default the one that the build has code for.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "providers/reference/floats.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's names.
#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct EmulatedIndex {
  unsigned x;
};
inline thread_local EmulatedIndex threadIdx, blockIdx, gridDim;

void __syncthreads();
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
// NOLINTEND(bugprone-reserved-identifier)

#define HARKEN_RUNTIME(name) ::harken::emulator::name
#define HARKEN_KERNEL_BOUNDS(threads, blocks)

namespace harken::emulator {

enum Error_t { Success, ErrorInsufficientDriver, ErrorInvalidDevice, ErrorDivergence };
enum StreamCaptureStatus { StreamCaptureStatusNone, StreamCaptureStatusActive };
enum MemcpyKind { MemcpyDeviceToHost };
using Stream_t = void*;

struct Properties {
  const char* name = "emulated GPU";
  const char* architecture = "emulated";
  int major = 0;
  int minor = 0;
  int multiProcessorCount = 1;
};

inline constexpr int kDevices = 2;

// What tests may ask about this thread's launches.
struct LaunchRecord {
  int device = -1;
  Stream_t stream = nullptr;
};
inline thread_local LaunchRecord last_launch;

const char* GetErrorString(Error_t status);
Error_t GetDeviceCount(int* count);
Error_t GetDeviceProperties(Properties* properties, int device);
Error_t GetDevice(int* device);
Error_t SetDevice(int device);
Error_t StreamGetCaptureInfo(Stream_t stream, StreamCaptureStatus* status, unsigned long long* id);
Error_t StreamSynchronize(Stream_t stream);
Error_t MemcpyAsync(void* to, const void* from, size_t bytes, MemcpyKind kind, Stream_t stream);
Error_t MallocAsync(void** memory, size_t bytes, Stream_t stream);
Error_t FreeAsync(void* memory, Stream_t stream);

// Fails if the threads of a block disagree about a barrier, or those of a warp about a shuffle.
Error_t run_grid(unsigned blocks, unsigned threads, Stream_t stream, const std::function<void()>& kernel);

}  // namespace harken::emulator

namespace harken::gpu::vendor {

using emulator::Properties;

inline std::string driver() { return "emulator"; }
inline std::string architecture(const Properties& properties) { return properties.architecture; }

template <typename... Arguments>
emulator::Error_t launch(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, void** arguments,
                         void* stream) {
  const auto call = [=]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    kernel(*static_cast<Arguments*>(arguments[kIndex])...);
  };
  return emulator::run_grid(blocks, threads, stream, [=] { call(std::index_sequence_for<Arguments...>()); });
}

inline float from_half(uint16_t bits) { return static_cast<float>(reference::load(&bits, HARKEN_FLOAT16, 0)); }

inline uint16_t to_half(float value) {
  uint16_t bits = 0;
  reference::store(&bits, HARKEN_FLOAT16, 0, value);
  return bits;
}

float shuffle_xor(float value, int bits);

}  // namespace harken::gpu::vendor
