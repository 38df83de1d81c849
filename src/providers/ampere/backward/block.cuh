// What the warps of a block of the backward pass share: the kernel's configuration and the layout of shared memory.
#pragma once

#include "gpu/tensor_core/backward/item.cuh"
#include "gpu/tensor_core/backward/score_gradients.cuh"
#include "gpu/tensor_core/gather.cuh"
#include "providers/ampere/instances.hpp"
#include "providers/ampere/tile.cuh"

namespace harken::tensor_core::ampere {

template <typename ElementType, BackwardShape kShape, bool kIsGeneral>
struct BackwardConfig {
  using Element = ElementType;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr bool kReadsLseEarly = false;
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kRows = kShape.rows();
  static constexpr int kKeys = kShape.keys;
  static constexpr int kSubtiles = kKeys / kSubtileRows;
  static constexpr int kHeldColumns = kShape.held_columns;
  static_assert(kKeys % kSubtileRows == 0 && kRows % 16 == 0 && kHeldColumns % kSlabColumns == 0);
};

// Where a step's rows start. One thread works this out, two steps ahead, to spare every warp the instructions.
struct alignas(16) StepPlan {
  uint64_t q, dout;
  int32_t queries;  // None if the item has no such step.
  uint16_t row_in_eight;
  bool is_masked;
  const float* stats;
  float* dq;  // Of the first slab, from a multiple of eight rows.
};

template <typename Config>
struct BackwardShared {
  Tile<Config::kKeys, Config::kHeadDim> k;
  Tile<Config::kKeys, Config::kHeadDim - Config::kHeldColumns> v;  // The columns that are not in registers.
  Tile<2 * Config::kRows, Config::kHeadDim> q, dout;  // These three have a half for even steps and one for odd.
  Tile<Config::kKeys, 2 * Config::kRows> dscores;  // Each starts as its factor, on the way from one warp to the other.
  StepStats<Config> stats[2];
  BackwardItem item;
  StepPlan plans[4];
  uint32_t* semaphores[2];

  HARKEN_DEVICE void plan(const Backward& backward, int32_t index) {
    const Step<Config> step(backward, item, larger(index, 0));
    const Sequence& sequence = item.sequence;
    const auto start = [&](const Rows& rows) {
      return row_address(rows, sequence.q_page, sequence.q_begin + step.first_query, step.head);
    };
    const size_t row = backward.row_of(sequence, step.first_query);
    plans[index & 3] = {start(backward.problem.q),
                        start(backward.gradients.dout),
                        index < item.steps.begin ? 0 : step.queries,
                        static_cast<uint16_t>(row % 8),
                        !item.unmasked.contains(index),
                        backward.stat(0, step.head, row),
                        backward.dq_sum(step.head, 0, row / 8 * 8)};
  }
};

}  // namespace harken::tensor_core::ampere
