// The schedulers: a thread for each sequence. Every block numbers the batch's items in the same way, by a sum over the
// sequences and without sorting, and the thread whose sequence has the block's number writes the item. They meet at
// kSchedulersBarrier, once for the sums and then after each item.
#pragma once

#include "gpu/tensor_core/prefixes/follow.cuh"
#include "gpu/tensor_core/schedule/tile_scheduler.cuh"
#include "providers/hopper/small_decode/block.cuh"

namespace harken::tensor_core::hopper::small_decode {

template <typename Config>
class Scheduler {
 public:
  HARKEN_DEVICE Scheduler(const Params& params, Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  HARKEN_DEVICE void run() {
    read_sequence();
    number_items();
    Cursor<kItemStages> at;
#pragma unroll 1
    for (uint32_t number = blockIdx.x; number < count_; at.advance()) {
      if (number - first_ < own_count_) publish(at, item_of(number));
      __syncwarp();
      if (draws_ && is_leader()) {
        shared_.item_loaded.wait(at.stage() % 2);
        // Each block draws once in vain, so the counter wraps to zero with the last draw.
        shared_.drawn[at.stage() % 2] = atomicInc(&params_.control->items_drawn[kDecodeQueue], count_ - 1);
      }
      __syncwarp();
      named_barrier_wait(kSchedulersBarrier, kWarpgroupThreads);
      number = gridDim.x + (draws_ ? shared_.drawn[at.stage() % 2] : number);
    }
    if (!is_leader()) return;
    shared_.item_ring.wait_empty(at);
    shared_.items[at.stage()].tiles = {};
    shared_.item_ring.full[at.stage()].arrive_alone();
  }

 private:
  static constexpr uint32_t kReadersToFillMemory = 48;  // Blocks.
  // These count key tiles.
  static constexpr uint32_t kCombineTiles = 2;    // That take as long as a combine.
  static constexpr uint32_t kMostDealtTiles = 2;  // Of items that are too short to wait for a draw between them.
  static constexpr uint32_t kShortItemTiles = 8;
  static constexpr uint32_t kShortCallTiles = 16;  // For each block.
  static_assert(kItemStages % 2 == 0, "A stage's parity is that of the count of items.");

  HARKEN_DEVICE bool is_leader() const { return warp_ == 0 && lane_index() == 0; }
  HARKEN_DEVICE uint32_t rows() const { return sequence_.q_len * params_.group.divisor(); }
  HARKEN_DEVICE uint32_t row_tiles() const { return (rows() + kWarpRows - 1) / kWarpRows; }

  HARKEN_DEVICE void read_sequence() {
    const Problem& problem = params_.problem;
    const int index = 32 * warp_ + lane_index();
    if (index < problem.sequences) sequence_ = resolve_after_plan(problem, index);
    chunks_ = chunks_of(problem, sequence_, params_.group.divisor(), Config::kKeys,
                        Limits<typename Config::Element>::kMostChunkKeys);
    tiles_ = tiles_in_use(sequence_, problem.window, Config::kKeys);
    used_ = chunks_.covering(tiles_);
  }

  HARKEN_DEVICE void number_items() {
    const uint32_t units = params_.heads.divisor() * row_tiles();
    const auto chunks = static_cast<uint32_t>(smaller<uint64_t>(uint64_t{units} * used_.size(), params_.partials + 1));
    const uint32_t units_end = sum_through_lane(units), chunks_end = sum_through_lane(chunks);
    const bool is_odd = sequence_.fault == Fault::kCuSeqlensQ || rows() > kSubtileRows;
    const Totals own = {units_end, chunks_end, __reduce_add_sync(kAllLanes, units * tiles_.size()),
                        __reduce_max_sync(kAllLanes, is_odd ? Totals::kOdd : tiles_.size())};
    if (lane_index() == 31) shared_.totals[warp_] = own;
    named_barrier_wait(kSurveyBarrier, kSurveyThreads);

    Totals all = {}, before = {};
#pragma unroll
    for (int warp = 0; warp < kTeamWarps; ++warp) {
      const Totals next = shared_.totals[warp];
      if (warp == warp_) before = all;
      all = {all.units + next.units, all.chunks + next.chunks, all.tiles + next.tiles,
             larger(all.most_tiles, next.most_tiles)};
    }
    const bool any_is_odd = all.most_tiles == Totals::kOdd;
    if (is_leader()) shared_.has_odd_sequence = any_is_odd;
    // Whether the longest unit would end later than a combine takes, after the memory could have delivered everything.
    const uint32_t readers = larger<uint32_t>(all.units, kReadersToFillMemory);
    const bool ends_late = (all.units > gridDim.x) | (all.most_tiles * readers > all.tiles + kCombineTiles * readers);
    splits_ = ends_late & !any_is_odd & (all.chunks <= params_.partials);

    const uint32_t count = splits_ ? all.chunks : all.units;
    // The smallest calls would lose more by waiting for the slowest of more blocks.
    part_shift_ = all.tiles > kReadersToFillMemory ? (count <= gridDim.x / 4) + (count <= gridDim.x / 2) : 0;
    count_ = count << part_shift_;
    own_count_ = (splits_ ? chunks : units) << part_shift_;
    first_ = ((splits_ ? before.chunks + chunks_end : before.units + units_end) << part_shift_) - own_count_;
    // With more loads under way, a busy memory is slower, and serves the blocks unevenly. But it takes more to keep it
    // busy with a few long items, or for long with tiles of small heads.
    const bool are_few_and_long = (count <= gridDim.x / 2) & (all.tiles > kShortItemTiles * count);
    waits_ = !are_few_and_long & (Config::kHeadDim > kSlabColumns || all.tiles <= kShortCallTiles * gridDim.x);
    draws_ = (count > gridDim.x) & (all.tiles > kMostDealtTiles * count);
  }

  // A sequence's numbers run through the parts, the KV heads, the tiles of rows and the chunks, in that order.
  HARKEN_DEVICE Item item_of(uint32_t number) const {
    const uint32_t index = (number - first_) >> part_shift_, rest = params_.heads.quotient(index);
    uint32_t chunks_before = rest, first_row = 0;
    Range tiles = tiles_;
    if (rows() > kWarpRows) {
      chunks_before = rest / row_tiles();
      first_row = rest % row_tiles() * kWarpRows;
      // Those of the other kernels, so that an infinite value spoils the same rows.
      tiles = span_of_rows(sequence_, params_.problem.window, params_.group, first_row / kSubtileRows * kSubtileRows,
                           kSubtileRows, Config::kKeys)
                  .tiles;
    }
    if (splits_) tiles = chunks_.cut(tiles, used_.begin + static_cast<int32_t>(chunks_before));
    const uint32_t stride = row_tiles() * params_.heads.divisor() << part_shift_;
    const uint32_t first_partial = number - chunks_before * stride;
    const int32_t warps = kTeamWarps >> part_shift_, first_warp = static_cast<int32_t>(number) * warps % kTeamWarps;
    return {.sequence = sequence_,
            .tiles = tiles,
            .chunks = chunks_,
            .kv_head = static_cast<int32_t>(index - rest * params_.heads.divisor()),
            .first_row = first_row,
            .warps = {first_warp, first_warp + warps},
            .partials = splits_ ? static_cast<uint32_t>(used_.size()) : 1,
            .partial = number,
            .first_partial = first_partial,
            .stride = stride,
            // A sequence of two chunks or more has twice as many numbers as it needs counters.
            .counter = first_partial - (first_ + 1) / 2,
            .is_bad = sequence_.fault != Fault::kNone,
            .is_read_once = rows() <= kWarpRows && part_shift_ == 0,
            .draws_next = draws_,
            .waits_for_each_tile = waits_};
  }

  HARKEN_DEVICE void publish(Cursor<kItemStages> at, const Item& item) {
    shared_.item_ring.wait_empty(at);
    shared_.items[at.stage()] = item;
    shared_.item_ring.full[at.stage()].arrive_alone();
  }

  const Params& params_;
  Shared<Config>& shared_;
  const int warp_;

  Sequence sequence_;  // Without queries in a thread past the last.
  Chunks chunks_;
  Range tiles_, used_;
  uint32_t first_, own_count_;  // Of its numbers.

  uint32_t count_;  // Of the batch's.
  bool splits_;     // Whether each chunk has a number, or each unit.
  bool draws_;      // Whether a block's later numbers come from a counter. Short items are dealt out in turn.
  bool waits_;
  int part_shift_;  // Where blocks are left over, two or four share the columns of V. Each reads all of K.
};

}  // namespace harken::tensor_core::hopper::small_decode
