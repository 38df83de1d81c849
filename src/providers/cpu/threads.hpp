// The provider's one use of OpenMP.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "core/interrupt.hpp"

namespace harken::cpu {

// What OpenMP allows the calling thread, which is what torch.set_num_threads and OMP_NUM_THREADS set.
int available_threads();

// Calls body(task, thread) for tasks 0 to count - 1, handing them out in that order to threads 0 to threads - 1.
// `body` must not throw. It runs in the default floating-point environment. After an interrupt no task starts, and this
// throws once those under way have ended.
void parallel_for(int64_t count, int threads, Interrupt& interrupt, const std::function<void(int64_t, int)>& body);

// Memory for each thread of a call. The calling thread keeps it between calls, which spares each the page faults. It is
// taken out meanwhile, because asking about an interrupt may run a signal handler that makes a call of its own.
template <typename Memory>
class ScratchLoan {
 public:
  ScratchLoan(int threads, Interrupt& interrupt) : memories_(std::exchange(kept(), {})) {
    while (std::ssize(memories_) < threads) memories_.push_back(std::make_unique_for_overwrite<Memory>());
    for (const auto& memory : memories_) memory->interrupt = &interrupt;
  }
  ~ScratchLoan() { kept() = std::move(memories_); }
  ScratchLoan(const ScratchLoan&) = delete;
  ScratchLoan& operator=(const ScratchLoan&) = delete;

  Memory& operator[](int thread) const { return *memories_[thread]; }

 private:
  using Memories = std::vector<std::unique_ptr<Memory>>;

  static Memories& kept() {
    thread_local Memories memories;
    return memories;
  }

  Memories memories_;
};

}  // namespace harken::cpu
