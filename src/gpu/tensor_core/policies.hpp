// What a forward kernel is compiled to do, and the choice among a provider's compiled kernels.
//
// Three policies say where keys come from, which keys a row sees and what happens to a score. In each, a later value
// also serves every call that an earlier one does, but takes more code and registers. A schedule says how the work is
// shared out. None of the four changes a bit of the result. Storage differs: each value serves only itself.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/dtype.hpp"

namespace harken::tensor_core {

enum class KeySource : uint8_t {
  kTma,          // Whole boxes of rows, by Hopper's copy engine: packed keys, or pages of a multiple of 8 slots.
  kAlignedRows,  // Also row by row with cp.async: pages of any size.
  kAnyStrides,   // Also element by element. This goes for Q and the output too.
};

enum class Mask : uint8_t {
  kCausal,      // A row sees all keys up to some position. No mask at all is the same, with that position at the end.
  kWindow,      // Also a left bound, so the keys in use may start inside a tile.
  kRanges,      // Also key_ranges and lists of blocks, so an item must list its tiles.
  kTensorRows,  // Also a dense call's attn_mask with contiguous rows, if it is boolean or has the type of Q.
  kFloatRows,   // Also if it is float32.
  kAnyTensor,
};

enum class ScoreOps : uint8_t {
  kScale,            // A positive scale alone, which costs nothing as it joins the exponent.
  kSoftcapAndAlibi,  // Also those two.
  kAll,              // Also dropout, and scales that are negative, zero or extreme.
};

enum class Schedule : uint8_t {
  kEvenBatch,     // Equal dense sequences of one chunk each, whose items the host can number.
  kNarrowDecode,  // As the next, for units of up to kWarpRows rows.
  kDecode,        // Up to kKeptSequences sequences of few rows. It serves any lengths, but slowly, and cannot train.
  kVarlen,        // Up to kKeptSequences sequences of any lengths.
  kAnyBatch,
  kJobs,  // Only the chunks that a plan for shared prefixes lists: see prefixes/plan.hpp.
};

enum class Storage : uint8_t {
  k16Bits,       // Q, K, V and the output have the type of the products.
  kFp8,          // Products are in float16. The types of Q, of K and V, and of the output are read at run time.
  kFp8Products,  // Q, K and V are e4m3, and so are the products.
};

// The kernel's Element, for an output of type `out`. FP8 products take only float16's limits from it.
constexpr harken_dtype product_type(Storage storage, harken_dtype out) {
  return storage == Storage::k16Bits ? out : HARKEN_FLOAT16;
}

struct Policies {
  Schedule schedule;
  KeySource keys;
  Mask mask;
  ScoreOps scores;
  Storage storage = Storage::k16Bits;

  constexpr bool serve(const Policies& needs) const {
    const bool has_schedule = schedule == needs.schedule || schedule == Schedule::kAnyBatch ||
                              (schedule > needs.schedule && needs.schedule != Schedule::kEvenBatch);
    if ((schedule == Schedule::kJobs) != (needs.schedule == Schedule::kJobs)) return false;
    return storage == needs.storage && has_schedule && keys >= needs.keys && mask >= needs.mask &&
           scores >= needs.scores;
  }

  constexpr bool decodes() const { return schedule == Schedule::kNarrowDecode || schedule == Schedule::kDecode; }

  // It serves every call that has its storage.
  constexpr bool is_general() const { return keys == KeySource::kAnyStrides; }
};

inline constexpr Policies kGeneral = {Schedule::kAnyBatch, KeySource::kAnyStrides, Mask::kAnyTensor, ScoreOps::kAll};

constexpr Policies for_fp8(Policies policies, Storage storage = Storage::kFp8) {
  policies.storage = storage;
  return policies;
}

// It is compiled for each tile shape and type of product. The build finds a provider's instances by `Instance{"name"`,
// and those for FP8 by a name that starts with `fp8_`.
struct Instance {
  const char* name;
  Policies policies;
};

// The first that serves. There must be a general one for each Storage.
template <size_t kCount>
constexpr size_t choose_instance(const std::array<Instance, kCount>& instances, const Policies& needs) {
  size_t index = 0;
  while (!instances[index].policies.serve(needs)) ++index;
  return index;
}

// The policies as the shared kernel code asks about them. A kernel's Config derives from this.
template <Policies kPolicies>
struct PolicyConfig {
  static constexpr Schedule kSchedule = kPolicies.schedule;
  static constexpr bool kCombinesApart = false;  // Whether a later launch combines the chunks of split units.
  static constexpr bool kFp8 = kPolicies.storage != Storage::k16Bits;
  static constexpr bool kFp8Products = kPolicies.storage == Storage::kFp8Products;
  static constexpr bool kCombinesInSteps = kFp8Products;  // For want of registers.
  static constexpr bool kIsNarrow = kSchedule == Schedule::kNarrowDecode;
  static constexpr bool kRunsJobs = kSchedule == Schedule::kJobs;
  static constexpr bool kMayTrain = !kPolicies.decodes() && !kFp8 && !kRunsJobs;
  static constexpr bool kAnyStrides = kPolicies.keys == KeySource::kAnyStrides;
  static constexpr bool kHasRanges = kPolicies.mask >= Mask::kRanges;
  static constexpr bool kStagesFloats = kPolicies.mask == Mask::kFloatRows;
  static constexpr bool kStagesMask = kPolicies.mask == Mask::kTensorRows || kStagesFloats;
  static constexpr bool kHasAnyMask = kPolicies.mask == Mask::kAnyTensor;
  static constexpr bool kHasSoftcapAndAlibi = kPolicies.scores >= ScoreOps::kSoftcapAndAlibi;
  static constexpr bool kHasAllScoreOps = kPolicies.scores == ScoreOps::kAll;
};

}  // namespace harken::tensor_core
