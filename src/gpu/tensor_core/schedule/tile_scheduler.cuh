// The tile scheduler, which hands out work to the blocks of a persistent kernel.
//
// Each block reads the lengths (batch_summary.cuh) and works out the same numbering of the items for itself, so no
// planning kernel runs first and the host never sees a length. An atomic counter in the control block then hands out
// the numbers. Long sequences go first, and one that would still end late is split by chunk. Small calls are bound by
// the instructions between the launch and the first load, at about 4 ns each, and most of those are here.
#pragma once

#include "gpu/tensor_core/schedule/batch_summary.cuh"

namespace harken::tensor_core {

// What takes an item is usually one block. Where it is several, each runs the scheduler, and only the first draws.
struct LoneBlock {
  static HARKEN_DEVICE uint32_t index() { return blockIdx.x; }
  static HARKEN_DEVICE uint32_t count() { return gridDim.x; }
  static HARKEN_DEVICE bool draws() { return true; }
  HARKEN_DEVICE uint32_t agree_on(uint32_t number) const { return number; }
};

// A block's claim on the next number of a queue. Numbers below `starters` go undrawn to the blocks that start there.
template <typename Worker>
class Ticket {
 public:
  HARKEN_DEVICE Ticket(uint32_t first_number, uint32_t starters) : drawn_(first_number - starters) {}

  // The answer takes a while, and only `number` waits for it.
  HARKEN_DEVICE void draw(uint32_t& counter) { count_if(Worker::draws() && lane_index() == 0, &counter, drawn_); }
  HARKEN_DEVICE uint32_t number(uint32_t starters, Worker& worker) const {
    return worker.agree_on(uniform(starters + drawn_));
  }

  // Each block ends on one number past the queue's items, so the one that has the highest knows that it drew last.
  static HARKEN_DEVICE void leave(uint32_t& counter, uint32_t number, uint32_t items) {
    if (Worker::draws() && lane_index() == 0 && number == items + Worker::count() - 1) counter = 0;
  }

 private:
  uint32_t drawn_;  // Lane 0's counts.
};

HARKEN_DEVICE uint32_t sum_through_lane(uint32_t value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const uint32_t before = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += before;
  }
  return value;
}

// What all items of a sequence share.
struct alignas(16) SequencePlan {
  Sequence sequence;
  Chunks chunks;
  Split split;
  uint32_t row_tiles;
  uint32_t tail_units;
};

// A tile of rows with all its chunks or, for a split sequence, with one.
struct Assignment {
  int plan = -1;  // Among the scheduler's. Negative when no work is left.
  uint32_t kv_head;
  uint32_t row_tile;
  uint32_t chunks_after;
};

// Run by one whole warp. A block takes items from one queue until none is left, and then from the other. A queue is
// walked once per cost class, 32 sequences at a time; a block's item numbers only grow, so the walk never goes back.
template <int kTileRows, int kTileKeys, uint32_t kMostChunkKeys, typename Summary, bool kLargeHeads = false,
          typename Worker = LoneBlock>
class TileScheduler {
  static constexpr bool kSorted = Summary::kSorted;
  using Ticket = tensor_core::Ticket<Worker>;

  // How far the block has come. Every lane has a copy, in shared memory because the warp has few registers. Only the
  // kernel that sorts has enough.
  struct Walk {
    int queue;
    uint32_t starters;
    bool other_queue_waits;
    uint32_t queue_cost;
    uint32_t classes;        // Those not finished; the highest is being walked.
    uint32_t sequences_end;  // The lanes hold the 32 sequences before this one.
    uint32_t cost_left;      // After theirs.
    uint32_t partials_passed;
    uint32_t items_passed;        // Before theirs; in the end, all.
    uint32_t items_through_lane;  // Of theirs.
    uint32_t number;
  };

 public:
  struct Memory {
    Summary summary;
    SequencePlan plans[32];
    Walk walks[32];
  };

  HARKEN_DEVICE TileScheduler(const Problem& problem, const Divider& group, Control& control, Memory& memory,
                              Worker worker = {})
      : problem_(problem), group_(group), control_(control), memory_(memory), worker_(worker) {}

  // Before the first assignment.
  HARKEN_DEVICE void start() { ticket_ = enter_first_queue(); }

  HARKEN_DEVICE Assignment assignment() {
    while (true) {
      walk().number = ticket_.number(walk().starters, worker_);
      const Assignment found = find_item();
      if (found.plan >= 0) return found;
      Ticket::leave(counter(), walk().number, walk().items_passed);
      if (kSorted || !uniform(walk().other_queue_waits)) return found;
      enter_queue(walk().queue ^ 1, Worker::count() - walk().starters, false);
      draw();
    }
  }

  HARKEN_DEVICE const SequencePlan& plan(const Assignment& assignment) const { return memory_.plans[assignment.plan]; }

  // Once after each assignment.
  HARKEN_DEVICE void draw() { ticket_.draw(counter()); }

 private:
  HARKEN_DEVICE Walk& walk() { return kSorted ? walk_in_registers_ : memory_.walks[lane_index()]; }
  HARKEN_DEVICE uint32_t& counter() { return control_.items_drawn[kSorted ? kDecodeQueue : walk().queue]; }

  HARKEN_DEVICE Ticket enter_first_queue() {
    const auto& summary = memory_.summary;
    const bool decodes = summary.classes(kDecodeQueue) != 0;
    const bool mixed = !kSorted && decodes && summary.classes(kPrefillQueue) != 0;
    uint32_t decoders = decodes ? Worker::count() : 0;
    if (mixed) decoders = count_decoders(summary.cost(kDecodeQueue), summary.cost(kPrefillQueue), Worker::count());
    const bool decoder = kSorted || Worker::index() < decoders;
    const uint32_t starters = decoder ? decoders : Worker::count() - decoders;
    enter_queue(decoder ? kDecodeQueue : kPrefillQueue, starters, mixed);
    return {decoder ? Worker::index() : Worker::index() - decoders, starters};
  }

  HARKEN_DEVICE void enter_queue(int queue, uint32_t starters, bool other_queue_waits) {
    const uint32_t cost = memory_.summary.cost(queue);
    walk() = {.queue = queue,
              .starters = starters,
              .other_queue_waits = other_queue_waits,
              .queue_cost = cost,
              .classes = memory_.summary.classes(queue),
              .cost_left = cost};
  }

  // Counted from the first item of the lanes' sequences.
  HARKEN_DEVICE uint32_t item_in_group() { return walk().number - walk().items_passed; }

  HARKEN_DEVICE Assignment find_item() {
    uint32_t holders;
    while ((holders = __ballot_sync(kAllLanes, item_in_group() < walk().items_through_lane)) == 0) {
      walk().items_passed += __shfl_sync(kAllLanes, walk().items_through_lane, 31);
      if (!step_to_next_group()) return {};
      plan_group();
    }
    if constexpr (kSorted) {
      if (memory_.summary.saw_shared_page()) return find_item_chunk_by_chunk();
    }
    const int holder = __ffs(static_cast<int>(holders)) - 1;
    const uint32_t items_before = __shfl_sync(kAllLanes, walk().items_through_lane, holder - 1);
    uint32_t index = item_in_group() - (holder == 0 ? 0 : items_before);
    const SequencePlan& plan = memory_.plans[holder];
    const uint32_t heads = problem_.k.heads;
    uint32_t chunks_after = 0;
    if (uniform(plan.split.is_split())) {
      chunks_after = index / (heads * plan.row_tiles);
      index -= chunks_after * heads * plan.row_tiles;
    }
    if (kSorted) return {holder, index % heads, index / heads, chunks_after};
    const Place place = place_item(index, heads, DeviceDivider{plan.row_tiles}, DeviceDivider{plan.tail_units});
    return {holder, place.unit, place.row_tile, chunks_after};
  }

  // The order for sequences that share pages. Those that are split take turns with each head of each chunk, the last
  // chunk first, so that all but one of them find it in L2.
  HARKEN_DEVICE Assignment find_item_chunk_by_chunk() {
    const SequencePlan& plan = memory_.plans[lane_index()];
    const uint32_t heads = problem_.k.heads, chunks = plan.split.is_split() ? plan.split.chunks.size() : 0;
    const bool exists = walk().sequences_end - 32 + lane_index() < static_cast<uint32_t>(problem_.sequences);
    const uint32_t turns = __reduce_max_sync(kAllLanes, chunks), first_turn = chunks > 0 ? turns - chunks : 0;
    uint32_t index = item_in_group();
#pragma unroll 1
    for (uint32_t turn = 0;; ++turn) {
      const uint32_t row_tiles = exists && turn - first_turn < larger(chunks, 1U) ? plan.row_tiles : 0;
      const uint32_t of_a_head = __reduce_add_sync(kAllLanes, row_tiles);
      if (index < heads * of_a_head) {
        const uint32_t row_tile = index % of_a_head - (sum_through_lane(row_tiles) - row_tiles);
        const int holder = floor_log2(__ballot_sync(kAllLanes, row_tile < row_tiles));
        return {holder, index / of_a_head, __shfl_sync(kAllLanes, row_tile, holder),
                turn - __shfl_sync(kAllLanes, first_turn, holder)};
      }
      index -= heads * of_a_head;
    }
  }

  HARKEN_DEVICE bool step_to_next_group() {
    if (uniform(walk().classes != 0 && walk().sequences_end >= static_cast<uint32_t>(problem_.sequences))) {
      walk().classes ^= 1U << floor_log2(walk().classes);
      walk().sequences_end = 0;
    }
    walk().sequences_end += 32;
    return uniform(walk().classes) != 0;
  }

  // Each lane plans one sequence.
  HARKEN_DEVICE void plan_group() {
    const uint32_t index = walk().sequences_end - 32 + lane_index();
    const uint32_t last = problem_.sequences - 1;
    SequencePlan& plan = memory_.plans[lane_index()];
    const Sequence sequence = memory_.summary.sequence(problem_, smaller(index, last));
    __syncwarp();  // Every lane has read the last assignment's plan.
    plan.sequence = sequence;
    Load load = load_of(problem_, sequence, group_.divisor(), kTileRows, kTileKeys);
    if (index > last ||
        (!kSorted && (load.queue != walk().queue || cost_class(load.cost) != floor_log2(walk().classes)))) {
      load.units = 0;
    }

    // Most groups that a block passes hold neither its item nor a split, and then their sums are enough.
    const uint32_t units = __reduce_add_sync(kAllLanes, load.units);
    const uint32_t cost = __reduce_add_sync(kAllLanes, load.units * load.cost);
    const bool starts_at_once = walk().items_passed + units <= walk().starters;
    const auto ends_late = [&](uint32_t cost_left) {
      if (kSorted && load.units > 0 && is_too_long(load.cost, walk().queue_cost, Worker::count())) return true;
      if constexpr (kLargeHeads)
        return load.units > 0 && ends_later_than(large_head_slack(walk().queue, kTileKeys), load.cost,
                                                 starts_at_once ? walk().queue_cost : cost_left, Worker::count());
      return load.units > 0 && would_end_late(load.cost, starts_at_once ? walk().queue_cost : cost_left, starts_at_once,
                                              walk().partials_passed > 0, Worker::count());
    };
    walk().cost_left -= cost;
    walk().items_through_lane = units;
    const bool may_split = __any_sync(kAllLanes, ends_late(walk().cost_left));
    if (!may_split && uniform(item_in_group()) >= units) return;

    bool wanted = false;
    if (may_split) {
      const uint32_t own_cost = load.units * load.cost;
      wanted = ends_late(walk().cost_left + cost - sum_through_lane(own_cost) + own_cost);
    }
    complete_plan(plan);
    if (may_split) load.units *= split(plan, wanted);
    walk().items_through_lane = sum_through_lane(load.units);
    __syncwarp();
  }

  HARKEN_DEVICE void complete_plan(SequencePlan& plan) const {
    const Sequence& sequence = plan.sequence;
    plan.row_tiles = count_row_tiles(sequence.q_len, group_.divisor(), kTileRows);
    plan.tail_units =
        kSorted ? 1 : count_tail_units(sequence, problem_.window, problem_.k.heads, plan.row_tiles, Worker::count());
    plan.chunks = chunks_of(problem_, sequence, group_.divisor(), kTileKeys, kMostChunkKeys);
    plan.split = {.chunks = plan.chunks.covering(tiles_in_use(sequence, problem_.window, kTileKeys))};
  }

  // Finds room for the sequence's chunks if `wanted`, and returns the items that each of its units then makes.
  HARKEN_DEVICE uint32_t split(SequencePlan& plan, bool wanted) {
    const uint32_t chunks = plan.split.chunks.size();
    const uint64_t needed = partials_needed(problem_, plan.sequence, group_.divisor(), chunks);
    // Large heads and decodes split more, so a queue that has the batch to itself takes the other's room too.
    const bool is_alone = kSorted || (kLargeHeads && memory_.summary.classes(walk().queue ^ 1) == 0);
    const uint32_t room = is_alone ? kSplitPartials : kPartialsPerQueue;
    const uint32_t partials = wanted && chunks > 1 && needed <= room ? needed : 0;
    const uint32_t end = walk().partials_passed + sum_through_lane(partials);
    walk().partials_passed = smaller(__shfl_sync(kAllLanes, end, 31), room);
    if (partials == 0 || end > room) return 1;
    plan.split.first_partial = (is_alone ? 0 : walk().queue * kPartialsPerQueue) + end - partials;
    return chunks;
  }

  const Problem& problem_;
  const Divider& group_;
  Control& control_;
  Memory& memory_;
  Worker worker_;
  Ticket ticket_{0, 0};
  Walk walk_in_registers_;
};

}  // namespace harken::tensor_core
