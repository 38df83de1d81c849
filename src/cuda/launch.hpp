// What the host works out for a forward kernel on tensor cores.
#pragma once

#include <cstddef>

#include "core/provider.hpp"
#include "cuda/chunks.hpp"
#include "cuda/scoring.hpp"

namespace harken::cuda {

// Four warps work on a band of an item's rows, 16 rows each.
inline constexpr int kBandRows = 64;
inline constexpr int kWarpgroupThreads = 128;

// A tile in shared memory is a row of slabs, each 64 columns (128 bytes) wide and as high as the tile. A row's eight
// pieces of 16 bytes are permuted by its number, so that a column of pieces meets every bank once.
inline constexpr int kSlabColumns = 64;
inline constexpr int kSlabRowBytes = 128;

// How a kernel cuts up its work.
struct Tiling {
  int rows;
  int keys;
  int columns_v;
  int blocks;  // That the device runs at once.
};

struct Launch {
  Launch(const Problem& problem, const Dropout& dropout, const Tiling& tiling, const Resources& resources);

  Problem problem;
  Scoring scoring;
  Divider group;
  Divider page_size;
  Control* control;
  char* workspace;
  EvenBatch even_batch;
  bool out_aligned;
  Dropout dropout;
  float dropout_gain;
  float loss_per_key;  // kLossPerKey, on the chips where it has been measured.
};

size_t workspace_bytes(const Problem& problem, const Tiling& tiling);

inline bool is_aligned(const Rows& rows) { return rows.is_wide(HARKEN_FLOAT16); }

// Paged and aligned, with a plain int32 table and a pool of under 2^32 pieces of 16 bytes.
bool is_compact(const Rows& rows, const Indices& table);

// Whether the call has dropout, unaligned rows or an unusual scale. Unaligned rows change no bit.
bool needs_rare_paths(const Problem& problem, const Dropout& dropout);

// The first of some tile shapes that holds the problem's heads. Smaller heads run zero-filled.
template <typename Shapes>
size_t choose_shape(const Shapes& shapes, const Problem& problem) {
  size_t index = 0;
  while (shapes[index].head_dim < problem.q.columns || shapes[index].head_dim_v < problem.v.columns) ++index;
  return index;
}

}  // namespace harken::cuda
