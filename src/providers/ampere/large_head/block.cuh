// What the warps of a block share: the kernel's configuration and the layout of shared memory.
#pragma once

#include "gpu/tensor_core/large_head/item.cuh"
#include "gpu/tensor_core/large_head/key_finder.cuh"
#include "gpu/tensor_core/prefixes/job_item.cuh"
#include "gpu/tensor_core/tile.cuh"
#include "providers/ampere/next_item.cuh"
#include "providers/ampere/params.hpp"

namespace harken::tensor_core::ampere::large_head {

inline constexpr int kThreads = 2 * kWarpgroupThreads, kWarps = kThreads / 32;
inline constexpr int kKeys = kLargeHeadTileKeys;
inline constexpr int kSlabs = kLargeHeadColumns / kSlabColumns;  // The tail's comes after them.
inline constexpr int kStages = 4;
inline constexpr int kBatchTiles = 8;  // Whose keys are looked up together.

using Stage = Tile<kKeys, kLargeHeadColumns + kSlabColumns>;
static_assert(kStages * kKeys == kSubtileRows, "Q passes through the stages on its way to the registers.");
static_assert(kBatchTiles >= kStages, "A batch is looked up before the first of its tiles starts to load.");

template <typename ElementType, Policies kPolicies>
struct Config : PolicyConfig<kPolicies> {
  using Element = ElementType;
  static constexpr int kHeadDimV = kLargeHeadColumns / 2;  // Of a warp.
  static constexpr int kKeys = large_head::kKeys;
  static constexpr int kRows = kSubtileRows;

  static constexpr bool kGathers = true, kStoresMatrices = false, kCombinesInSteps = true;
  static constexpr bool kCombinesApart = true, kCombineStartsEarly = false;
  static constexpr int kCombineBlocks = 1;  // On a multiprocessor. Two would spill from sm_100 on.
  static constexpr int kSharedPartials = 0;

  using Item = ItemOrJob<LargeHeadItem<kKeys>, Config::kRunsJobs>;
  using Scheduler =
      TileScheduler<kRows, kKeys, Limits<Element>::kMostChunkKeys, BatchSummary<kRows, kKeys, kWarps, false>, true>;
};

template <typename Config>
struct Shared {
  Stage stages[kStages];
  union {
    float4 scores[kWarps][2][32];  // Over each warp's half of the columns.
    uint4 staging[kWarps][32];     // For the output, on its way.
  };
  // Of two batches of places: the key or kNoKey, and its pages in K and in V or kBadPage.
  alignas(8) int32_t keys[2 * kBatchTiles * kKeys];
  int32_t pages[2][2 * kBatchTiles * kKeys];
  typename Config::Scheduler::Memory scheduler;
  typename Config::Item item;
  Progress progress[32];  // Each lane of the first warp has a copy.
};

}  // namespace harken::tensor_core::ampere::large_head
