// What the warps of a block share: the kernel's configuration and the layout of shared memory.
#pragma once

#include "gpu/tensor_core/mask/masked_item.cuh"
#include "gpu/tensor_core/mask/task.cuh"
#include "gpu/tensor_core/prefixes/job_item.cuh"
#include "gpu/tensor_core/schedule/sorted_batch_summary.cuh"
#include "providers/hopper/async.cuh"
#include "providers/hopper/forward/staged_mask.cuh"
#include "providers/hopper/params.hpp"
#include "providers/hopper/warp_roles.cuh"
#include "providers/hopper/wgmma.cuh"

namespace harken::tensor_core::hopper {

// The scheduler draws the next item when the producer of K has this many tiles left: in time to hide the draw. The
// decode kernel draws after the last, because other blocks then use the memory, and a later draw shares the work more
// evenly.
inline constexpr int kLeadTiles = 2;

// Listing an item's steps takes it a trip to memory more. With a longer lead the blocks end less evenly.
template <typename Config>
inline constexpr int kLeadTilesOf = Config::Item::kListsSteps ? 3 : kLeadTiles;

// Named barriers. Consumer c has two of its own, at these plus c.
inline constexpr int kConsumersBarrier = 1;
inline constexpr int kFirstPingPongBarrier = 2;
inline constexpr int kFirstSubtileBarrier = 5;
inline constexpr int kStartBarrier = 13;

inline constexpr int kWeightStages = 2;  // Between the two halves of a narrow decode.

constexpr int count_slabs(int columns, bool is_fp8) {
  return is_fp8 ? fp8_slabs(columns) : divide_up(columns, kSlabColumns);
}

template <typename ElementType, size_t kShapeIndex, Policies kPolicies>
struct Config : PolicyConfig<kPolicies>,
                WarpRoles<shape_of(kShapeIndex, kPolicies).consumers, kPolicies.storage == Storage::kFp8> {
  using Element = ElementType;
  static constexpr Shape kShape = shape_of(kShapeIndex, kPolicies);
  static constexpr bool kDecodes = kPolicies.decodes();
  static constexpr bool kWidens = kShape.fp8_stages != 0;
  static constexpr bool kAnyBatch = kPolicies.schedule == Schedule::kAnyBatch;
  // A box can be cut short at its end but not at its start, so the tile at a window's left edge is gathered too.
  static constexpr bool kGathersKeys = kPolicies.keys != KeySource::kTma || kPolicies.mask != Mask::kCausal;

  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kHeadDimV = kShape.head_dim_v;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kRows = Config::kIsNarrow ? kWarpRows : kShape.rows();
  static constexpr int kStages = kShape.stages;
  static constexpr int kValueStages =
      Config::kFp8Products ? larger(kStages, 3) : kStages;  // V is held longer, to transpose it.
  static constexpr int kQueryStages = kShape.query_stages;
  static constexpr int kItemStages = Config::kHasRanges ? 3 : 4;  // Those with steps are large.

  static constexpr int kConsumers = kShape.consumers;
  // Ping-pong: three consumers start their products one after another, or they bunch up. Two fall out of step by
  // themselves.
  static constexpr bool kPingPong = kConsumers > 2;
  static constexpr bool kStoresMatrices = true;
  static constexpr uint32_t kMostChunkKeys = Limits<Element>::kMostChunkKeys;
  using Item =
      std::conditional_t<Config::kHasRanges,
                         MaskedItem<kConsumers, kKeys, kMostChunkKeys, kPolicies.mask != Mask::kRanges>,
                         ItemOrJob<tensor_core::Item<kConsumers, kKeys, kRows / kConsumers>, Config::kRunsJobs>>;
  // At head sizes 192 and 128, the steps need the shared memory of most of them. Jobs need none.
  static constexpr int32_t kKept =
      (Config::kHasRanges && kHeadDim != kHeadDimV) || Config::kRunsJobs ? 32 : kKeptSequences;
  using Summary = std::conditional_t<kDecodes, SortedBatchSummary<kRows, kKeys, kMostChunkKeys>,
                                     BatchSummary<kRows, kKeys, Config::kThreads / 32, !kAnyBatch, kKept>>;
  static_assert(!kDecodes || Config::kThreads >= kKeptSequences, "Sorting takes a thread for each sequence.");
  using Scheduler = TileScheduler<kRows, kKeys, kMostChunkKeys, Summary>;

  static HARKEN_DEVICE int barrier_of_subtile(int subtile) { return kFirstSubtileBarrier + subtile; }

  static constexpr int kQuerySlabs = count_slabs(kHeadDim, Config::kFp8Products);
  static constexpr int kSlabs = count_slabs(kHeadDim, Config::kFp8 && !kWidens);
  static constexpr int kSlabsV = count_slabs(kHeadDimV, Config::kFp8 && !kWidens);
  static constexpr int kQuerySlabBytes = kConsumerRows * kSlabRowBytes;
  static constexpr int kKeySlabBytes = kKeys * kSlabRowBytes;

  // Of the buffers that the producers of K and V fill.
  static constexpr int kLoadStages = kWidens ? kShape.fp8_stages : kStages;
  static constexpr int kLoadSlabs = count_slabs(kHeadDim, Config::kFp8);
  static constexpr int kLoadSlabsV = count_slabs(kHeadDimV, Config::kFp8);

  static_assert(kQuerySlabBytes % kSwizzleBytes == 0 && kKeySlabBytes % kSwizzleBytes == 0);
  static_assert(kKeys % 32 == 0, "Each lane finds as many keys of a gathered tile.");
  static_assert(kFirstPingPongBarrier + kConsumers <= kFirstSubtileBarrier);

  static constexpr int kPartialBytes = partial_bytes(kHeadDimV);
  static constexpr int kStagedMaskBytes = staged_mask_bytes(kPolicies.mask);
  static constexpr int kSmallBytes = (Config::kFp8Products ? 25 : 21) * 1024 +
                                     4 * kConsumers * (kStagedMaskBytes + kStagedMaskBytes / 16) +
                                     (Config::kHasRanges ? kItemStages * static_cast<int>(sizeof(Item)) : 0);
  // What room the tiles and the small things leave. A unit whose rows fit combines its chunks here, because a trip
  // to L2 takes microseconds while decoding keeps the memory busy.
  static constexpr int kSharedPartials =
      Config::kIsNarrow
          ? 0
          : clamped<int>((kMaxSharedBytes - kSmallBytes - kQueryStages * kConsumers * kQuerySlabs * kQuerySlabBytes -
                          (kStages * kSlabs + kValueStages * kSlabsV + kShape.fp8_stages * (kLoadSlabs + kLoadSlabsV)) *
                              kKeySlabBytes) /
                             kPartialBytes,
                         0, kConsumerRows / kPartialRows);
};

// What only one way of reading FP8 needs.
template <typename Config>
struct Fp8Buffers {};

template <typename Config>
requires Config::kIsNarrow struct Fp8Buffers<Config> {
  struct {
    float4 rows[2][Config::kKeys / 16][32];  // A lane has four for each of its rows and each 16 keys.
    float4 factors_and_references[32];       // Of its two rows.
  } weights[kWeightStages];
  float2 tops[kWeightStages][4][32];  // Of each scorer's lanes.
  Ring<kWeightStages> weight_ring;
  Barrier chunk_stored, chunk_counted;
  bool was_last_chunk;
};

template <typename Config>
requires Config::kFp8Products struct Fp8Buffers<Config> {
  Barrier transposed[Config::kValueStages];
  Barrier turns[Config::kConsumerWarps];
};

template <typename Config>
requires Config::kWidens struct Fp8Buffers<Config> {
  static_assert(Config::kHeadDim == Config::kHeadDimV);
  alignas(kSwizzleBytes) char fp8[2][Config::kLoadStages][Config::kLoadSlabs * Config::kKeySlabBytes];  // K, then V.
  Ring<Config::kLoadStages> fp8_rings[2];
};

// See step_lister.cuh.
template <bool kHasRanges>
struct Tasks {};

template <>
struct Tasks<true> {
  Task next;
  Ring<1> ring;
};

template <typename Config>
struct Shared : Fp8Buffers<Config> {
  alignas(
      kSwizzleBytes) char q[Config::kQueryStages][Config::kConsumers][Config::kQuerySlabs * Config::kQuerySlabBytes];
  char k[Config::kStages][Config::kSlabs * Config::kKeySlabBytes];
  char v[Config::kValueStages][Config::kSlabsV * Config::kKeySlabBytes];
  [[no_unique_address]] StagedMasks<Config> masks;
  char partials[larger(Config::kSharedPartials * Config::kPartialBytes, 16)];
  uint4 staging[Config::kConsumerWarps][32];  // For the output, on its way.
  uint64_t q_list[kConsumerRows];             // The addresses of rows being gathered.
  uint64_t kv_lists[2][Config::kKeys];
  uint32_t unread[2][32];  // Where table entries go on their way into L1.
  typename Config::Item items[Config::kItemStages];
  typename Config::Scheduler::Memory scheduler;
  [[no_unique_address]] Tasks<Config::kHasRanges> tasks;

  Ring<Config::kItemStages> item_ring;
  Ring<Config::kQueryStages> q_rings[Config::kConsumers];
  Ring<Config::kValueStages> kv_rings[2];
  Barrier item_nearly_loaded;  // Holds the scheduler back, so that a block does not claim work long before it is free.

  bool saw_bad_page;
  // For the decode kernel: the last sequence to have a bad page, in each stage of the items.
  int32_t bad_sequences[Config::kItemStages];

  // Where the producer of K (operand 0) or of V puts its tiles.
  HARKEN_DEVICE auto& load_ring(int operand) {
    if constexpr (Config::kWidens) {
      return this->fp8_rings[operand];
    } else {
      return kv_rings[operand];
    }
  }

  HARKEN_DEVICE char* load_buffer(int operand, uint32_t stage) {
    if constexpr (Config::kWidens) {
      return this->fp8[operand][stage];
    } else {
      return operand == 0 ? k[stage] : v[stage];
    }
  }

  // By one thread.
  HARKEN_DEVICE void init_barriers() {
    saw_bad_page = false;
    if constexpr (Config::kDecodes) {
      for (int32_t& sequence : bad_sequences) sequence = -1;
    }
    constexpr int kLoadingWarps = 3, kHelperWarps = Config::kHasHelpers ? 4 : 0;
    constexpr int kLoadArrivals = Config::kGathersKeys ? 1 + Barrier::kCopyArrivals : 1;
    item_ring.init(Config::kConsumerWarps + kLoadingWarps + kHelperWarps);
    for (auto& ring : q_rings) ring.init(4, 1 + Barrier::kCopyArrivals);
    for (auto& ring : kv_rings) ring.init(Config::kConsumerWarps, Config::kWidens ? kHelperWarps : kLoadArrivals);
    if constexpr (Config::kWidens) {
      for (auto& ring : this->fp8_rings) ring.init(kHelperWarps, kLoadArrivals);
    }
    if constexpr (Config::kIsNarrow)
      this->weight_ring.init(4, 4), this->chunk_stored.init(4), this->chunk_counted.init(1);
    if constexpr (Config::kFp8Products) {
      for (Barrier& barrier : this->transposed) barrier.init(kLoadingWarps);
      for (Barrier& barrier : this->turns) barrier.init(1);
    }
    if constexpr (Config::kStagesMask) {
      for (Barrier& barrier : masks.full) barrier.init(1);
    }
    if constexpr (Config::kHasRanges) tasks.ring.init(1);
    item_nearly_loaded.init(1);
    fence_async_proxy();
  }
};

}  // namespace harken::tensor_core::hopper
