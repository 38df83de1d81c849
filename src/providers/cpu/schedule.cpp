#include "providers/cpu/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <queue>
#include <utility>

namespace harken::cpu {
namespace {

// Costs count multiply-adds.
constexpr double kLeastCostOfAThread = 2e5;
constexpr double kRowsToReadAKey = 8;  // Reading and converting a key takes as long as using it for this many rows.
constexpr double kKeysToMoveARow = 16;
constexpr double kTasksPerThread = 8;

// The largest part when `count` is cut evenly, in multiples of `step`, into parts of at most `most`.
int32_t even_part(int64_t count, double most, int32_t step) {
  const int64_t steps = divide_up<int64_t>(count, step);
  const int64_t parts = divide_up(steps, larger<int64_t>(static_cast<int64_t>(most) / step, 1));
  return static_cast<int32_t>(smaller(divide_up(steps, parts) * step, count));
}

// Of some rows of one KV head, if each sees as many keys as any.
double cost_of(const Problem& problem, const Sequence& sequence, int64_t head_rows) {
  const int64_t window = int64_t{problem.window.left} + problem.window.right + 1;
  const int64_t keys = problem.indexed() ? problem.listed_keys() : smaller<int64_t>(window, sequence.k_len);
  const int64_t readings = problem.indexed() ? divide_up(head_rows, run_rows(problem, sequence)) : 1;
  return (static_cast<double>(head_rows) + kRowsToReadAKey * static_cast<double>(readings)) *
         (static_cast<double>(keys) + kKeysToMoveARow) * (problem.k.columns + problem.qv.columns + problem.v.columns);
}

// What the walks of a sequence's runs cover.
Range numbers_in_use(const Problem& problem, const Sequence& sequence) {
  if (problem.indexed()) return {0, problem.listed_keys()};
  return is_band(problem) ? sequence.keys_in_use(problem.window) : keys_seen_by(problem, sequence, {0, sequence.q_len});
}

// Joins neighbouring pieces of work into chains, in which each piece can prefetch the next. A chain takes a fixed part
// of the work that is left, so the last ones are single pieces, which level the end. It is also short, since costs
// ignore masks, and a few pieces may turn out to be all the work.
class Chains {
 public:
  Chains(double total, int threads) : left_(total), threads_(threads) {}

  // Adds a piece, and returns whether it begins a chain.
  bool begins_with(double cost) {
    const bool begins = cost > room_;
    if (begins) room_ = threads_ == 1 ? INFINITY : smaller(left_ / (threads_ * kTasksPerThread), kMostCost);
    room_ -= cost, left_ -= cost;
    return begins;
  }

 private:
  static constexpr double kMostCost = 5e7;  // About a millisecond.

  double left_;
  double room_ = -1;
  int threads_;
};

// Whether the heads of a bias are neighbours, and enough to be read by quads.
bool has_heads_innermost(const AttnMask& mask) {
  return mask.is_bias() && mask.values.head_stride == 1 && mask.values.column_stride > 1 &&
         int64_t{mask.values.heads} * dtype_bytes(mask.dtype) >= kQuadBytes;
}

GradientTask whole_head(const Problem& problem, const Sequence& sequence, int32_t kv_head) {
  return {sequence, kv_head, 0, int64_t{sequence.q_len} * problem.group_size(), {0, sequence.k_len}};
}

// About `parts` tasks for dk and dv, and as many for dq. Under a causal mask, early keys and late rows take longest.
void add_parts(const Problem& problem, const GradientTask& whole, double parts, std::vector<GradientTask>& tasks) {
  const auto step = [](int64_t count, double steps, int64_t multiple) {
    return (static_cast<int64_t>(static_cast<double>(count) / steps) / multiple + 1) * multiple;
  };
  // Every part reads every list and query, which less than a tile of each list's keys would not repay.
  const int32_t listed_tiles = problem.listed_keys() / kTileKeys + 1;
  const double key_parts = problem.indexed() ? smaller<double>(parts, listed_tiles) : parts;
  GradientTask part = whole;
  part.wants_dq = false;
  for (int64_t key = 0; key < whole.keys.end; key = part.keys.end) {
    const int64_t end = smaller<int64_t>(key + step(whole.keys.end, key_parts, kTileKeys), whole.keys.end);
    part.keys = {static_cast<int32_t>(key), static_cast<int32_t>(end)};
    tasks.push_back(part);
  }
  part = whole;
  part.wants_dkv = false;
  const int64_t rows = step(whole.end_row, parts, kGradientRows);
  for (; part.end_row > 0; part.end_row = part.first_row) {
    part.first_row = (part.end_row - 1) / rows * rows;
    tasks.push_back(part);
  }
}

}  // namespace

// A whole head takes five products, and one in parts seven, as both kinds of part need P and dP. So a head is cut only
// if it would end well after the threads' fair share.
GradientSchedule schedule_gradients(const Problem& problem, int available_threads) {
  constexpr double kTimesTheForwardCost = 2.5, kLatestEnd = 1.2;
  std::vector<std::pair<double, Sequence>> costs;
  double total = 0;
  for (int32_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    if (sequence.q_len == 0 && sequence.k_len == 0) continue;
    costs.emplace_back(cost_of(problem, sequence, int64_t{sequence.q_len} * problem.group_size()), sequence);
    total += problem.k.heads * costs.back().first;
  }
  std::ranges::stable_sort(costs, std::greater{}, [](const auto& entry) { return entry.first; });

  GradientSchedule schedule;
  schedule.threads =
      static_cast<int>(clamped<double>(kTimesTheForwardCost * total / kLeastCostOfAThread, 1, available_threads));
  const double share = total / schedule.threads;
  std::priority_queue loads(std::greater{}, std::vector<double>(schedule.threads));
  std::vector<GradientTask> parts;
  Chains chains(total, schedule.threads);
  for (const auto& [cost, sequence] : costs) {
    for (int32_t head = 0; head < problem.k.heads; ++head) {
      const GradientTask whole = whole_head(problem, sequence, head);
      const double end = loads.top() + cost;
      if (end > kLatestEnd * share) {
        add_parts(problem, whole, cost / share * kTasksPerThread, parts);
        continue;
      }
      loads.pop();
      loads.push(end);
      if (chains.begins_with(cost)) schedule.chains.push_back(std::ssize(schedule.tasks));
      schedule.tasks.push_back(whole);
    }
  }
  for (const GradientTask& part : parts) {
    schedule.chains.push_back(std::ssize(schedule.tasks));
    schedule.tasks.push_back(part);
  }
  schedule.chains.push_back(std::ssize(schedule.tasks));
  for (const GradientTask& task : schedule.tasks) {
    if (task.wants_dkv) schedule.most_keys = larger(schedule.most_keys, task.keys.size());
  }
  return schedule;
}

// The heads that add to the same elements form a chain, so the sums need no lock and have one order.
GradientSchedule schedule_mask_gradients(const Problem& problem, int available_threads) {
  const Rows& mask = problem.attn_mask.values;
  const int64_t sequences = problem.sequences, heads = problem.k.heads;
  const bool sequences_share = !problem.packed() && mask.pages == 1, heads_share = mask.heads == 1;
  GradientSchedule schedule;
  const auto chain = larger<int64_t>((sequences_share ? sequences : 1) * (heads_share ? heads : 1), 1);
  schedule.threads = static_cast<int>(clamped<int64_t>(sequences * heads / chain, 1, available_threads));
  for (int64_t task = 0; task <= sequences * heads; task += chain) schedule.chains.push_back(task);
  for (int64_t task = 0; task < sequences * heads; ++task) {
    const auto index = static_cast<int32_t>(sequences_share ? task % sequences : task / heads);
    const auto head = static_cast<int32_t>(sequences_share ? task / sequences : task % heads);
    schedule.tasks.push_back(whole_head(problem, resolve_sequence(problem, index), head));
    schedule.most_keys = larger(schedule.most_keys, schedule.tasks.back().keys.size());
  }
  return schedule;
}

Schedule::Schedule(const Problem& problem, int available_threads) : problem_(problem) {
  std::vector<Cut> uncut;
  for (int32_t index = 0; index < problem.sequences; ++index) {
    if (const Sequence sequence = resolve_sequence(problem, index); sequence.q_len > 0) uncut.push_back({sequence});
  }
  plan(uncut, available_threads);
}

Schedule::Schedule(const Problem& problem, int available_threads, std::span<const Stretch> stretches)
    : problem_(problem) {
  std::vector<Cut> uncut;
  for (const Stretch& stretch : stretches) {
    Sequence lengths{.k_len = stretch.keys.size()};
    for (const Member& member : std::span(stretch.members, stretch.count)) lengths.q_len += member.sequence.q_len;
    const bool is_whole = stretch.is_last && !stretch.resumes;
    uncut.push_back(is_whole ? Cut{stretch.members->sequence} : Cut{lengths, &stretch});
  }
  plan(uncut, available_threads);
}

void Schedule::plan(const std::vector<Cut>& uncut, int available_threads) {
  double total = 0;
  for (const Cut& cut : uncut) total += problem_.k.heads * cost_of(problem_, cut.sequence, rows_of(cut.sequence));
  threads_ = static_cast<int>(clamped<double>(total / kLeastCostOfAThread, 1, available_threads));
  const double share = threads_ == 1 ? INFINITY : total / (threads_ * kTasksPerThread);
  for (const Cut& cut : uncut) add(cut, share);
  std::ranges::stable_sort(cuts_, std::greater{}, &Cut::cost);
  for (Cut& cut : cuts_) {
    cut.first_unit = units_;
    units_ += units_of(cut);
  }
  form_tasks();
}

// Units that share staged biases must be in one task.
void Schedule::form_tasks() {
  double total = 0;
  for (const Cut& cut : cuts_) total += cut.cost * static_cast<double>(units_of(cut));
  Chains chains(total, threads_);
  for (const Cut& cut : cuts_) {
    for (int64_t index = 0, end = units_of(cut); index < end;) {
      const int32_t count = cut.staged_heads > 1 ? unit_of(cut, index).staged_heads.size() : 1;
      if (chains.begins_with(count * cut.cost)) first_units_.push_back(cut.first_unit + index);
      index += count;
    }
  }
  first_units_.push_back(units_);
}

Unit Schedule::unit(int64_t index) const {
  const Cut& cut = *std::prev(std::ranges::upper_bound(cuts_, index, {}, &Cut::first_unit));
  return unit_of(cut, index - cut.first_unit);
}

const SplitUnit& Schedule::owner_of(int64_t chunk_task) const {
  return *std::prev(std::ranges::upper_bound(split_units_, chunk_task, {}, &SplitUnit::first_task));
}

int64_t Schedule::rows_of(const Sequence& sequence) const { return int64_t{sequence.q_len} * problem_.group_size(); }

int64_t Schedule::blocks_of(const Cut& cut) const {
  const int64_t rows = rows_of(cut.sequence), head_rows = cut.head_rows;
  return rows / cut.run * divide_up(cut.run, head_rows) + divide_up(rows % cut.run, head_rows);
}

int64_t Schedule::units_of(const Cut& cut) const { return blocks_of(cut) * divide_up(problem_.k.heads, cut.heads); }

// A head's units are neighbours, so that they find its keys in cache. Later rows come first: under a causal mask they
// take longest. Heads that share staged biases take each block of rows in turn.
Unit Schedule::unit_of(const Cut& cut, int64_t index) const {
  const auto blocks = larger<int64_t>(blocks_of(cut), 1);
  const auto blocks_of_a_run = larger<int64_t>(divide_up<int64_t>(cut.run, cut.head_rows), 1);
  const int64_t units_of_a_team = blocks * cut.staged_heads, in_team = index % units_of_a_team;
  const auto first_head = static_cast<int32_t>(index / units_of_a_team * cut.staged_heads * cut.heads);
  const int32_t team = smaller(cut.staged_heads, problem_.k.heads - first_head);
  const auto head = static_cast<int32_t>(first_head + in_team % team);
  const int64_t block = blocks - 1 - in_team / team, row_in_run = block % blocks_of_a_run * cut.head_rows;
  const int64_t first_row = block / blocks_of_a_run * cut.run + row_in_run;
  const int64_t rows_left = smaller(cut.run - row_in_run, rows_of(cut.sequence) - first_row);
  return {.sequence = cut.stretch != nullptr ? cut.stretch->members->sequence : cut.sequence,
          .kv_heads = {head, head + smaller(cut.heads, problem_.k.heads - head)},
          .first_row = first_row,
          .head_rows = static_cast<int32_t>(smaller<int64_t>(cut.head_rows, rows_left)),
          .narrow = cut.run <= kNarrowRows,
          .stretch = cut.stretch,
          .staged_heads = cut.staged_heads > 1 ? Range{first_head, first_head + team} : Range{}};
}

// Makes units as large as `share` allows. A sequence of few rows is cut by keys first, which repeats no reading.
void Schedule::add(Cut cut, double share) {
  const Sequence& sequence = cut.sequence;
  const int64_t rows = cut.run = run_rows(problem_, sequence);
  const Range chunks =
      cut.stretch != nullptr ? cut.stretch->chunks() : Chunks::covering(numbers_in_use(problem_, sequence));
  constexpr int32_t kMostSplitChunks = 160;  // About seven million keys. Each chunk holds a partial result.
  const bool splits = rows_of(sequence) <= kFewRows && chunks.size() > 1 && chunks.size() <= kMostSplitChunks;
  const double heads_in_share = share * (splits ? chunks.size() : 1) / cost_of(problem_, sequence, rows);
  const bool heads_share_keys = !problem_.indexed() || problem_.key_indices.heads_of_a_list == problem_.q.heads;
  if (rows <= kNarrowRows && heads_share_keys) {
    cut.heads = even_part(problem_.k.heads, smaller(heads_in_share, kFewRows / static_cast<double>(rows)), 1);
  }
  const double most_rows = splits ? kUnitRows : heads_in_share * static_cast<double>(rows);
  cut.head_rows = even_part(rows, smaller<double>(most_rows, kUnitRows), kRowStep);
  cut.cost = cut.heads * cost_of(problem_, sequence, cut.head_rows);
  // Chunks run last, so a long unit may stay whole once there are enough of them to keep all threads busy meanwhile.
  if (splits && cut.cost > share && split_cost_ < threads_ * cut.cost) return split_by_keys(cut, chunks);
  if (rows > kNarrowRows && cut.stretch == nullptr && !problem_.indexed() && has_heads_innermost(problem_.attn_mask)) {
    stage_biases(cut, share / cost_of(problem_, sequence, rows) * static_cast<double>(rows));
  }
  cuts_.push_back(cut);
}

// More heads use more of each cache line, and more rows share each conversion of the keys. Together they must fit in
// the scratch memory, or else nothing is staged.
void Schedule::stage_biases(Cut& cut, double rows_in_share) const {
  constexpr double kWantedRows = 4 * kRowStep;
  const int32_t group = problem_.group_size();
  const int32_t quad = divide_up(kQuadBytes / static_cast<int32_t>(dtype_bytes(problem_.attn_mask.dtype)), group);
  const int64_t room = kStagedBiases / staged_bias_stride(cut.sequence);
  const double all_rows = smaller(static_cast<double>(room), rows_in_share);
  const int32_t heads = even_part(problem_.k.heads, all_rows / smaller<double>(cut.run, kWantedRows), quad);
  if (heads <= 1) return;
  const int64_t spare_rows = kRowStep % group != 0 ? 2 * group : 0;  // A unit may begin and end within a query.
  const int64_t rows_that_fit = room / heads - spare_rows;
  if (rows_that_fit < kRowStep) return;
  cut.staged_heads = heads;
  cut.head_rows =
      even_part(cut.run, smaller<double>(all_rows / heads, smaller<int64_t>(rows_that_fit, kUnitRows)), kRowStep);
  cut.cost = cost_of(problem_, cut.sequence, cut.head_rows);
}

void Schedule::split_by_keys(const Cut& cut, Range chunks) {
  for (int64_t index = 0; index < units_of(cut); ++index) {
    const Unit unit = unit_of(cut, index);
    split_units_.push_back({unit, chunks, chunk_tasks_, partial_floats_});
    chunk_tasks_ += chunks.size();
    split_cost_ += cut.cost;
    partial_floats_ += chunks.size() * cpu::partial_floats(unit.rows(), problem_.v.columns);
  }
}

}  // namespace harken::cpu
