// The order of the items of a batch with few queries, which each block works out with a thread for each sequence.
//
// An item with large heads lasts tens of microseconds, and a block gets only a few. So they go strictly from the
// longest to the shortest, and a split sequence makes two runs of items: its full chunks, and its last ones. Those are
// of any width, and level the end.
#pragma once

#include "gpu/tensor_core/schedule/tile_scheduler.cuh"

namespace harken::tensor_core::hopper::large_head {

// Kept in shared memory, for at most kKeptSequences.
template <typename Config>
class DecodePlan {
  static constexpr int kTileRows = Config::kBlocks * Config::kRows, kTileKeys = Config::kKeys;

 public:
  struct Entry {
    uint32_t key;  // No two are equal, and the largest goes first.
    uint32_t amount;
  };

  // Needed only by `make`.
  struct alignas(16) Scratch {
    Entry units[kKeptSequences], partials[kKeptSequences], runs[2 * kKeptSequences];
    uint32_t costs[kKeptSequences / 32];
  };

  // By both consumers. The other functions are for the scheduler's warp, once it has waited.
  HARKEN_DEVICE void make(const Launch& launch, Scratch& scratch) {
    const uint32_t index = threadIdx.x - kWarpgroupThreads;
    if (uniform(index) < static_cast<uint32_t>(launch.problem.sequences)) add_sequence(launch, scratch, index);
    named_barrier_arrive(kMadeBarrier, kKeptSequences + 32);
  }

  static HARKEN_DEVICE void wait() { named_barrier_wait(kMadeBarrier, kKeptSequences + 32); }

  HARKEN_DEVICE uint32_t items(const Problem& problem) const {
    return __reduce_add_sync(kAllLanes, 32 * lane_index() < problem.sequences ? items_[lane_index()] : 0);
  }

  // A rehearsal needs no plan, and finds a chunk of a sequence that does not exist.
  HARKEN_DEVICE Assignment find(const Launch& launch, uint32_t number, SequencePlan& plan, bool rehearses) const {
    uint32_t index = kNoItem, run = 0;  // The item's place in the run that starts nearest before it.
#pragma unroll 2
    for (int32_t i = lane_index(); i < (rehearses ? 0 : 2 * launch.problem.sequences); i += 32) {
      if (first_items_[i] <= number && number - first_items_[i] < index) index = number - first_items_[i], run = i;
    }
    if (rehearses) index = 0;
    const uint32_t least = __reduce_min_sync(kAllLanes, index);
    run = __reduce_max_sync(kAllLanes, index == least ? run : 0);

    SequencePlan found = plan_of(launch, rehearses ? Sequence{.q_len = 1, .k_len = 1 << 20} : sequences_[run / 2]);
    found.split.first_partial = rehearses ? 0 : first_partials_[run / 2];
    plan = found;
    const uint32_t heads = launch.problem.k.heads, units = heads * found.row_tiles, unit = least % units;
    return {0, unit % heads, found.row_tiles - 1 - unit / heads, run % 2 == 1 ? 0 : 1 + least / units};
  }

 private:
  static constexpr uint32_t kNoItem = UINT32_MAX;
  static constexpr uint32_t kSlackTiles = 4;  // About what a split costs.
  static constexpr int kStepBarrier = 14, kMadeBarrier = 15;
  static_assert(kKeptSequences == Config::kConsumerWarps * 32);

  HARKEN_DEVICE void add_sequence(const Launch& launch, Scratch& scratch, uint32_t index) {
    const Problem& problem = launch.problem;
    const uint32_t count = problem.sequences, workers = Config::Worker::count();
    const SequencePlan plan = plan_of(launch, index < count ? resolve_after_plan(problem, index) : Sequence{});
    const Load load = load_of(problem, plan.sequence, launch.group.divisor(), kTileRows, kTileKeys);
    const uint32_t key = key_of(load.cost, 2 * index);
    sequences_[index] = plan.sequence;
    scratch.units[index] = {key, load.units};
    const uint32_t warps_cost = __reduce_add_sync(kAllLanes, load.units * load.cost);
    if (lane_index() == 0) scratch.costs[index / 32] = warps_cost;
    wait_for_others(count);

    // A unit that would end late is split, the longest first while there is room.
    const uint32_t cost = __reduce_add_sync(kAllLanes, 32U * lane_index() < count ? scratch.costs[lane_index()] : 0);
    uint2 firsts = sum_before(scratch.units, count, key);
    const uint32_t rounds = divide_up(firsts.x + load.units, workers);
    const uint32_t chunks = plan.split.chunks.size();
    const uint64_t needed = partials_needed(problem, plan.sequence, launch.group.divisor(), chunks);
    const bool ends_late = rounds * load.cost > cost / workers + kSlackTiles;
    const uint32_t partials = ends_late && chunks > 1 && needed <= kSplitPartials ? needed : 0;
    scratch.partials[index] = {key, partials};
    uint32_t first_partial = Split::kWalkedWhole;
    Entry runs[2] = {{key, load.units}, {}};
    if (wait_for_others(count, partials > 0)) {
      const uint32_t before = sum_before(scratch.partials, count, key).x;
      if (partials > 0 && before + partials <= kSplitPartials) {
        const int32_t last = plan.chunks.first_tile(plan.split.chunks.end - 1);
        first_partial = before;
        runs[0] = {key_of(last - plan.chunks.first_tile(plan.split.chunks.end - 2), 2 * index),
                   load.units * (chunks - 1)};
        runs[1] = {key_of(plan.sequence.k_len / kTileKeys - last, 2 * index + 1), load.units};
      }
      scratch.runs[2 * index] = runs[0], scratch.runs[2 * index + 1] = runs[1];
      wait_for_others(count);
      firsts = sum_before(scratch.runs, 2 * count, runs[0].key, runs[1].key);
    }
    first_partials_[index] = first_partial;
    first_items_[2 * index] = runs[0].amount > 0 ? firsts.x : kNoItem;
    first_items_[2 * index + 1] = runs[1].amount > 0 ? firsts.y : kNoItem;
    const uint32_t items = __reduce_add_sync(kAllLanes, runs[0].amount + runs[1].amount);
    if (lane_index() == 0) items_[index / 32] = items;
  }

  static HARKEN_DEVICE SequencePlan plan_of(const Launch& launch, const Sequence& sequence) {
    const uint32_t group = launch.group.divisor();
    Chunks chunks =
        chunks_of(launch.problem, sequence, group, kTileKeys, Limits<typename Config::Element>::kMostChunkKeys);
    return {sequence,
            chunks,
            {.chunks = chunks.covering(tiles_in_use(sequence, launch.problem.window, kTileKeys))},
            count_row_tiles(sequence.q_len, group, kTileRows)};
  }

  static HARKEN_DEVICE uint32_t key_of(uint32_t cost, uint32_t index) {
    constexpr uint32_t kRuns = 2 * kKeptSequences;
    return smaller(cost, UINT32_MAX / kRuns) * kRuns + (kRuns - 1 - index);
  }

  // Says whether any has passed true.
  static HARKEN_DEVICE bool wait_for_others(uint32_t count, bool condition = false) {
    return named_barrier_any(kStepBarrier, divide_up(count, 32U) * 32, condition);
  }

  // The amounts of the entries that go before each of two keys. Those from `count` to a multiple of 32 have none.
  static HARKEN_DEVICE uint2 sum_before(const Entry* entries, uint32_t count, uint32_t key, uint32_t other_key = 0) {
    uint2 sums = {0, 0};
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += 16) {
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
        const uint4 two = *reinterpret_cast<const uint4*>(entries + first + i);
        sums.x += (two.x > key ? two.y : 0) + (two.z > key ? two.w : 0);
        sums.y += (two.x > other_key ? two.y : 0) + (two.z > other_key ? two.w : 0);
      }
    }
    return sums;
  }

  alignas(16) Sequence sequences_[kKeptSequences];
  uint32_t first_partials_[kKeptSequences];
  uint32_t first_items_[2 * kKeptSequences];  // Of each sequence's two runs.
  uint32_t items_[kKeptSequences / 32];
};

}  // namespace harken::tensor_core::hopper::large_head
