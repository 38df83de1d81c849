// What the host works out for a forward kernel on tensor cores.
#pragma once

#include <cstddef>
#include <type_traits>

#include "core/provider.hpp"
#include "gpu/tensor_core/mask/masks.hpp"
#include "gpu/tensor_core/policies.hpp"
#include "gpu/tensor_core/softmax/scoring.hpp"
#include "gpu/tensor_core/split_kv/chunks.hpp"
#include "gpu/tensor_core/types.hpp"

namespace harken::tensor_core {

// An item's rows are cut into subtiles. Four warps, a warpgroup, work on one, with 16 rows each.
inline constexpr int kSubtileRows = 64;
inline constexpr int kWarpRows = 16;
inline constexpr int kWarpgroupThreads = 128;

// A tile in shared memory is a row of slabs, each 64 columns (128 bytes) wide and as high as the tile. A row's eight
// pieces of 16 bytes are permuted by its number, so that a column of pieces meets every bank once.
inline constexpr int kSlabColumns = 64;
inline constexpr int kSlabRowBytes = 128;
static_assert(kSlabRowBytes == kSlabColumns * sizeof(uint16_t) && kSlabRowBytes == 8 * kWideBytes);
static_assert(kSubtileRows == kWarpgroupThreads / 32 * kWarpRows && kSubtileRows % kPartialRows == 0);

// What sm_86, sm_89 and sm_120 give a block.
inline constexpr int kLeastSharedBytes = 99 * 1024;

// An FP8 row takes half as many until it is widened.
HARKEN_HOST_DEVICE constexpr int fp8_slabs(int columns) { return divide_up(columns, 2 * kSlabColumns); }

// How a kernel cuts up its work.
struct Tiling {
  int rows;
  int keys;
  int columns_v;
  int blocks;                // That the device runs at once.
  int units_of_a_group = 1;  // More for an even batch whose GQA groups the kernel cannot pack whole.
};

struct Launch {
  Launch(const Problem& problem, const Dropout& dropout, const Tiling& tiling, const Resources& resources);

  // FP8 tensors appear as 16-bit ones of half as many columns, unless they are `bytewise`. K has a head for each unit.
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
  struct {
    bool q, k, v;
  } bytewise = {};  // FP8 that is not aligned.
};

// For a call in which some sequence may have chunks.
inline size_t chunk_workspace_bytes(const Tiling& tiling) {
  return size_t{kSplitPartials + tiling.blocks * tiling.rows / kPartialRows} * partial_bytes(tiling.columns_v);
}

size_t workspace_bytes(const Problem& problem, const Tiling& tiling);

inline bool is_aligned(const Rows& rows) { return rows.is_wide(HARKEN_FLOAT16); }

// Makes aligned rows of bytes look like 16-bit ones of half as many columns, and says whether it could.
bool pair_up(Rows& bytes);

inline Storage storage_of(const Problem& problem) { return is_fp8(problem.fp8) ? Storage::kFp8 : Storage::k16Bits; }

inline uint32_t most_chunk_keys(const Problem& problem) {
  return with_element(product_type(storage_of(problem), problem.dtype),
                      [](auto type) { return Limits<decltype(type)>::kMostChunkKeys; });
}

// Paged and aligned, with a contiguous int32 table and a pool of under 2^32 pieces of 16 bytes.
bool is_compact(const Rows& rows, const Indices& table);

inline Mask mask_needed(const Problem& problem) {
  if (const AttnMask& mask = problem.attn_mask; mask.given()) {
    if (mask.ends_at_last_key || problem.indexed() || mask.values.column_stride != 1) return Mask::kAnyTensor;
    if (mask.dtype == HARKEN_FLOAT32) return Mask::kFloatRows;
    return !mask.is_bias() || mask.dtype == problem.dtype ? Mask::kTensorRows : Mask::kAnyTensor;
  }
  if (problem.key_ranges.given || problem.has_index_blocks()) return Mask::kRanges;
  return problem.window.left == Window::kUnbounded ? Mask::kCausal : Mask::kWindow;
}

// The least that a kernel must do for the call. A provider may find that TMA or a narrower schedule serves it too.
inline Policies policies_needed(const Problem& problem, const Dropout& dropout) {
  const bool aligned = problem.q.is_wide(problem.q_dtype()) && problem.k.is_wide(problem.kv_dtype()) &&
                       problem.v.is_wide(problem.kv_dtype()) && is_aligned(problem.out);
  const bool rare_scores = (make_scoring(problem).outer != 1 && !problem.attn_mask.is_bias()) || dropout.active();
  return {.schedule = Schedule::kAnyBatch,
          .keys = aligned ? KeySource::kAlignedRows : KeySource::kAnyStrides,
          .mask = mask_needed(problem),
          .scores = rare_scores                ? ScoreOps::kAll
                    : modifies_scores(problem) ? ScoreOps::kSoftcapAndAlibi
                                               : ScoreOps::kScale,
          .storage = storage_of(problem)};
}

// Calls `body` with `index`, which is below kCount, as a constant.
template <size_t kCount, typename Body>
void with_index(size_t index, Body body) {
  if constexpr (kCount > 0) {
    index == kCount - 1 ? body(std::integral_constant<size_t, kCount - 1>{}) : with_index<kCount - 1>(index, body);
  }
}

// The first of some tile shapes that holds the problem's heads. Smaller heads run zero-filled.
template <typename Shapes>
size_t choose_shape(const Shapes& shapes, const Problem& problem) {
  size_t index = 0;
  while (shapes[index].head_dim < problem.q.columns || shapes[index].head_dim_v < problem.v.columns) ++index;
  return index;
}

}  // namespace harken::tensor_core
