#include "providers/cpu/threads.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <thread>

namespace harken::cpu {
namespace {

// A forked child would wait for ever for its parent's OpenMP threads. Those may be PyTorch's, so the handler cannot
// wait for our first call.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// By the calling thread once it has no task left: at OpenMP's barrier it could not ask about an interrupt.
void wait_for_team(const std::atomic<int>& finished, Interrupt& interrupt) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (finished < omp_get_num_threads() && !interrupt.is_requested()) {
    const auto nap = std::min<std::chrono::nanoseconds>((std::chrono::steady_clock::now() - start) / 100, 10ms);
    nap < 50us ? std::this_thread::yield() : std::this_thread::sleep_for(nap);
  }
}

}  // namespace

int available_threads() { return forked || omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

void parallel_for(int64_t count, int threads, Interrupt& interrupt, const std::function<void(int64_t, int)>& body) {
  if (count == 0) return;
  std::atomic<int64_t> next = 0;
  std::atomic<int> started = 0, finished = 0;
  const auto work = [&] {
    const int thread = started++;
    if (thread >= threads) return;
    // Flushing subnormals is set for each thread, and would make bits depend on who takes a task.
    std::fenv_t callers;
    std::fegetenv(&callers);
    std::fesetenv(FE_DFL_ENV);
    for (int64_t task = next++; task < count && !interrupt.is_requested(); task = next++) body(task, thread);
    std::fesetenv(&callers);
  };
  if (std::min<int64_t>(count, threads) <= 1) {
    work();
  } else {
    // The whole team, even if some have no work: OpenMP ends the threads that a smaller team leaves out.
#pragma omp parallel
    {
      work();
      ++finished;
      if (omp_get_thread_num() == 0 && interrupt.is_possible()) wait_for_team(finished, interrupt);
    }
  }
  interrupt.fail_if_requested();
}

}  // namespace harken::cpu
