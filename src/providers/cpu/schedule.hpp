// How a call's work is cut into tasks that keep all threads busy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "providers/cpu/work.hpp"

namespace harken::cpu {

// A unit too long for one thread. Each of its chunks is a task, and their partials are then combined.
struct SplitUnit {
  Unit unit;
  Range chunks;
  int64_t first_task = 0;
  size_t first_float = 0;  // Of its partial results.
};

class Schedule {
 public:
  Schedule(const Problem& problem, int available_threads);
  // Of one round of SharedPrefixes.
  Schedule(const Problem& problem, int available_threads, std::span<const Stretch> stretches);

  // Fewer than are available if the call is too small to repay waking them.
  int threads() const { return threads_; }

  // Whole units, the longer ones first.
  int64_t units() const { return units_; }
  Unit unit(int64_t index) const;

  // A task takes neighbouring units in order, so that each can prefetch the next. It ends where the next task begins.
  int64_t unit_tasks() const { return std::ssize(first_units_) - 1; }
  int64_t first_unit(int64_t task) const { return first_units_[task]; }

  // Only a few for each thread.
  const std::vector<SplitUnit>& split_units() const { return split_units_; }
  int64_t chunk_tasks() const { return chunk_tasks_; }
  const SplitUnit& owner_of(int64_t chunk_task) const;
  size_t partial_floats() const { return partial_floats_; }

 private:
  // One sequence's units, or one stretch's.
  struct Cut {
    Sequence sequence;  // For a stretch only the lengths count: its queries and its keys.
    const Stretch* stretch = nullptr;
    int64_t run = 1;           // Its run_rows.
    int32_t heads = 1;         // Of a unit.
    int32_t head_rows = 0;     // Likewise.
    double cost = 0;           // Likewise.
    int32_t staged_heads = 1;  // So many KV heads share a copy of their biases, if more than one.
    int64_t first_unit = 0;
  };

  int64_t rows_of(const Sequence& sequence) const;
  int64_t blocks_of(const Cut& cut) const;  // Into which a KV head's rows are cut.
  int64_t units_of(const Cut& cut) const;
  Unit unit_of(const Cut& cut, int64_t index) const;
  void plan(const std::vector<Cut>& uncut, int available_threads);
  void add(Cut cut, double share);
  void stage_biases(Cut& cut, double rows_in_share) const;
  void form_tasks();
  void split_by_keys(const Cut& cut, Range chunks);

  const Problem& problem_;
  int threads_ = 1;
  std::vector<Cut> cuts_;
  int64_t units_ = 0;
  std::vector<int64_t> first_units_;
  std::vector<SplitUnit> split_units_;
  int64_t chunk_tasks_ = 0;
  double split_cost_ = 0;
  size_t partial_floats_ = 0;
};

struct GradientSchedule {
  int threads = 1;
  std::vector<GradientTask> tasks;  // Whole heads, the longer ones first, and then the parts of the others.
  std::vector<int64_t> chains;      // The tasks from one of these up to the next run in order on one thread.
  int32_t most_keys = 0;            // Of a task that wants dk and dv.
};

GradientSchedule schedule_gradients(const Problem& problem, int available_threads);
// For a call that wants attn_mask's gradient.
GradientSchedule schedule_mask_gradients(const Problem& problem, int available_threads);

}  // namespace harken::cpu
