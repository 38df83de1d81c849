// What the warps of a block share: the kernel's configuration and the layout of shared memory.
#pragma once

#include "gpu/tensor_core/mask/masked_item.cuh"
#include "gpu/tensor_core/prefixes/job_item.cuh"
#include "gpu/tensor_core/tile.cuh"
#include "providers/ampere/next_item.cuh"
#include "providers/ampere/params.hpp"

namespace harken::tensor_core::ampere {

inline constexpr int kThreads = kWarpgroupThreads;
inline constexpr int kWarps = kThreads / 32;

template <typename ElementType, size_t kShapeIndex, Policies kPolicies>
struct Config : PolicyConfig<kPolicies> {
  using Element = ElementType;
  static constexpr Shape kShape = shape_of(kShapeIndex, kPolicies);
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kHeadDimV = kShape.head_dim_v;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kSubtiles = kShape.subtiles;
  static constexpr int kRows = kShape.rows();
  static constexpr int kHeldColumns = kShape.held_columns;
  static_assert(kHeldColumns == 0 || (kHeadDim - kHeldColumns) % kSlabColumns == 0);

  static constexpr bool kEven = kPolicies.schedule == Schedule::kEvenBatch;
  static constexpr bool kStoresMatrices = false;
  static constexpr int kSharedPartials = 0;  // They would cost most chips their second block.

  static HARKEN_DEVICE int barrier_of_subtile(int /*subtile*/) { return 0; }

  static constexpr uint32_t kMostChunkKeys = Limits<Element>::kMostChunkKeys;
  static constexpr int kRowsOfWalk = shapes_for(kPolicies.storage)[kShapeIndex].rows();
  using Item =
      std::conditional_t<Config::kHasRanges,
                         MaskedItem<kSubtiles, kKeys, kMostChunkKeys, Config::kHasAnyMask, kRowsOfWalk>,
                         ItemOrJob<tensor_core::Item<kSubtiles, kKeys, kSubtileRows, kRowsOfWalk>, Config::kRunsJobs>>;
  using Scheduler =
      TileScheduler<kRows, kKeys, kMostChunkKeys, BatchSummary<kRows, kKeys, kWarps, false, kShape.kept_sequences>>;
};

// Where a sequence's whole tiles are found.
struct alignas(16) Origin {
  uint64_t first_row;     // The KV head's, in the sequence or in the pool.
  const uint32_t* pages;  // The sequence's row of the table.
};

template <typename Config>
struct Shared {
  using Q = Tile<Config::kRows, Config::kHeadDim>;
  using K = Tile<Config::kKeys, Config::kHeadDim>;
  using V = Tile<Config::kKeys, Config::kHeadDimV>;

  // Q's held columns pass through V, and through K if V is too small, on their way to the registers.
  static constexpr int kVOffset = Config::kShape.q_bytes(), kKOffset = kVOffset + sizeof(V);
  static constexpr bool kQCoversK = sizeof(Q) > kKOffset;
  static constexpr int kStagingBytes = 32 * sizeof(uint4);
  static_assert(sizeof(Q) <= kKOffset + sizeof(K) && kWarps * kStagingBytes <= sizeof(K));

  HARKEN_DEVICE Q& q() { return *reinterpret_cast<Q*>(tiles); }
  HARKEN_DEVICE V& v() { return *reinterpret_cast<V*>(tiles + kVOffset); }
  HARKEN_DEVICE K& k() { return *reinterpret_cast<K*>(tiles + kKOffset); }
  // For the output, on its way. K is free from the barrier after an item's last Q K.
  HARKEN_DEVICE uint32_t staging(uint32_t warp) { return shared_address(k().bytes + warp * kStagingBytes); }

  alignas(Q) char tiles[kKOffset + sizeof(K)];
  uint32_t unread[kThreads];  // Where table entries go on their way into L1.
  typename Config::Item item;
  Range keys_in_use;
  Range whole_tiles;  // Those that are wholly in use, unless keys are paged and not compact.
  Origin origins[2];  // Of K and V.
  bool saw_bad_page;
};

template <typename Config>
struct SharedWithScheduler : Shared<Config> {
  typename Config::Scheduler::Memory scheduler;
  // Each lane of the first warp has a copy, which saves registers, unless the steps need the room.
  Progress progress[Config::kHasRanges ? 1 : 32];
};

template <typename Config>
using SharedOf = std::conditional_t<Config::kEven || Config::kRunsJobs, Shared<Config>, SharedWithScheduler<Config>>;

}  // namespace harken::tensor_core::ampere
