// Every kernel that `hopper` compiles: the tile shapes, and the instances that each shape is compiled in.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "gpu/tensor_core/prefixes/plan.hpp"

namespace harken::tensor_core::hopper {

inline constexpr int kMaxSharedBytes = 227 * 1024;

// TMA and wgmma permute a slab's pieces in runs of 8 rows, which must start at a multiple of their size.
inline constexpr int kSwizzleRows = 8;
inline constexpr int kSwizzleBytes = kSwizzleRows * kSlabRowBytes;

// Each consumer has one subtile of an item.
inline constexpr int kConsumerRows = kSubtileRows;

struct Shape {
  int head_dim;
  int head_dim_v;
  int keys;       // In a tile. It fixes the order of the arithmetic, so only the head sizes may choose it.
  int consumers;  // Warpgroups. Their number changes no bit.
  int stages;     // Buffers for K, and as many for V.
  int query_stages;
  int fp8_stages = 0;  // More buffers for K and for V, where they wait to be widened.

  constexpr int rows() const { return consumers * kConsumerRows; }
};

// At head size 128, tiles of 176 keys or a third stage are slower.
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

// The widening warps take registers and shared memory, which at head size 256 leaves room for one consumer.
inline constexpr std::array kFp8Shapes = {
    Shape{64, 64, 128, 2, 2, 2, 3},
#ifndef HARKEN_SMOKE
    Shape{128, 128, 128, 2, 2, 1, 1},
#endif
    Shape{256, 256, 64, 1, 2, 1, 1},
};

// At head size 128, two consumers are 16 % slower than three.
inline constexpr std::array kFp8ProductShapes = {
    Shape{64, 64, 128, 3, 4, 2},
#ifndef HARKEN_SMOKE
    Shape{128, 128, 128, 3, 4, 2},
#endif
    Shape{256, 256, 128, 2, 2, 1},
};

constexpr std::span<const Shape> shapes_for(Storage storage) {
  if (storage == Storage::kFp8Products) return kFp8ProductShapes;
  return storage == Storage::kFp8 ? std::span<const Shape>(kFp8Shapes) : kShapes;
}

inline constexpr Policies kGeneralButForMasks = {Schedule::kAnyBatch, KeySource::kAnyStrides, Mask::kWindow,
                                                 ScoreOps::kAll};

// The instances of the forward kernel. A call takes the first that serves it.
//
// Small calls are why there are several. An H100 fetches about the first 50 KB of a kernel for nothing, and takes
// 0.6 us for each further 4 KB that other kernels have pushed out of its caches. The general instance has over 120 KB.
// ptxas ignores __builtin_expect in laying out code, so rare paths cannot just be moved to the end.
inline constexpr std::array kInstances = {
    // One consumer and no pipeline: the least code between a decode's launch and its result.
    Instance{"decode", {Schedule::kDecode, KeySource::kTma, Mask::kCausal, ScoreOps::kScale}},
    // The same for windows, small pages, softcap and ALiBi.
    Instance{"any_decode", {Schedule::kDecode, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kSoftcapAndAlibi}},
    // An engine's prefill and mixed batches, without the code for gathering.
    Instance{"varlen", {Schedule::kVarlen, KeySource::kTma, Mask::kCausal, ScoreOps::kScale}},
    // Dense batches, windows and small pages.
    Instance{"any_batch", {Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kScale}},
    // With softcap or ALiBi, it keeps the third consumer that the general instance has no registers for.
    Instance{"any_batch_score_ops",
             {Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kSoftcapAndAlibi}},
    // Dropout, without the list of steps that costs the general instance a tenth on short sequences.
    Instance{"any_batch_dropout", {Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kAll}},
    // key_ranges and lists of blocks, at the speed of the calls above.
    Instance{"ranges", {Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kRanges, ScoreOps::kScale}},
    // It reads attn_mask through shared memory, where the general instance waits for each element.
    Instance{"attn_mask", {Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kTensorRows, ScoreOps::kScale}},
    Instance{"general", kGeneral},
    // With an FP8 cache: most decodes, which it runs faster than the next.
    Instance{"fp8_narrow_decode", for_fp8({Schedule::kNarrowDecode, KeySource::kTma, Mask::kCausal, ScoreOps::kScale})},
    // Decodes of more rows, as in speculation.
    Instance{"fp8_decode", for_fp8({Schedule::kDecode, KeySource::kTma, Mask::kCausal, ScoreOps::kScale})},
    Instance{"fp8_any_batch", for_fp8({Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kScale})},
    Instance{"fp8_general", for_fp8(kGeneral)},
    // For an FP8 q. It keeps the third consumer that the general instance has no registers for.
    Instance{"fp8_products", for_fp8({Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kScale},
                                     Storage::kFp8Products)},
    Instance{"fp8_products_general", for_fp8(kGeneralButForMasks, Storage::kFp8Products)},
    // For shared prefixes.
    Instance{"jobs", kJobPolicies},
    Instance{"fp8_jobs", for_fp8(kJobPolicies)},
};
static_assert(choose_instance(kInstances, kGeneral) < choose_instance(kInstances, for_fp8(kGeneral)));

// Larger heads leave no shared memory for a mask.
constexpr bool can_stage_mask(const Shape& shape) { return shape.head_dim <= 128; }

constexpr Shape shape_of(size_t index, const Policies& policies) {
  Shape shape = shapes_for(policies.storage)[index];
  if (policies.mask == Mask::kTensorRows) shape.head_dim == kSlabColumns ? shape.stages = 3 : shape.query_stages = 1;
  // A third consumer would leave these too few registers.
  if (policies.scores == ScoreOps::kAll) shape.consumers = smaller(shape.consumers, 2);
  if (policies.schedule == Schedule::kJobs) shape.consumers = smaller(shape.consumers, 2);
  if (policies.schedule == Schedule::kNarrowDecode) {
    shape.consumers = 1;
    shape.query_stages = 2;
    shape.stages = shape.head_dim == kSlabColumns ? 4 : 3;
    shape.fp8_stages = 0;
  }
  if (policies.schedule == Schedule::kDecode) {
    shape.consumers = 1;
    shape.stages = smaller(shape.stages, 3);  // With more loads under way, memory is slower.
    if (policies.storage == Storage::kFp8) {  // Only the FP8 buffers can have loads under way.
      shape.stages = 1;
      shape.fp8_stages = shape.head_dim == kSlabColumns ? 4 : 3;
    }
  }
  return shape;
}

// The kernel for dense calls with few keys, which takes 4 us off a small one. More warpgroups or deeper buffers in a
// block are slower.
struct ShortShape {
  int head_dim;
  int blocks;                // On a multiprocessor.
  int most_items;            // For each multiprocessor. Past that the persistent kernel's pipeline wins.
  int blocks_with_mask = 0;  // Fewer, for its buffers. Zero if the shape takes no attn_mask.

  constexpr int blocks_for(Mask mask) const { return mask > Mask::kRanges ? blocks_with_mask : blocks; }
};

// It loads by TMA alone, so it also leaves out the aligned calls that have no map.
inline constexpr Policies kShortPolicies = {Schedule::kEvenBatch, KeySource::kAlignedRows, Mask::kFloatRows,
                                            ScoreOps::kScale};

// It is compiled plain, with ranges, and with attn_mask too. With ranges, an item has a bit for each tile of its
// sequence.
inline constexpr int32_t kMostShortRangeTiles = 32;

inline constexpr int kShortTileKeys = 128;  // As in kShapes, for the same bits.
inline constexpr std::array kShortShapes = {
    ShortShape{64, 4, INT32_MAX, 3},
#ifndef HARKEN_SMOKE
    ShortShape{128, 2, 3},
#endif
};

// An item's tiles, on average. Each block loads its own K and V, and past this the traffic from L2 costs more than the
// quick start saves.
inline constexpr uint32_t kMostShortItemTiles = 9;

// For each multiprocessor, where a row is no multiple of 32 bytes. TMA loads such tiles at under half its speed.
inline constexpr int kMostSlowShortTiles = 5;

// The kernel for a few decodes, 16 rows to an item. Of the score operations it has only softcap.
struct SmallDecodeShape {
  int head_dim;
  int keys;  // As in kShapes, for the same bits.
  int stages;
};

inline constexpr Policies kSmallDecodePolicies = {Schedule::kNarrowDecode, KeySource::kAlignedRows, Mask::kWindow,
                                                  ScoreOps::kSoftcapAndAlibi};
inline constexpr std::array kSmallDecodeShapes = {
    SmallDecodeShape{64, 128, 4},
#ifndef HARKEN_SMOKE
    SmallDecodeShape{128, 128, 3},
#endif
    SmallDecodeShape{256, 64, 3},
};

// The kernel for heads over 256, qv and key_indices.
struct LargeHeadShape {
  int columns;    // Of K and of V.
  bool has_tail;  // K has up to 64 more.
  int stages;
};

inline constexpr int kLargeHeadTileKeys = 64;
inline constexpr std::array kLargeHeadShapes = {LargeHeadShape{256, false, 4}, LargeHeadShape{512, true, 2}};

// A call takes the first that serves it. Those that are not general are compiled for the larger shape alone.
inline constexpr std::array kLargeHeadInstances = {
    Policies{Schedule::kAnyBatch, KeySource::kTma, Mask::kCausal, ScoreOps::kScale},
    Policies{Schedule::kAnyBatch, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kScale},
    kGeneral,
    for_fp8(kGeneral),
};

// For shared prefixes, in the larger shape. Widening FP8 takes the order of work that goes with ScoreOps::kAll.
inline constexpr Policies kLargeHeadJobs = {Schedule::kJobs, KeySource::kAlignedRows, Mask::kWindow, ScoreOps::kScale};
inline constexpr Policies kLargeHeadFp8Jobs =
    for_fp8({Schedule::kJobs, KeySource::kAnyStrides, Mask::kWindow, ScoreOps::kAll});

struct BackwardShape {
  int head_dim;
  int head_dim_v;
  int consumers;
  int longest_chain;  // The busier the additions to dq keep L2, the more its semaphores cost.

  // One consumer's registers cannot hold dk and dv of larger heads.
  constexpr bool shares_keys() const { return head_dim + head_dim_v > 320; }
  constexpr int keys() const { return shares_keys() ? kConsumerRows : consumers * kConsumerRows; }
};

inline constexpr std::array kBackwardShapes = {
    BackwardShape{64, 64, 3, 32},
#ifndef HARKEN_SMOKE
    BackwardShape{128, 128, 2, 32},
    BackwardShape{192, 128, 2, 24},
#endif
    BackwardShape{256, 256, 2, 12},
};

// The general instance takes every call. In it, those with only masks and a scale would be much slower.
enum class BackwardInstance { kPlain, kListed, kGeneral };

// A third consumer, or heads of 192 with keys of their own, would leave the other instances too few registers.
constexpr BackwardShape backward_shape_of(size_t index, bool is_plain) {
  BackwardShape shape = kBackwardShapes[index];
  if (is_plain) return shape;
  shape.consumers = 2;
  return shape.head_dim > 128 ? kBackwardShapes.back() : shape;
}

}  // namespace harken::tensor_core::hopper
