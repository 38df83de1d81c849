// The tables of compiled tile shapes.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "cuda/backward.hpp"

namespace harken::ampere {

// What sm_86, sm_89 and sm_120 give a block.
inline constexpr int kMaxSharedBytes = 99 * 1024;

struct Shape {
  int head_dim;
  int head_dim_v;
  int keys;    // In a tile. It fixes the order of the arithmetic, so only the head sizes may choose it.
  int bands;   // Two halve the reads of K and V from shared memory, where the registers allow.
  int blocks;  // That share the registers of a multiprocessor, so that one's softmax overlaps another's products.

  constexpr int rows() const { return bands * cuda::kBandRows; }

  // The tiles, and a bound on the rest.
  constexpr int shared_bytes() const {
    const int slab_rows =
        divide_up(head_dim, cuda::kSlabColumns) * (rows() + keys) + divide_up(head_dim_v, cuda::kSlabColumns) * keys;
    return slab_rows * cuda::kSlabRowBytes + 16 * 1024;
  }
};

#ifdef HARKEN_SHAPES  // For tuning: compiles only the shapes listed.
inline constexpr std::array kShapes = {HARKEN_SHAPES};
#else
inline constexpr std::array kShapes = {
    Shape{64, 64, 128, 2, 2},
#ifndef HARKEN_SMOKE
    Shape{96, 96, 80, 2, 2},   Shape{128, 128, 64, 2, 2}, Shape{192, 192, 64, 1, 2},
#endif
    Shape{256, 256, 48, 1, 2},
};
#endif

// All give the same bits.
enum Kind : int {
  kEven,  // Even batches of more than a band of rows, with a block for each item. See "Code layout" in
          // docs/architecture.md.
  kPlain,
  kGeneral  // Adds softcap, ALiBi and what needs_rare_paths names.
};

// The general kernel has one band, which leaves it the registers for its modifiers.
constexpr Shape shape_of(size_t index, bool general) {
  Shape shape = kShapes[index];
  if (general) shape.bands = 1;
  return shape;
}

struct Params : cuda::Launch {
  using Launch::Launch;

  bool q_aligned = cuda::is_aligned(problem.q);
  bool k_aligned = cuda::is_aligned(problem.k);
  bool v_aligned = cuda::is_aligned(problem.v);
  bool compact = cuda::is_compact(problem.k, problem.k_table) && cuda::is_compact(problem.v, problem.v_table);
};

inline constexpr int kBackwardThreads = 256;

struct BackwardShape {
  int head_dim;
  int keys;
  int held_columns;  // Of K and V, in registers. Shared memory has no room for all of V.

  // Queries in a step: four warps then hold their dq in 32 registers.
  constexpr int rows() const { return 32 * cuda::kWarpgroupThreads / head_dim; }
};

inline constexpr std::array kBackwardShapes = {
    BackwardShape{64, 128, 64},
#ifndef HARKEN_SMOKE
    BackwardShape{128, 128, 64},
#endif
    BackwardShape{256, 64, 128},
};

using BackwardParams = cuda::Backward;

// The device is the current one.
template <harken_dtype kType, Kind kKind>
void launch_forward(size_t shape, const Params& params, unsigned blocks, cudaStream_t stream);
template <harken_dtype kType, bool kGeneral>
void launch_backward(size_t shape, const BackwardParams& params, cudaStream_t stream);

}  // namespace harken::ampere
