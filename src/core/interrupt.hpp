// Lets the caller stop a long call on the CPU, as Ctrl-C does in Python.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "harken/harken.h"

namespace harken {

// Made by the calling thread.
class Interrupt {
 public:
  Interrupt() = default;
  explicit Interrupt(const harken_context& context) : ask_(context.should_stop), argument_(context.stop_argument) {}

  bool is_possible() const { return ask_ != nullptr; }

  // Cheap, and for any thread of the call. Only the calling thread asks, and the others learn its answer.
  bool is_requested();

  // By the calling thread. Throws Failure.
  void fail_if_requested();

 private:
  using Clock = std::chrono::steady_clock;

  int (*ask_)(void*) = nullptr;
  void* argument_ = nullptr;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_question_;
  std::atomic<bool> requested_ = false;
};

extern Interrupt no_interrupt;

}  // namespace harken
