// Running a borrowed kernel so that nothing of it escapes: no exception, and no change of device or stream.
#pragma once

#include <exception>
#include <string>

#include "core/training.hpp"

namespace harken::torch_plugin {

// Null, or the first line of what `body` threw. PyTorch's further lines are a backtrace.
template <typename Body>
const char* failure_of(Body body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    message = message.substr(0, message.find('\n'));
    return message.c_str();
  }
}

// A Guard makes a device, and a stream of it, current while it lives.
template <typename Guard, void (*kKernel)(const Problem&, const Dropout&)>
const char* run_guarded(const Problem& problem, const Dropout& dropout, void* stream) {
  return failure_of([&] {
    const Guard guard(problem.device.index, stream);
    kKernel(problem, dropout);
  });
}

}  // namespace harken::torch_plugin
