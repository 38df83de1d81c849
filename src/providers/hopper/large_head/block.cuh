// What the warps of a block share: the kernel's configuration and the layout of shared memory.
#pragma once

#include "providers/hopper/forward/block.cuh"
#include "providers/hopper/large_head/params.hpp"

namespace harken::tensor_core::hopper::large_head {

// What a list of keys adds is completed by the scheduler's warp, in items.cuh.
struct Item : tensor_core::Item<1, kLargeHeadTileKeys> {
  Range keys;  // Those that may be read.
  int32_t pool_head;
  int32_t position;  // Of the query that has the list.
  Indices list;

  HARKEN_DEVICE int32_t head_of_keys() const { return pool_head; }
};

template <typename ElementType, size_t kShapeIndex, Policies kPolicies>
struct Config : PolicyConfig<kPolicies>, WarpRoles<2, false, 32> {
  using Element = ElementType;
  static constexpr LargeHeadShape kShape = kLargeHeadShapes[kShapeIndex];
  static constexpr int kHeadDim = kShape.columns;
  static constexpr int kHeadDimV = kHeadDim / 2;  // Of a consumer.
  static constexpr bool kHasTail = kShape.has_tail;
  static constexpr int kKeys = kLargeHeadTileKeys;
  static constexpr int kRows = kConsumerRows;
  static constexpr int kStages = kShape.stages;
  static constexpr int kItemStages = 4;
  static constexpr int kSlabs = kHeadDim / kSlabColumns;
  static constexpr int kQuerySlabBytes = kRows * kSlabRowBytes, kKeySlabBytes = kKeys * kSlabRowBytes;
  static_assert(kKeys == 64 && kRows == 64, "Two warps copy 32 rows each, with an address in every lane.");
  static_assert(kStages % 2 == 0, "Where K and V take turns, each must keep to its own stages.");

  static constexpr bool kAnyBatch = true, kMayTrain = false, kStoresMatrices = true, kCombinesInSteps = true;
  static constexpr int kSharedPartials = 0;
  static constexpr int kSubtileThreads = 2 * kWarpgroupThreads;
  static HARKEN_DEVICE int barrier_of_subtile(int /*subtile*/) { return kFirstSubtileBarrier; }

  using Item = large_head::Item;
  using Summary = BatchSummary<kRows, kKeys, kThreads / 32, false>;
  using Scheduler = TileScheduler<kRows, kKeys, Limits<Element>::kMostChunkKeys, Summary>;
};

// What the first consumer hands the second for each tile. Thread t writes for thread t.
struct Handover {
  uint4 weights[kLargeHeadTileKeys / 16][kWarpgroupThreads];
  float2 factors[kWarpgroupThreads / 4];      // For the output so far.
  RowState states[kWarpgroupThreads / 4][2];  // With an item's last tile.
};

template <typename Config>
struct Shared {
  alignas(kSwizzleBytes) char q[Config::kSlabs * Config::kQuerySlabBytes];
  char tiles[Config::kStages][Config::kSlabs * Config::kKeySlabBytes];
  char tail[Config::kKeySlabBytes];
  Handover handover;
  uint4 staging[Config::kConsumerWarps][32];
  int2 listed_keys[Config::kStages][Config::kKeys / 2];  // Of the last few tiles: a key for each place, or kNoKey.
  Item items[Config::kItemStages];
  typename Config::Scheduler::Memory scheduler;

  Ring<Config::kItemStages> item_ring;
  Ring<Config::kStages> tile_ring;
  Ring<1> q_ring, tail_ring, handover_ring;
  Barrier item_nearly_loaded;
  bool saw_bad_page;

  // By one thread.
  HARKEN_DEVICE void init_barriers() {
    saw_bad_page = false;
    constexpr int kCopyArrivals = 1 + Barrier::kCopyArrivals;  // Of a warp.
    item_ring.init(Config::kConsumerWarps + 3);
    tile_ring.init(Config::kConsumerWarps, 2 * kCopyArrivals);
    q_ring.init(4, kCopyArrivals);
    tail_ring.init(4, 2 * kCopyArrivals);
    handover_ring.init(4, 4);
    item_nearly_loaded.init(1);
  }
};

// Whether the item before had the same rows, so that their Q is still there. For FP8 it has been converted since.
template <typename Config>
HARKEN_DEVICE bool keeps_queries(const Item& item) {
  return !Config::kFp8 &&
         uniform(item.chunks[0].size() > 1 && !item.split.is_split() && item.chunk > item.chunks[0].begin);
}

}  // namespace harken::tensor_core::hopper::large_head
