// What the host works out for a backward pass on tensor cores, and the kernels that come before and after its own.
#pragma once

#include <cstddef>

#include "gpu/tensor_core/backward/mask_gradient.hpp"
#include "gpu/tensor_core/backward/step_lists.hpp"
#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/mask/cells.hpp"

namespace harken::tensor_core {

// The statistics that each query of each head brings to a step, beside its rows of q and dout.
enum RowStat : int {
  kLseStat,       // In log2 units, finite, less kWeightShift.
  kDeltaStat,     // dout . out - dlse, over 2^kWeightShift.
  kDropoutStats,  // The two words of its RowMask, under dropout.
  kMostStats = kDropoutStats + 2
};

// The backward kernel has an instance for a scale alone, and a general one with softcap, ALiBi and dropout.
inline bool needs_general_backward(const Problem& problem, const Dropout& dropout) {
  return modifies_scores(problem) || dropout.active();
}

// With single keys or smaller blocks than a warp's keys, most of a tile would be hidden.
inline bool walks_key_lists(const Problem& problem) {
  return problem.indexed() && problem.index_block.keys < kWarpRows;
}

inline bool needs_step_lists(const Problem& problem) {
  return (problem.key_ranges.given || problem.attn_mask.given() || problem.indexed()) && !walks_key_lists(problem);
}

inline constexpr int kMostDqPieces = 3;

struct Counters {
  uint32_t tiles;
  uint32_t items_drawn;
  uint32_t has_fault;
  uint32_t cuts_tiles;  // Whether an item with a list of steps leaves out some of its tile's keys.
  uint32_t has_gaps;    // Whether a ragged batch has some query or key in no item.
};

// Whether each of a sequence's queries sees a key, and each of its keys is seen.
HARKEN_HOST_DEVICE bool is_covered(const Sequence& sequence, const Window& window) {
  return sequence.keys_in_use(window).size() == sequence.k_len &&
         (sequence.q_len == 0 || !window.visible(sequence.position(0), sequence.k_len).empty());
}

struct Backward {
  // Without a workspace, only workspace_bytes means anything.
  Backward(const Problem& problem, const Dropout& dropout, const Gradients& gradients, const BackwardTiling& tiling,
           void* workspace);

  // That which decides where key tiles start.
  HARKEN_HOST_DEVICE Window tile_window() const { return lists.given() ? Window{} : problem.window; }

  // Of a sequence's query, among those of the whole batch.
  HARKEN_HOST_DEVICE size_t row_of(const Sequence& sequence, int32_t query) const {
    return static_cast<size_t>(sequence.q_page) * problem.q.rows + sequence.q_begin + query;
  }

  HARKEN_HOST_DEVICE float* stat(int which, uint32_t head, size_t row) const {
    return stats + (static_cast<size_t>(head) * kMostStats + which) * query_rows + row;
  }

  // Where a slab's part of a row starts, or in fragment order that of a multiple of eight.
  HARKEN_HOST_DEVICE float* dq_sum(uint32_t head, int slab, size_t row) const {
    return dq_sums + ((static_cast<size_t>(head) * dq_slabs + slab) * query_rows + row) * kSlabColumns;
  }

  // Counts of the key tiles that have added to a row tile of dq, for each piece of its columns.
  HARKEN_HOST_DEVICE uint32_t* semaphore(const Sequence& sequence, uint32_t head, int32_t row_tile,
                                         int tile_rows) const {
    return semaphores +
           kMostDqPieces * (head * semaphores_per_head + row_of(sequence, 0) / tile_rows + sequence.index + row_tile);
  }

  HARKEN_HOST_DEVICE uint32_t spacing_of(const Sequence& sequence) const {
    return chains_dq ? chain_spacing(sequence, problem.window, group.divisor(), tiling, dq_slabs == 1) : 1;
  }

  HARKEN_HOST_DEVICE void* first_zero() const { return chains_dq ? static_cast<void*>(semaphores) : dq_sums; }

  Problem problem;  // Its q, k and v, and dout, are copies in the workspace if the caller's cannot be loaded in place.
  Gradients gradients;
  Dropout dropout;
  float dropout_gain;
  Scoring scoring;
  BackwardTiling tiling;
  Divider group;
  uint32_t parts;
  int32_t dq_slabs;
  size_t query_rows;  // Rounded up to a multiple of eight.
  size_t semaphores_per_head;
  // Of the key tiles that a row tile sees, the first then stores its share of dq, and the last adds the sum to its own
  // and writes dq itself. So the sums are neither cleared before the main kernel nor rounded after it.
  bool chains_dq;
  uint32_t dense_spacing = 1;  // For TileOrder, unless the batch is ragged.

  // The rest is workspace. What lies from first_zero() to the counters starts as zeros.
  float* dq_sums = nullptr;
  uint32_t* semaphores = nullptr;  // Null unless deterministic or chained.
  Counters* counters = nullptr;
  float* stats = nullptr;
  KeyTile* tiles = nullptr;  // In order, for a ragged batch.
  // In float32, with the pages of each part after those of the one before. No data if items write dk and dv themselves.
  Rows dk_sums, dv_sums;
  StepLists lists;
  MaskCells cells;
  MaskGradientPlan mask_gradient;
  float bias_scale;  // From a logit's units to a score's.
  size_t workspace_bytes = 0;
};

// The rows of q, dout and dq that a step works on.
template <int kRows>
struct StepRows {
  HARKEN_HOST_DEVICE StepRows(const Backward& backward, const BackwardItem& item, int32_t step)
      : head(item.kv_head * backward.group.divisor() + backward.group.remainder(step)),
        first_query(backward.group.quotient(step) * kRows),
        queries(smaller(item.sequence.q_len - first_query, kRows)) {}

  uint32_t head;
  int32_t first_query, queries;
};

// The first of some shapes that holds the problem's heads.
template <typename Shapes>
size_t choose_backward_shape(const Shapes& shapes, const Problem& problem) {
  size_t index = 0;
  while (shapes[index].head_dim < larger(problem.q.columns, problem.v.columns)) ++index;
  return index;
}

// These run on the current device. The first takes the caller's tensors, and copies those that `backward` replaces.
void prepare_backward(const Backward& backward, const Problem& given, const Rows& given_dout, void* stream);
void write_step_lists(const Backward& backward, void* stream);  // A part of that.
void write_mask_gradient(const Backward& backward, void* stream);
void finish_backward(const Backward& backward, void* stream);

}  // namespace harken::tensor_core
