// Every kernel that `ampere` compiles: the tile shapes, and the instances that each shape is compiled in.
#pragma once

#include <array>
#include <bit>
#include <span>

#include "gpu/tensor_core/prefixes/plan.hpp"

namespace harken::tensor_core::ampere {

// Of the forward kernel. They share a multiprocessor's registers, so that one's softmax overlaps another's products.
inline constexpr int kMostBlocks = 2;
inline constexpr int kReservedBytes = 1024;  // Of shared memory, by the driver, for each block.

struct Shape {
  int head_dim;
  int head_dim_v;
  int keys;          // In a tile. It fixes the order of the arithmetic, so only the head sizes may choose it.
  int subtiles;      // Two halve the reads of K and V from shared memory, where the registers allow.
  int held_columns;  // The last of Q, which a kernel with one subtile keeps in registers.
  int kept_sequences = kKeptSequences;  // Whose lengths stay in shared memory. Fewer make room for a second block.

  constexpr int rows() const { return subtiles * kSubtileRows; }

  // Of the tiles in shared memory.
  constexpr int q_bytes() const { return divide_up(head_dim - held_columns, kSlabColumns) * rows() * kSlabRowBytes; }
  constexpr int k_bytes() const { return divide_up(head_dim, kSlabColumns) * keys * kSlabRowBytes; }
  constexpr int v_bytes() const { return divide_up(head_dim_v, kSlabColumns) * keys * kSlabRowBytes; }

  // The tiles, and a bound on the rest that kernel.cuh checks.
  constexpr int shared_bytes(const Policies& policies) const {
    constexpr int kItemBytes = 1024, kSchedulerBytes = 4096;
    const uint32_t steps = std::bit_ceil(divide_up<uint32_t>(Limits<Dtype<HARKEN_BFLOAT16>>::kMostChunkKeys, keys));
    size_t bytes = q_bytes() + k_bytes() + v_bytes() + kItemBytes;
    if (policies.schedule == Schedule::kAnyBatch) bytes += kSchedulerBytes + kept_sequences * sizeof(Sequence);
    if (policies.mask >= Mask::kRanges) bytes += steps * sizeof(uint32_t);
    return static_cast<int>(bytes);
  }
};

#ifdef HARKEN_SHAPES  // For tuning: compiles only the shapes listed.
inline constexpr std::array kShapes = {HARKEN_SHAPES};
#else
inline constexpr std::array kShapes = {
    Shape{64, 64, 128, 2, 64},
#ifndef HARKEN_SMOKE
    Shape{96, 96, 80, 2, 96, 64}, Shape{128, 128, 64, 2, 128}, Shape{192, 192, 64, 1, 192},
#endif
    Shape{256, 256, 48, 1, 128},
};
#endif

// Rows are widened in whole slabs, which leaves no registers for a second subtile.
inline constexpr std::array kFp8Shapes = {
    Shape{64, 64, 128, 1, 64},
#ifndef HARKEN_SMOKE
    Shape{128, 128, 64, 1, 128},
#endif
    Shape{256, 256, 48, 1, 128},
};

constexpr std::span<const Shape> shapes_for(Storage storage) {
  return storage == Storage::kFp8 ? std::span<const Shape>(kFp8Shapes) : kShapes;
}

// The instances of the forward kernel. A call takes the first that serves it.
inline constexpr std::array kInstances = {
    // A block for each item, without the tile scheduler's code, which a small call would have to fetch.
    Instance{"even_batch", {Schedule::kEvenBatch, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kScale}},
    // It keeps the second subtile that the next two have no registers for.
    Instance{"any_batch", {Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kScale}},
    // Softcap, ALiBi and dropout, without the list of steps that costs the general instance up to a fifth.
    Instance{"any_batch_score_ops", {Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kAll}},
    Instance{"general", kGeneral},
    Instance{"fp8_any_batch", for_fp8({Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kScale})},
    Instance{"fp8_general", for_fp8(kGeneral)},
    // For shared prefixes.
    Instance{"jobs", kJobPolicies},
    Instance{"fp8_jobs", for_fp8(kJobPolicies)},
};
static_assert(choose_instance(kInstances, kGeneral) < choose_instance(kInstances, for_fp8(kGeneral)));

constexpr Shape shape_of(size_t index, const Policies& policies) {
  Shape shape = shapes_for(policies.storage)[index];
  if (policies.scores != ScoreOps::kScale) shape.subtiles = 1;
  if (shape.subtiles > 1) shape.held_columns = 0;
  // Dropout and the loader for aligned rows together leave wide heads the registers for only one slab of Q.
  if (shape.head_dim > 128 && policies.scores == ScoreOps::kAll && !policies.is_general()) {
    shape.held_columns = kSlabColumns;
    shape.kept_sequences = kKeptSequences / 2;
  }
  return shape;
}

struct Kernel {
  size_t instance;
  size_t shape;
  int blocks;  // That a multiprocessor runs at once.

  constexpr const Policies& policies() const { return kInstances[instance].policies; }
  constexpr Shape tiles() const { return shape_of(shape, policies()); }
};

// For a multiprocessor with so much shared memory: of the instances that serve a call, the first that keeps the most
// blocks there. All have the same key tiles, so the choice changes no bit.
constexpr Kernel choose_kernel(size_t shape, const Policies& needs, int multiprocessor_bytes) {
  Kernel best{};
  for (size_t instance = 0; instance < kInstances.size() && best.blocks < kMostBlocks; ++instance) {
    const Policies& policies = kInstances[instance].policies;
    if (!policies.serve(needs)) continue;
    const int blocks = multiprocessor_bytes / (shape_of(shape, policies).shared_bytes(policies) + kReservedBytes);
    if (blocks > best.blocks) best = {instance, shape, smaller(blocks, kMostBlocks)};
  }
  return best;
}

inline constexpr int kBackwardThreads = 256;

struct BackwardShape {
  int head_dim;
  int keys;
  int held_columns;  // Of K and V, in registers. Shared memory has no room for all of V.

  // Queries in a step: four warps then hold their dq in 32 registers.
  constexpr int rows() const { return 32 * kWarpgroupThreads / head_dim; }
};

inline constexpr std::array kBackwardShapes = {
    BackwardShape{64, 128, 64},
#ifndef HARKEN_SMOKE
    BackwardShape{128, 128, 64},
#endif
    BackwardShape{256, 64, 128},
};

// The forward kernel for heads over 256, qv and key_indices has one shape, and the general instance alone.
inline constexpr int kLargeHeadColumns = 512;  // Of K, beside its tail, and of V.
inline constexpr int kLargeHeadTileKeys = 16;

}  // namespace harken::tensor_core::ampere
