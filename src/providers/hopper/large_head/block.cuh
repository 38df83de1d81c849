// What the warps of a block share: the kernel's configuration and the layout of shared memory.
#pragma once

#include "gpu/tensor_core/split_kv/combine.cuh"
#include "providers/hopper/forward/block.cuh"
#include "providers/hopper/large_head/pair.cuh"
#include "providers/hopper/large_head/scheduler.cuh"

namespace harken::tensor_core::hopper::large_head {

inline constexpr int kProducerKeys = 32;  // Of each tile, for each of two warps that gather.

// The instances that are not general are each compiled in two variants.
enum class Variant {
  kPlain,
  kPairs,  // Of the one with TMA. See pair.cuh.
  kLists,  // Of the one that gathers. It has no other scheduler, so that a call with key_indices starts sooner.
};

template <typename ElementType, size_t kShapeIndex, Policies kPolicies, Variant kVariant>
struct Config : PolicyConfig<kPolicies>, WarpRoles<2, false, 32> {
  using Element = ElementType;
  static constexpr LargeHeadShape kShape = kLargeHeadShapes[kShapeIndex];
  static constexpr bool kGathers = kPolicies.keys != KeySource::kTma;
  static constexpr bool kPaired = kVariant == Variant::kPairs;
  static constexpr bool kOnlyLists = kVariant == Variant::kLists,
                        kHasLists = kOnlyLists || (kPolicies.is_general() && !Config::kRunsJobs);
  static constexpr int kBlocks = kPaired ? 2 : 1;  // That take an item together.
  static_assert(!kPaired || !kGathers, "Only TMA can load for two blocks.");
  static constexpr int kHeadDim = kShape.columns;
  static constexpr int kHeadDimV = kHeadDim / 2;  // Of a consumer.
  static constexpr bool kHasTail = kShape.has_tail;
  static constexpr int kKeys = kLargeHeadTileKeys;
  static constexpr int kRows = kConsumerRows;
  static constexpr int kStages = kShape.stages;
  static constexpr int kTileRings = kGathers ? 1 : 2;  // Boxes fill each half of a stage's columns apart.
  static constexpr int kItemStages = 4;
  static constexpr int kSlabs = kHeadDim / kSlabColumns;
  static constexpr int kQuerySlabBytes = kRows * kSlabRowBytes, kKeySlabBytes = kKeys * kSlabRowBytes;
  static_assert(kKeys == 2 * kProducerKeys && kRows == kKeys, "Q's slabs and K's are filled by the same code.");
  static_assert(kStages % 2 == 0, "Where K and V take turns, each must keep to its own stages.");

  static constexpr bool kAnyBatch = true, kStoresMatrices = true, kCombinesInSteps = true;
  static constexpr bool kCombinesApart = true, kCombineStartsEarly = true;
  static constexpr int kCombineBlocks = 2;  // On a multiprocessor.
  static constexpr int kSharedPartials = 0;

  using Item =
      ItemOrJob<LargeHeadItem<kKeys, kBlocks * kRows, (Config::kFp8 || kOnlyLists ? 1 : 2) * kRows>, Config::kRunsJobs>;
  using Worker = std::conditional_t<kPaired, Pair, LoneBlock>;
  using Summary = BatchSummary<kBlocks * kRows, kKeys, kWarpgroupThreads / 32, false>;
  using Scheduler = TileScheduler<kBlocks * kRows, kKeys, Limits<Element>::kMostChunkKeys, Summary, true, Worker>;
};

template <typename Config>
struct Stage {
  char slabs[Config::kSlabs][Config::kKeySlabBytes];
  char tail[Config::kKeySlabBytes];  // Once Q K is done, it holds the weights.
};

// What the first consumer hands the second beside a tile's weights.
struct Handover {
  float2 factors[kWarpgroupThreads / 4];  // For the output so far.
  Barrier is_ready;
};

template <typename Config>
struct Shared {
  union {
    alignas(kSwizzleBytes) char q[Config::kSlabs * Config::kQuerySlabBytes];
    typename DecodePlan<Config>::Scratch scratch;  // Until the first item.
  };
  Stage<Config> stages[Config::kStages];
  uint4 staging[Config::kConsumerWarps][32];
  Handover handovers[Config::kStages];                   // With the stage that has V.
  int2 listed_keys[Config::kStages][Config::kKeys / 2];  // With the stage that has K: each place's key, or kNoKey.
  RowState states[Config::kRows];                        // From the first consumer to the second, at an item's end.
  typename Config::Item items[Config::kItemStages];
  union {
    typename Config::Scheduler::Memory scheduler;
    typename PlannedScheduler<Config>::Memory planned;
  };

  Ring<Config::kItemStages> item_ring;
  Ring<Config::kStages> tile_rings[Config::kTileRings];
  Ring<1> q_ring, state_ring;
  Barrier item_nearly_loaded;
  Pair::Memory pair;

  // That guards a half of the columns. The tail goes with the second.
  HARKEN_DEVICE Ring<Config::kStages>& tile_ring(int half = 0) { return tile_rings[half % Config::kTileRings]; }

  HARKEN_DEVICE typename Config::Worker worker() {
    if constexpr (Config::kPaired) {
      return Pair(pair);
    } else {
      return {};
    }
  }

  // By one thread.
  HARKEN_DEVICE void init_barriers() {
    constexpr int kCopyArrivals = 1 + Barrier::kCopyArrivals;  // Of a warp.
    item_ring.init(Config::kConsumerWarps + 3);
    for (auto& ring : tile_rings) {
      ring.init(Config::kBlocks * Config::kConsumerWarps / Config::kTileRings,
                Config::kGathers ? 2 * kCopyArrivals : 2 / Config::kTileRings);
    }
    q_ring.init(4, kCopyArrivals);
    state_ring.init(4, 4);
    for (Handover& handover : handovers) handover.is_ready.init(4);
    item_nearly_loaded.init(1);
    if constexpr (Config::kPaired) pair.full.init(1), pair.empty.init(1);
    fence_async_proxy();
  }
};

template <typename Config>
HARKEN_DEVICE bool reads_aligned(const Params& params) {
  return !Config::kAnyStrides || params.aligned;
}

// A general kernel always has one, of zeros if need be, as it lacks the registers for both forms of Q K.
template <typename Config>
HARKEN_DEVICE bool reads_tail(const Params& params) {
  return Config::kHasTail && (Config::kAnyStrides || params.tail.slabs > 0);
}

// Whether the item before had the same rows, so that their Q is still there. For FP8 it has been converted since.
template <typename Config>
HARKEN_DEVICE bool keeps_queries(const Params& params, const typename Config::Item& item) {
  return !Config::kFp8 && uniform(SplitKv<Config>(params.halves[0], nullptr, item, 0).continues_unit());
}

}  // namespace harken::tensor_core::hopper::large_head
