#include "core/interrupt.hpp"

#include "core/error.hpp"

namespace harken {

Interrupt no_interrupt;  // NOLINT(bugprone-throwing-static-initialization): none of its members can throw.

bool Interrupt::is_requested() {
  constexpr std::chrono::milliseconds kPause(100);  // Asking may mean waiting for Python's lock.
  if (requested_) return true;
  if (!is_possible() || std::this_thread::get_id() != caller_) return false;
  if (next_question_ != Clock::time_point()) {
    if (Clock::now() < next_question_) return false;
    requested_ = ask_(argument_) != 0;
  }
  next_question_ = Clock::now() + kPause;
  return requested_;
}

void Interrupt::fail_if_requested() {
  if (is_requested()) throw Failure(HARKEN_INTERRUPTED, "the caller's should_stop ended the call");
}

}  // namespace harken
