// What the warps of a block of the backward pass share: the kernel's configuration and the layout of shared memory.
#pragma once

#include "gpu/tensor_core/backward/item.cuh"
#include "gpu/tensor_core/backward/score_gradients.cuh"
#include "providers/hopper/async.cuh"
#include "providers/hopper/params.hpp"
#include "providers/hopper/warp_roles.cuh"
#include "providers/hopper/wgmma.cuh"

namespace harken::tensor_core::hopper {

template <typename ElementType, BackwardShape kShape, BackwardInstance kInstance>
struct BackwardConfig : WarpRoles<kShape.consumers> {
  using Element = ElementType;
  static constexpr bool kGeneral = kInstance == BackwardInstance::kGeneral;
  static constexpr bool kListed = kInstance == BackwardInstance::kListed;
  static constexpr bool kFlagsSteps = kGeneral || kListed;  // The producer then tells the consumers what each step is.
  static constexpr int kHeadDim = kShape.head_dim;
  static constexpr int kRows = kConsumerRows;
  static constexpr int kKeys = kShape.keys();
  static constexpr int kConsumers = kShape.consumers;
  static constexpr bool kSharesKeys = kShape.shares_keys();
  static constexpr int kHeadDimV = kShape.head_dim_v;
  static constexpr int kDkColumns = kSharesKeys ? kHeadDim / 2 : kHeadDim;  // That one consumer has.
  static constexpr int kDvColumns = kSharesKeys ? kHeadDimV / 2 : kHeadDimV;
  static constexpr bool kIsCramped = kDkColumns + kDvColumns > 256;  // Registers hold one tile of floats beside them.

  // A step's dq is multiplied and added in pieces. They go round some slots, each of which has one consumer, one adder
  // and one buffer.
  static constexpr int kDqColumns = kIsCramped ? kSlabColumns : kDkColumns;
  static constexpr int kPiecesInTurn = kDkColumns / kDqColumns;  // Of one consumer.
  static constexpr int kSlots = kConsumers * kPiecesInTurn;
  static constexpr int kAdders = kIsCramped ? kPiecesInTurn : kConsumers;

  // As many as fit. The largest head has room for one tile of dout, with a ring of its own, and one of sums.
  static constexpr int kQueryStages = kHeadDim <= 64 ? 3 : 2;
  static constexpr int kDoutStages = kSharesKeys ? 1 : kQueryStages;
  static constexpr bool kHasDoutRing = kDoutStages < kQueryStages;
  static constexpr int kSumBuffers = kSharesKeys ? 1 : kConsumers;

  // What the registers allow.
  static constexpr bool kReadsLseEarly = kConsumers == 2 && !kGeneral;
  static constexpr bool kStartsDweightsEarly = !kGeneral && !kIsCramped;
  static constexpr bool kStartsDvEarly = kConsumers == 2 && !kIsCramped;

  // A sequence's last step is shorter if it has only this many queries. Vision models often have a few over.
  static constexpr int kFewQueries = kFlagsSteps || kHeadDim > 128 ? 0 : 16;

  static constexpr int kSlabs = kHeadDim / kSlabColumns;
  static constexpr int kSlabsV = kHeadDimV / kSlabColumns;
  static constexpr int kDqSlabs = kDqColumns / kSlabColumns;
  static constexpr int kQuerySlabBytes = kRows * kSlabRowBytes;
  static constexpr int kKeySlabBytes = kKeys * kSlabRowBytes;
  static constexpr int kSumSlabBytes = kRows * kSlabColumns * sizeof(float);
  static_assert(kDqColumns % kSlabColumns == 0 && kDvColumns % kSlabColumns == 0,
                "A consumer has whole slabs of each gradient.");
  static_assert(kRows == kSlabColumns, "A tile of score gradients is one slab.");
  static_assert(kAdders < 4, "Each adder is a warp of the producer's warpgroup.");
  static_assert(kHeadDim / kDqColumns <= kMostDqPieces);
  static_assert(!kSharesKeys || kHeadDim == kHeadDimV, "Consumers that share keys halve all gradients alike.");
  static_assert(!kIsCramped || !kGeneral, "Its weights must be the factors of their gradients.");
};

using tensor_core::uniform;
HARKEN_DEVICE Range uniform(Range range) { return {uniform(range.begin), uniform(range.end)}; }

// The first of a lane's two rows in a warpgroup's product.
HARKEN_DEVICE uint32_t lanes_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }

// Unless dq is chained, an item is neither the first nor the last in any step.
template <typename Config>
HARKEN_DEVICE SharedSteps chain_of(const Backward& backward, const BackwardItem& item) {
  if (Config::kListed || !backward.chains_dq) return {INT32_MAX, 0};
  const SharedSteps steps = shared_steps(item, backward.problem.window, backward.group.divisor(), Config::kRows);
  return {uniform(steps.earlier_end), uniform(steps.later_begin)};
}

template <typename Config>
struct BackwardShared {
  struct alignas(kSwizzleBytes) Inputs {
    char k[Config::kSlabs * Config::kKeySlabBytes];
    char v[Config::kSlabsV * Config::kKeySlabBytes];
    char q[Config::kQueryStages][Config::kSlabs * Config::kQuerySlabBytes];
    char dout[Config::kDoutStages][Config::kSlabsV * Config::kQuerySlabBytes];
  } inputs;
  char dscores[Config::kConsumers][Config::kKeySlabBytes];  // A row for each key. Consumer c multiplies buffer c by K.
  char sums[Config::kSumBuffers][Config::kDqSlabs * Config::kSumSlabBytes];  // A piece of dq, on its way.
  StepStats<Config> stats[Config::kQueryStages];
  BackwardItem items[2];

  Ring<2> item_ring;
  Ring<1> kv_rings[2];
  Ring<Config::kQueryStages> q_ring;  // Also guards the stats and steps, and dout unless that has its own.
  Ring<Config::kDoutStages> dout_ring;
  Ring<Config::kConsumers> dscores_ring;
  Barrier sums_free[Config::kSlots], sums_loaded[Config::kSlots], sums_full[Config::kSlots];
  FlaggedStep steps[Config::kQueryStages];

  HARKEN_DEVICE uint32_t sums_of(uint32_t slot) const { return shared_address(sums[slot % Config::kSumBuffers]); }
  HARKEN_DEVICE const char* keys(int operand) const { return operand == 0 ? inputs.k : inputs.v; }

  // By one thread.
  HARKEN_DEVICE void init_barriers() {
    item_ring.init(Config::kConsumerWarps + Config::kAdders);
    for (auto& ring : kv_rings) ring.init(Config::kConsumerWarps);
    q_ring.init(Config::kConsumerWarps, (Config::kHasDoutRing ? 1 : 2) + Barrier::kCopyArrivals);
    dout_ring.init(Config::kConsumerWarps);
    dscores_ring.init(4, Config::kSharesKeys ? 4 : Config::kConsumerWarps);
    for (auto& barrier : sums_full) barrier.init(4);
    for (auto& barrier : sums_free) barrier.init(1);
    for (auto& barrier : sums_loaded) barrier.init(1);
    fence_async_proxy();
  }

  // Calls `body` for each item, as a warp that reads them.
  template <typename Body>
  HARKEN_DEVICE void for_each_item(Body body) {
    for (Cursor<2> at;; at.advance()) {
      item_ring.wait_full(at);
      if (uniform(items[at.stage()].keys.empty())) return;
      body(items[at.stage()]);
      item_ring.release(at);
    }
  }
};

}  // namespace harken::tensor_core::hopper
