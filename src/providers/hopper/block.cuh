// What the warps of a block share: the kernel's configuration and the layout of shared memory.
#pragma once

#include "cuda/item.cuh"
#include "cuda/sorted_survey.cuh"
#include "providers/hopper/async.cuh"
#include "providers/hopper/params.hpp"
#include "providers/hopper/wgmma.cuh"

namespace harken::hopper {

// The scheduler draws the next item when the loader of K has this many tiles left: in time to hide the draw. The decode
// kernel draws after the last, because other blocks then use the memory, and a later draw shares the work more evenly.
inline constexpr int kLeadTiles = 2;

// Named barriers. Consumer c has two of its own, at these plus c.
inline constexpr int kConsumersBarrier = 1;
inline constexpr int kFirstTurnBarrier = 2;
inline constexpr int kFirstBandBarrier = 5;

template <typename ElementType, size_t kShapeIndex, Kind kKind>
struct Config {
  using Element = ElementType;
  static constexpr Shape kShape = shape_of(kShapeIndex, kKind);
  static constexpr bool kGeneral = kKind == hopper::kGeneral;
  static constexpr bool kModifies = kKind >= kModifiedDecode;
  static constexpr bool kDecodes = decodes(kKind);
  static constexpr bool kMayTrain = !kDecodes;
  static constexpr bool kLean = kDecodes || kKind == hopper::kLean;
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kHeadDimV = kShape.head_dim_v;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kRows = kShape.rows();
  static constexpr int kStages = kShape.stages;
  static constexpr int kQueryStages = kShape.query_stages;
  static constexpr int kItemStages = 4;

  static constexpr int kConsumers = kShape.consumers;
  // Three consumers start their products in turn, or they bunch up. Two fall out of step by themselves.
  static constexpr bool kTakesTurns = kConsumers > 2;
  static constexpr int kConsumerWarps = 4 * kConsumers;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr bool kStoresMatrices = true;
  static constexpr uint32_t kMostChunkKeys = cuda::most_chunk_keys(std::is_same_v<Element, __half>);
  using Item = cuda::Item<kConsumers, kKeys>;
  using Survey = std::conditional_t<kDecodes, cuda::SortedSurvey<kRows, kKeys, kMostChunkKeys>,
                                    cuda::Survey<kRows, kKeys, kThreads / 32, kLean>>;
  static_assert(!kDecodes || kThreads == cuda::kKeptSequences);
  using Scheduler = cuda::Scheduler<kRows, kKeys, kMostChunkKeys, Survey>;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : 232;
  // Asking for more than the block was launched with would wait for ever.
  static_assert(kProducerRegisters + kConsumers * kConsumerRegisters <= 65536 / kThreads / 8 * 8 * (kConsumers + 1));

  static HARKEN_DEVICE int barrier_of_band(int band) { return kFirstBandBarrier + band; }

  static constexpr int kSlabs = divide_up(kHeadDim, kSlabColumns);
  static constexpr int kSlabsV = divide_up(kHeadDimV, kSlabColumns);
  static constexpr int kQuerySlabBytes = kConsumerRows * kSlabRowBytes;
  static constexpr int kKeySlabBytes = kKeys * kSlabRowBytes;

  static constexpr int kGranuleBytes = cuda::granule_bytes(kHeadDimV);
  // What room the tiles and 21 KB of small things leave. A unit whose rows fit folds its chunks here, because a trip
  // to L2 takes microseconds while decoding keeps the memory busy.
  static constexpr int kSharedGranules =
      clamped<int>((kMaxSharedBytes - 21 * 1024 - kQueryStages * kConsumers * kSlabs * kQuerySlabBytes -
                    kStages * (kSlabs + kSlabsV) * kKeySlabBytes) /
                       kGranuleBytes,
                   0, kConsumerRows / cuda::kGranuleRows);
};

template <typename Config>
struct Shared {
  alignas(1024) char q[Config::kQueryStages][Config::kConsumers][Config::kSlabs * Config::kQuerySlabBytes];
  char k[Config::kStages][Config::kSlabs * Config::kKeySlabBytes];
  char v[Config::kStages][Config::kSlabsV * Config::kKeySlabBytes];
  char granules[larger(Config::kSharedGranules * Config::kGranuleBytes, 16)];
  uint4 staging[Config::kConsumerWarps][32];  // For the output, on its way.
  uint64_t q_list[kConsumerRows];             // The addresses of rows being gathered.
  uint64_t kv_lists[2][Config::kKeys];
  uint32_t unread[2][32];  // Where table entries go on their way into L1.
  typename Config::Item items[Config::kItemStages];
  typename Config::Scheduler::Memory scheduler;

  Ring<Config::kItemStages> item_ring;
  Ring<Config::kQueryStages> q_rings[Config::kConsumers];
  Ring<Config::kStages> kv_rings[2];
  Barrier item_nearly_loaded;  // Holds the scheduler back, so that a block does not claim work long before it is free.

  bool saw_bad_page;
  int32_t
      bad_sequences[Config::kItemStages];  // For the decoder: the last to have a bad page in each stage of the items.

  // By one thread.
  HARKEN_DEVICE void init_barriers() {
    saw_bad_page = false;
    if constexpr (Config::kDecodes) {
      for (int32_t& sequence : bad_sequences) sequence = -1;
    }
    constexpr int kLoaderWarps = 3;
    item_ring.init(Config::kConsumerWarps + kLoaderWarps);
    for (auto& ring : q_rings) ring.init(4, 1 + Barrier::kCopyArrivals);
    for (auto& ring : kv_rings) ring.init(Config::kConsumerWarps, Config::kLean ? 1 : 1 + Barrier::kCopyArrivals);
    item_nearly_loaded.init(1);
    fence_async_proxy();
  }
};

}  // namespace harken::hopper
