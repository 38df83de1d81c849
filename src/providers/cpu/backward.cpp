#include <memory>

#include "providers/cpu/clear.hpp"
#include "providers/cpu/passes.hpp"
#include "providers/cpu/schedule.hpp"
#include "providers/cpu/threads.hpp"

namespace harken::cpu {
namespace {

struct alignas(64) CacheLine {
  float floats[16];
};

// No task writes the rows that these two clear.

void clear_unused_of_dense(const Problem& problem, const Gradients& gradients) {
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Range unused = {resolve_sequence(problem, index).k_len, problem.k.rows};
    for (const Rows& gradient : {gradients.dk, gradients.dv}) clear_rows(gradient, problem.dtype, index, unused);
  }
}

// Those before, between and after the sequences.
void clear_unused_of_packed(const Problem& problem, const Gradients& gradients) {
  const Range used = rows_in_sequences(problem);
  clear_rows(gradients.dq, problem.dtype, 0, {0, used.begin});
  clear_rows(gradients.dq, problem.dtype, 0, {used.end, problem.q.rows});
  for (const Rows& gradient : {gradients.dk, gradients.dv}) {
    int32_t written = 0;
    for (int32_t index = 0; index < problem.sequences; ++index) {
      const Sequence sequence = resolve_sequence(problem, index);
      clear_rows(gradient, problem.dtype, 0, {written, sequence.k_begin});
      written = sequence.k_begin + sequence.k_len;
    }
    clear_rows(gradient, problem.dtype, 0, {written, problem.k.rows});
  }
}

}  // namespace

void backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients, const Kernel& kernel,
              int available_threads, Interrupt& interrupt) {
  // Whatever can fail comes before the first write.
  const GradientSchedule schedule = schedule_gradients(problem, available_threads);
  const ScratchLoan<GradientScratch> scratch(schedule.threads, interrupt);
  const size_t lines = divide_up(key_sum_floats(problem, schedule.most_keys) * sizeof(float), sizeof(CacheLine));
  const auto key_sums = std::make_unique_for_overwrite<CacheLine[]>(lines * schedule.threads);

  const int64_t tasks = std::ssize(schedule.tasks), sinks = gradients.dsink != nullptr ? problem.q.heads : 0;
  parallel_for(tasks + sinks, schedule.threads, interrupt, [&](int64_t task, int thread) {
    if (task < tasks) {
      auto* sums = reinterpret_cast<float*>(key_sums.get() + lines * thread);
      return kernel.differentiate(problem, dropout, gradients, schedule.tasks[task], scratch[thread], sums);
    }
    const auto head = static_cast<int32_t>(task - tasks);
    double sum = 0;
    for (int32_t index = 0; index < problem.sequences; ++index)
      sum += kernel.sink_gradient(problem, gradients, resolve_sequence(problem, index), head);
    gradients.dsink[head * gradients.dsink_stride] = static_cast<float>(sum);
  });
  problem.packed() ? clear_unused_of_packed(problem, gradients) : clear_unused_of_dense(problem, gradients);
}

}  // namespace harken::cpu
