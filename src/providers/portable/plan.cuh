// Numbers the items of every sequence, on the device, since only it may know the lengths.
#pragma once

#include "gpu/platform.hpp"
#include "providers/portable/work.hpp"

namespace harken::portable {

struct Sums {
  int64_t before;  // Over the threads before this one.
  int64_t total;
};

// Within each team, and then over the teams.
__device__ inline Sums sum_over_block(int64_t value) {
  __shared__ int64_t values[kTeams][kTeamThreads], totals[kTeams];
  const auto sum = [](const int64_t* terms, unsigned count, unsigned own) {
    Sums sums{};
    for (unsigned index = 0; index < count; ++index) {
      if (index == own) sums.before = sums.total;
      sums.total += terms[index];
    }
    return sums;
  };
  const unsigned team = threadIdx.x / kTeamThreads, lane = threadIdx.x % kTeamThreads;
  values[team][lane] = value;
  __syncthreads();
  const Sums within = sum(values[team], kTeamThreads, lane);
  if (lane == 0) totals[team] = within.total;
  __syncthreads();
  const Sums over = sum(totals, kTeams, team);
  return {over.before + within.before, over.total};
}

// What a sequence asks for, over all KV heads, if its tiles are short.
struct Load {
  __device__ Load(const Problem& problem, const Plan& plan) : chunks(larger(plan.chunks.size(), 1)) {
    if (const int64_t unit = unit_rows(problem, plan.sequence); unit <= kMostShortRows) {
      rows = problem.k.heads * unit;
      tiles = problem.k.heads * divide_up<int64_t>(unit, kTeams);
    }
  }

  __device__ int64_t slots_if_over(int64_t most_whole_chunks) const {
    return chunks > most_whole_chunks && rows * chunks <= kSlots ? rows * chunks : 0;
  }

  int32_t chunks;
  int64_t rows = 0;
  int64_t tiles = 0;
};

// One block. Each thread has a run of neighbouring sequences.
static __global__ void __launch_bounds__(kThreads) plan_items(const Params params) {
  const Problem& problem = params.problem;
  const int64_t run = divide_up(problem.sequences, kThreads);
  const auto for_each_plan = [&](auto body) {
#pragma unroll 1
    for (int64_t index = threadIdx.x * run; index < smaller<int64_t>((threadIdx.x + 1) * run, problem.sequences);
         ++index) {
      body(params.plans[index]);
    }
  };
  const auto sum_over_loads = [&](auto term) {
    int64_t sum = 0;
    for_each_plan([&](const Plan& plan) { sum += term(Load(problem, plan)); });
    return sum_over_block(sum);
  };

  for_each_plan([&](Plan& plan) {
    const Sequence sequence = resolve_sequence(problem, static_cast<int32_t>(&plan - params.plans));
    plan = {sequence, chunks_of(problem, sequence), sequence.fault != Fault::kNone};
  });

  // A sequence is worth splitting if a tile of it is over a quarter of a block's fair share, at four blocks a
  // multiprocessor. The longest are sure of their slots.
  const int64_t all_chunks = sum_over_loads([](const Load& load) { return load.tiles * load.chunks; }).total;
  const int64_t worth = larger<int64_t>(all_chunks / (16 * params.multiprocessors), 1);
  int64_t sure = worth, taken = 0;
  while ((taken = sum_over_loads([=](const Load& load) { return load.slots_if_over(sure); }).total) > kSlots) sure *= 2;

  // The rest go to the last sequences, so that short items follow whole ones and fill the gaps that these leave.
  const auto hoped_for = [=](const Load& load) { return load.slots_if_over(worth) - load.slots_if_over(sure); };
  const Sums hopes = sure == worth ? Sums{} : sum_over_loads(hoped_for);
  int64_t later_hopes = hopes.total - hopes.before, counts[kCounts] = {};
  for_each_plan([&](Plan& plan) {
    const Load load(problem, plan);
    const bool split = load.slots_if_over(taken + later_hopes <= kSlots ? worth : sure) > 0;
    const int64_t unit = unit_rows(problem, plan.sequence);
    later_hopes -= hoped_for(load);
    plan.is_split = split;
    for (int count = 0; count < kCounts; ++count) plan.before[count] = counts[count];
    counts[kTall] += unit > kMostShortRows ? problem.k.heads * divide_up<int64_t>(unit, params.tall_rows) : 0;
    counts[kShort] += split ? load.tiles * load.chunks : load.tiles;
    counts[kFold] += split ? load.rows : 0;
    counts[kSlot] += split ? load.rows * load.chunks : 0;
  });

#pragma unroll
  for (int count = 0; count < kCounts; ++count) {
    const Sums sums = sum_over_block(counts[count]);
    counts[count] = sums.before;
    if (threadIdx.x == 0) params.plans[problem.sequences].before[count] = sums.total;
  }
  for_each_plan([&](Plan& plan) {
    for (int count = 0; count < kCounts; ++count) plan.before[count] += counts[count];
  });
}

// Calls `body` with the plan of every `step`th item of one kind from `first` on, and the item's number in that plan.
template <Kind kKind, typename Body>
__device__ __forceinline__ void for_each_number(const Params& params, int64_t first, int64_t step, Body body) {
  const Plan* plans = params.plans;
  const int32_t sequences = params.problem.sequences;
  int32_t index = 0;
  for (int64_t number = first; number < plans[sequences].before[kKind]; number += step) {
    for (int32_t end = sequences; end - index > 1;) {
      const int32_t middle = index + (end - index) / 2;
      const bool is_later = plans[middle].before[kKind] <= number;
      index = is_later ? middle : index;
      end = is_later ? end : middle;
    }
    body(plans[index], number - plans[index].before[kKind]);
  }
}

// A tile of rows, with all its chunks or, in a split sequence, with one.
struct Item {
  Sequence sequence;
  int32_t kv_head;
  int64_t first_row;
  Range chunks;
};

// Calls `body` with each of this block's tall or short items.
template <Kind kKind, typename Body>
__device__ __forceinline__ void for_each_item(const Params& params, int tile_rows, Body body) {
  const Problem& problem = params.problem;
  for_each_number<kKind>(params, blockIdx.x, gridDim.x, [&](const Plan& plan, int64_t tile) {
    Item item{plan.sequence, 0, 0, plan.chunks};
    const int64_t row_tiles = divide_up<int64_t>(unit_rows(problem, item.sequence), tile_rows);
    if (kKind == kShort && plan.is_split) {
      // Later chunks go first, as they may be wider.
      const auto tiles = static_cast<int32_t>(row_tiles * problem.k.heads), number = static_cast<int32_t>(tile);
      const int32_t chunk = item.chunks.end - 1 - number / tiles;
      item.chunks = {chunk, chunk + 1};
      tile = number % tiles;
    }
    // So do later rows, which see more keys under a causal mask.
    item.kv_head = static_cast<int32_t>(tile % problem.k.heads);
    item.first_row = (row_tiles - 1 - tile / problem.k.heads) * tile_rows;
    body(item);
  });
}

}  // namespace harken::portable
