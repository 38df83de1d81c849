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

// The keys before, between and after the sequences', which no task writes.
void clear_unused_keys(const Problem& problem, const Rows& gradient) {
  int32_t written = 0;
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    const Range unused = problem.packed() ? Range{written, sequence.k_begin} : Range{sequence.k_len, gradient.rows};
    clear_rows(gradient, problem.dtype, sequence.k_page, unused);
    written = sequence.k_begin + sequence.k_len;
  }
  if (problem.packed()) clear_rows(gradient, problem.dtype, 0, {written, gradient.rows});
}

}  // namespace

void backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients, const Kernel& kernel,
              int available_threads, Interrupt& interrupt) {
  // Whatever can fail comes before the first write.
  const Rows& dmask = gradients.dattn_mask;
  const GradientSchedule schedule =
      (dmask.data != nullptr ? schedule_mask_gradients : schedule_gradients)(problem, available_threads);
  const ScratchLoan<GradientScratch> scratch(schedule.threads, interrupt);
  const size_t lines = divide_up(key_sum_floats(problem, schedule.most_keys) * sizeof(float), sizeof(CacheLine));
  const auto key_sums = std::make_unique_for_overwrite<CacheLine[]>(lines * schedule.threads);

  for (int32_t page = 0; dmask.data != nullptr && page < dmask.pages; ++page)
    clear_rows(dmask, HARKEN_FLOAT32, page, {0, dmask.rows});
  const int64_t tasks = std::ssize(schedule.chains) - 1, sinks = gradients.dsink != nullptr ? problem.q.heads : 0;
  parallel_for(tasks + sinks, schedule.threads, interrupt, [&](int64_t task, int thread) {
    if (task < tasks) {
      auto* sums = reinterpret_cast<float*>(key_sums.get() + lines * thread);
      const int64_t end = schedule.chains[task + 1];
      for (int64_t link = schedule.chains[task]; link < end && !interrupt.is_requested(); ++link) {
        const GradientTask* next = link + 1 < end ? &schedule.tasks[link + 1] : nullptr;
        kernel.differentiate(problem, dropout, gradients, schedule.tasks[link], next, scratch[thread], sums);
      }
      return;
    }
    const auto head = static_cast<int32_t>(task - tasks);
    double sum = 0;
    for (int32_t index = 0; index < problem.sequences; ++index)
      sum += kernel.sink_gradient(problem, gradients, resolve_sequence(problem, index), head);
    gradients.dsink[head * gradients.dsink_stride] = static_cast<float>(sum);
  });
  for_each_padding(problem, [&](int32_t page, Range rows) { clear_rows(gradients.dq, problem.dtype, page, rows); });
  clear_unused_keys(problem, gradients.dk);
  clear_unused_keys(problem, gradients.dv);
}

}  // namespace harken::cpu
