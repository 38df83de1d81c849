#include <algorithm>
#include <cmath>
#include <cstddef>
#include <memory>
#include <vector>

#include "providers/cpu/clear.hpp"
#include "providers/cpu/passes.hpp"
#include "providers/cpu/prefixes.hpp"
#include "providers/cpu/schedule.hpp"
#include "providers/cpu/threads.hpp"

namespace harken::cpu {
namespace {

void clear_padding(const Problem& problem) {
  const Rows& lse = problem.lse;
  for_each_padding(problem, [&](int32_t page, Range padding) {
    const Rows& out = problem.out;
    clear_rows(out, problem.dtype, page, padding);
    if (problem.out_remainder != nullptr) {  // Nothing reads these bytes, but an operator's results must repeat.
      std::fill(problem.out_remainder + out.contiguous_offset(page, padding.begin, 0),
                problem.out_remainder + out.contiguous_offset(page, padding.end, 0), 0);
    }
    for (int32_t row = padding.begin; lse.data != nullptr && row < padding.end; ++row) {
      for (int32_t head = 0; head < lse.heads; ++head)
        static_cast<float*>(lse.data)[lse.offset(page, row, head)] = -INFINITY;
    }
  });
}

void write_s_dmask(const Problem& problem, const Dropout& dropout, const Kernel& kernel, int threads,
                   Interrupt& interrupt) {
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    clear_rows(dropout.s_dmask, problem.dtype, index, {0, dropout.s_dmask.rows});
    const int64_t rows = int64_t{sequence.q_len} * problem.group_size();
    parallel_for(rows * problem.k.heads, threads, interrupt, [&](int64_t task, int /*thread*/) {
      const auto kv_head = static_cast<int32_t>(task / rows);
      kernel.write_signed_weights(problem, dropout, {sequence, {kv_head, kv_head + 1}, task % rows, 1});
    });
  }
}

void attend(const Problem& problem, const Dropout& dropout, const Kernel& kernel, const Schedule& schedule,
            const ScratchLoan<Scratch>& scratch, float* partials, Interrupt& interrupt) {
  const Problem unmasked = without_masks(problem);
  const auto problem_of = [&](const Unit& unit) -> const Problem& {
    return unit.stretch != nullptr && unit.stretch->count > 1 ? unmasked : problem;
  };
  const auto attend_units = [&](int64_t first, int64_t end, Scratch& memory) {
    Unit next = schedule.unit(first);
    for (int64_t index = first + 1; index <= end; ++index) {
      const Unit unit = next;
      if (index < end) next = schedule.unit(index);
      kernel.attend(problem_of(unit), dropout, unit, index < end ? &next : nullptr, memory);
      if (index < end && interrupt.is_requested()) return;
    }
  };
  // Chunks come last: they are short, and level the end.
  const int64_t unit_tasks = schedule.unit_tasks();
  parallel_for(unit_tasks + schedule.chunk_tasks(), schedule.threads(), interrupt, [&](int64_t task, int thread) {
    if (task < unit_tasks)
      return attend_units(schedule.first_unit(task), schedule.first_unit(task + 1), scratch[thread]);
    const int64_t chunk_task = task - unit_tasks;
    const SplitUnit& split = schedule.owner_of(chunk_task);
    const int32_t chunk =
        split.chunks.size() - 1 - static_cast<int32_t>(chunk_task - split.first_task);  // Widest first.
    float* partial = &partials[split.first_float + chunk * partial_floats(split.unit.rows(), problem.v.columns)];
    kernel.attend_chunk(problem_of(split.unit), dropout, split.unit, split.chunks.begin + chunk, scratch[thread],
                        partial);
  });
  parallel_for(std::ssize(schedule.split_units()), schedule.threads(), interrupt, [&](int64_t task, int thread) {
    const SplitUnit& split = schedule.split_units()[task];
    kernel.combine_chunks(problem_of(split.unit), dropout, split.unit, scratch[thread], &partials[split.first_float]);
  });
}

}  // namespace

void forward(const Problem& problem, const Dropout& dropout, const Kernel& kernel, int available_threads,
             Interrupt& interrupt) {
  // Whatever can fail comes before the first write.
  const SharedPrefixes prefixes(problem);
  std::vector<Schedule> schedules;
  for (const std::vector<Stretch>& round : prefixes.rounds()) schedules.emplace_back(problem, available_threads, round);
  if (schedules.empty()) schedules.emplace_back(problem, available_threads);
  const int threads = std::ranges::max_element(schedules, {}, &Schedule::threads)->threads();
  const size_t floats = std::ranges::max_element(schedules, {}, &Schedule::partial_floats)->partial_floats();
  const ScratchLoan<Scratch> scratch(threads, interrupt);
  const auto partials = std::make_unique_for_overwrite<float[]>(floats);

  for (const Schedule& schedule : schedules)
    attend(problem, dropout, kernel, schedule, scratch, partials.get(), interrupt);
  clear_padding(problem);
  if (!dropout.s_dmask.empty()) write_s_dmask(problem, dropout, kernel, threads, interrupt);
}

}  // namespace harken::cpu
