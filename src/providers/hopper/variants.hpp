// The tables of compiled tile shapes.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/launch.hpp"

namespace harken::hopper {

using cuda::kSlabColumns;
using cuda::kSlabRowBytes;
using cuda::kWarpgroupThreads;

inline constexpr int kMaxSharedBytes = 227 * 1024;

// Each consumer has one band of an item.
inline constexpr int kConsumerRows = cuda::kBandRows;

struct Shape {
  int head_dim;
  int head_dim_v;
  int keys;       // In a tile. It fixes the order of the arithmetic, so only the head sizes may choose it.
  int consumers;  // Warpgroups. Their number changes no bit.
  int stages;     // Buffers for K, and as many for V.
  int query_stages;

  constexpr int rows() const { return consumers * kConsumerRows; }
};

#ifdef HARKEN_SHAPES  // For tuning: compiles only the shapes listed.
inline constexpr std::array kShapes = {HARKEN_SHAPES};
#else
inline constexpr std::array kShapes = {
    Shape{64, 64, 128, 3, 4, 2},
#ifndef HARKEN_SMOKE
    Shape{96, 96, 128, 2, 2, 2},   Shape{128, 128, 128, 2, 2, 2},
    Shape{192, 128, 128, 2, 2, 1}, Shape{192, 192, 96, 2, 2, 1},
#endif
    Shape{256, 256, 64, 2, 2, 1},
};
#endif

// All kinds of kernel give the same bits. See "Code layout" in docs/architecture.md for why there are so many.
enum Kind : int {
  kDecode,          // As kLean, with one consumer and no pipeline, so prefill is slow in it.
  kLean,            // Ragged calls whose keys all come by TMA.
  kPlain,           // Adds even batches, gathered keys and any number of sequences.
  kModifiedDecode,  // kDecode with softcap and ALiBi.
  kModified,        // kPlain with those.
  kGeneral          // Adds what needs_rare_paths names.
};

constexpr bool decodes(Kind kind) { return kind == kDecode || kind == kModifiedDecode; }

// A third consumer would leave the general kernel's loaders too few registers.
constexpr Shape shape_of(size_t index, Kind kind) {
  Shape shape = kShapes[index];
  if (kind == kGeneral) shape.consumers = 2;
  if (decodes(kind)) {
    shape.consumers = 1;
    shape.stages = smaller(shape.stages, 3);  // With more loads under way, memory is slower.
  }
  return shape;
}

// The kernel for dense calls with few keys.
struct ShortShape {
  int head_dim;
  int blocks;      // On a multiprocessor.
  int most_items;  // For each multiprocessor. Past that the persistent kernel's pipeline wins.
};

inline constexpr int kShortTileKeys = 128;  // As in kShapes, for the same bits.
inline constexpr std::array kShortShapes = {
    ShortShape{64, 4, INT32_MAX},
#ifndef HARKEN_SMOKE
    ShortShape{128, 2, 3},
#endif
};

// An item's tiles, on average. Each block loads its own K and V, and past this the traffic from L2 costs more than the
// quick start saves.
inline constexpr uint32_t kMostShortItemTiles = 9;

struct BackwardShape {
  int head_dim;
  int consumers;

  // One consumer's registers cannot hold dk and dv of a larger head.
  constexpr bool shares_keys() const { return head_dim > 128; }
  constexpr int keys() const { return shares_keys() ? kConsumerRows : consumers * kConsumerRows; }
};

inline constexpr std::array kBackwardShapes = {
    BackwardShape{64, 3},
#ifndef HARKEN_SMOKE
    BackwardShape{128, 2},
#endif
    BackwardShape{256, 2},
};

// A third consumer would leave the general kernel too few registers.
constexpr BackwardShape backward_shape_of(size_t index, bool general) {
  return {kBackwardShapes[index].head_dim, general ? 2 : kBackwardShapes[index].consumers};
}

}  // namespace harken::hopper
