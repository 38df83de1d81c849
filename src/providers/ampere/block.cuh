// What the warps of a block share: the kernel's configuration and the layout of shared memory.
#pragma once

#include "cuda/item.cuh"
#include "providers/ampere/variants.hpp"

namespace harken::ampere {

inline constexpr int kThreads = cuda::kWarpgroupThreads;
inline constexpr int kWarps = kThreads / 32;

template <typename ElementType, size_t kShapeIndex, Kind kKind>
struct Config {
  using Element = ElementType;
  static constexpr Shape kShape = shape_of(kShapeIndex, kKind == ampere::kGeneral);
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kHeadDimV = kShape.head_dim_v;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kBands = kShape.bands;
  static constexpr int kRows = kShape.rows();

  static constexpr bool kGeneral = kKind == ampere::kGeneral;
  static constexpr bool kEven = kKind == ampere::kEven;
  static constexpr bool kMayTrain = true;
  static constexpr bool kStoresMatrices = false;
  static constexpr int kSharedGranules = 0;  // They would cost an A100 its second block.

  static HARKEN_DEVICE int barrier_of_band(int /*band*/) { return 0; }

  static constexpr uint32_t kMostChunkKeys = cuda::most_chunk_keys(std::is_same_v<Element, __half>);
  using Item = cuda::Item<kBands, kKeys>;
  using Scheduler = cuda::Scheduler<kRows, kKeys, kMostChunkKeys, cuda::Survey<kRows, kKeys, kWarps, false>>;
};

template <int kTileRows, int kTileColumns>
struct alignas(128) Tile {
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kSlabs = divide_up(kColumns, cuda::kSlabColumns);
  static constexpr int kSlabBytes = kRows * cuda::kSlabRowBytes;

  // Of one of the eight pieces of a row in the first slab.
  HARKEN_DEVICE uint32_t address(int row, int piece) const {
    return cuda::shared_address(bytes) + row * cuda::kSlabRowBytes + (piece ^ row % 8) * 16;
  }

  // From the address of piece 0 or 1, that of the same lane `rows` further down and `steps` of 16 columns further on.
  static HARKEN_DEVICE uint32_t moved(uint32_t address, int rows, int steps) {
    return (address ^ steps % 4 * 32) + steps / 4 * kSlabBytes + rows * cuda::kSlabRowBytes;
  }

  char bytes[larger(kSlabs * kSlabBytes, 1)];
};

// Where a sequence's whole tiles are found.
struct alignas(16) Origin {
  uint64_t first_row;     // The KV head's, in the sequence or in the pool.
  const uint32_t* pages;  // The sequence's row of the table.
};

struct Progress {
  cuda::Assignment assignment;
  int32_t chunks_before;
  bool another_follows;
};

template <typename Config>
struct Shared {
  Tile<Config::kRows, Config::kHeadDim> q;
  Tile<Config::kKeys, Config::kHeadDim> k;
  Tile<Config::kKeys, Config::kHeadDimV> v;
  uint4 staging[kWarps][32];  // For the output, on its way.
  uint32_t unread[kThreads];  // Where table entries go on their way into L1.
  typename Config::Scheduler::Memory scheduler;
  typename Config::Item item;
  Range keys_in_use;
  Range whole_tiles;      // Those that are wholly in use, unless keys are paged and not compact.
  Origin origins[2];      // Of K and V.
  Progress progress[32];  // Each lane of the first warp has a copy.
  bool saw_bad_page;
};

}  // namespace harken::ampere
