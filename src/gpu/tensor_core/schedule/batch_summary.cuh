// What the tile scheduler must know of a batch: its sequences, and the cost of each queue. Every block reads the
// lengths, with all its threads, and so every block knows the same. A __syncthreads guards the result.
#pragma once

#include "gpu/tensor_core/prefixes/follow.cuh"
#include "gpu/tensor_core/split_kv/chunks.hpp"

namespace harken::tensor_core {

// Kept in shared memory. kKeepsAll promises a batch of at most kKept.
template <int kTileRows, int kTileKeys, int kWarps, bool kKeepsAll, int32_t kKept = kKeptSequences>
class BatchSummary {
 public:
  static_assert(kKept % 32 == 0);
  static constexpr bool kSorted = false;

  // By every thread of the block, before a barrier. The other functions are for whole warps, after it. A `share` is
  // for batches of at most kKeptSequences.
  HARKEN_DEVICE void read_lengths(const Problem& problem, const Divider& group, LaunchShare share = {}) {
    Totals totals{};
#pragma unroll 1
    for (uint32_t index = threadIdx.x; index < static_cast<uint32_t>(problem.sequences); index += kWarps * 32) {
      const Sequence sequence = share.of(resolve_after_plan(problem, static_cast<int32_t>(index)), group.divisor());
      if (index < kKept) sequences_[index] = sequence;
      const Load load = load_of(problem, sequence, group.divisor(), kTileRows, kTileKeys);
#pragma unroll
      for (int queue = 0; queue < kQueues; ++queue) {
        if (load.queue != queue || load.units == 0) continue;
        totals.classes[queue] |= 1U << cost_class(load.cost);
        totals.cost[queue] += load.units * load.cost;
      }
      totals.bad_length |= sequence.fault != Fault::kNone;
    }
#pragma unroll
    for (int queue = 0; queue < kQueues; ++queue) {
      totals.classes[queue] = __reduce_or_sync(kAllLanes, totals.classes[queue]);
      totals.cost[queue] = __reduce_add_sync(kAllLanes, totals.cost[queue]);
    }
    totals.bad_length = __any_sync(kAllLanes, totals.bad_length);
    if (lane_index() == 0) totals_[threadIdx.x / 32] = totals;
  }

  // Bit c: some sequence with queries is of cost class c.
  HARKEN_DEVICE uint32_t classes(int queue) const {
    return __reduce_or_sync(kAllLanes, lane_index() < kWarps ? totals_[lane_index()].classes[queue] : 0);
  }

  HARKEN_DEVICE uint32_t cost(int queue) const {
    return __reduce_add_sync(kAllLanes, lane_index() < kWarps ? totals_[lane_index()].cost[queue] : 0);
  }

  HARKEN_DEVICE bool saw_bad_length() const {
    return __any_sync(kAllLanes, lane_index() < kWarps && totals_[lane_index()].bad_length);
  }

  // The lanes ask for sequences of one group of 32.
  HARKEN_DEVICE Sequence sequence(const Problem& problem, uint32_t index) const {
    return kKeepsAll || uniform(index) < kKept ? sequences_[index]
                                               : resolve_sequence(problem, static_cast<int32_t>(index));
  }

 private:
  struct Totals {
    uint32_t classes[kQueues];
    uint32_t cost[kQueues];
    bool bad_length;
  };

  alignas(16) Sequence sequences_[kKept];
  Totals totals_[kWarps];
};

}  // namespace harken::tensor_core
