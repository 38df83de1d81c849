#include "emulator.hpp"

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

namespace harken::emulator {
namespace {

constexpr size_t kStackBytes = size_t{64} << 10;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  ucontext_t context{};
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  State state = State::kDone;
  float offered = 0;
  float received = 0;
  int partner_bits = 0;
};

thread_local int current_device = 0;
thread_local ucontext_t scheduler;
thread_local std::vector<Fiber> fibers;
thread_local const std::function<void()>* running_kernel;

void pause(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  swapcontext(&fiber.context, &scheduler);
}

void fiber_main() {
  while (true) {
    (*running_kernel)();
    pause(State::kDone);
  }
}

void create(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&fiber.context, fiber_main, 0);
  fiber.context.uc_stack = {};  // Or ASan would clear the whole stack's shadow at every switch.
}

bool all_in(std::span<Fiber> some, State state) {
  return std::ranges::all_of(some, [=](const Fiber& fiber) { return fiber.state == state; });
}

// Runs a warp until its lanes stop at something other than a shuffle that all of them make.
void run_warp(std::span<Fiber> warp, bool backwards) {
  while (true) {
    for (size_t turn = 0; turn < warp.size(); ++turn) {
      Fiber& fiber = warp[backwards ? warp.size() - 1 - turn : turn];
      threadIdx.x = &fiber - fibers.data();
      swapcontext(&scheduler, &fiber.context);
    }
    if (!all_in(warp, State::kAtShuffle)) return;
    for (size_t lane = 0; lane < warp.size(); ++lane)
      warp[lane].received = warp[lane ^ warp[lane].partner_bits].offered;
  }
}

// Each thread runs as far ahead as it may, in an order that changes from block to block, so a missing barrier shows.
bool run_block(unsigned warp_width) {
  const size_t warps = fibers.size() / warp_width;
  const bool backwards = blockIdx.x % 2 == 1;
  do {
    for (size_t turn = 0; turn < warps; ++turn) {
      run_warp(std::span(fibers).subspan((backwards ? warps - 1 - turn : turn) * warp_width, warp_width), backwards);
    }
  } while (all_in(fibers, State::kAtBarrier));
  return all_in(fibers, State::kDone);
}

}  // namespace

Error_t run_grid(unsigned blocks, unsigned threads, Stream_t stream, const std::function<void()>& kernel) {
  const char* width = std::getenv("HARKEN_EMULATED_WARP");
  if (fibers.size() != threads) {
    fibers = std::vector<Fiber>(threads);
    std::ranges::for_each(fibers, create);
  }
  last_launch = {current_device, stream};
  running_kernel = &kernel;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (run_block(width != nullptr ? std::stoi(width) : 32)) continue;
    fibers.clear();
    return ErrorDivergence;
  }
  return Success;
}

const char* GetErrorString(Error_t status) {
  return status == ErrorDivergence ? "threads disagree about a barrier or a shuffle" : "no such device";
}

Error_t GetDeviceCount(int* count) { return *count = kDevices, Success; }
Error_t GetDevice(int* device) { return *device = current_device, Success; }

Error_t GetDeviceProperties(Properties* properties, int /*device*/) {
  *properties = {};
  if (const char* architecture = std::getenv("HARKEN_EMULATED_ARCH")) properties->architecture = architecture;
  return Success;
}

Error_t SetDevice(int device) {
  if (device < 0 || device >= kDevices) return ErrorInvalidDevice;
  return current_device = device, Success;
}

Error_t StreamGetCaptureInfo(Stream_t /*stream*/, StreamCaptureStatus* status, unsigned long long* /*id*/) {
  return *status = StreamCaptureStatusNone, Success;
}

Error_t StreamSynchronize(Stream_t /*stream*/) { return Success; }

Error_t MemcpyAsync(void* to, const void* from, size_t bytes, MemcpyKind /*kind*/, Stream_t /*stream*/) {
  return std::memcpy(to, from, bytes), Success;
}

// Full of NaN, as a kernel may not count on what it finds.
Error_t MallocAsync(void** memory, size_t bytes, Stream_t /*stream*/) {
  return std::memset(*memory = new char[bytes], 0xff, bytes), Success;
}

Error_t FreeAsync(void* memory, Stream_t /*stream*/) { return delete[] static_cast<char*>(memory), Success; }

}  // namespace harken::emulator

void __syncthreads() { harken::emulator::pause(harken::emulator::State::kAtBarrier); }

float harken::gpu::vendor::shuffle_xor(float value, int bits) {
  emulator::Fiber& fiber = emulator::fibers[threadIdx.x];
  fiber.offered = value;
  fiber.partner_bits = bits;
  emulator::pause(emulator::State::kAtShuffle);
  return fiber.received;
}
