// What the warps of a block of the backward pass share: the kernel's configuration and the layout of shared memory.
#pragma once

#include "gpu/tensor_core/backward/score_gradients.cuh"
#include "gpu/tensor_core/backward/step_plan.cuh"
#include "gpu/tensor_core/tile.cuh"
#include "providers/ampere/params.hpp"

namespace harken::tensor_core::ampere {

template <typename ElementType, BackwardShape kShape, bool kIsGeneral>
struct BackwardConfig {
  using Element = ElementType;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr bool kListed = false;
  static constexpr bool kReadsLseEarly = false;
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kRows = kShape.rows();
  static constexpr int kKeys = kShape.keys;
  static constexpr int kSubtiles = kKeys / kSubtileRows;
  static constexpr int kHeldColumns = kShape.held_columns;
  static_assert(kKeys % kSubtileRows == 0 && kRows % 16 == 0 && kHeldColumns % kSlabColumns == 0);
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
    plans[index & 3] = plan_step<Config>(backward, item, index);
  }
};

}  // namespace harken::tensor_core::ampere
