// A BatchSummary for a batch that is expected to decode, with a thread for each sequence. It sorts the sequences, and
// puts them all in one class of the decode queue. kTotalsBarrier guards `totals_`, kKeysBarrier `keys_`, and the
// caller's __syncthreads `sequences_`.
#pragma once

#include "gpu/tensor_core/prefixes/follow.cuh"
#include "gpu/tensor_core/prefixes/page_probe.hpp"
#include "gpu/tensor_core/split_kv/chunks.hpp"

namespace harken::tensor_core {

template <int kTileRows, int kTileKeys, uint32_t kMostChunkKeys>
class SortedBatchSummary {
 public:
  static constexpr bool kSorted = true;
  static constexpr int kWarps = kKeptSequences / 32;
  static_assert(kKeptSequences % 32 == 0, "Named barriers count whole warps.");

  // By every thread of the block, before a barrier. The other functions are for whole warps, after it.
  HARKEN_DEVICE void read_lengths(const Problem& problem, const Divider& group, const PageProbe& probe,
                                  LaunchShare share) {
    // A warp without sequences holds nobody up, and is free for other work.
    if (uniform(threadIdx.x) >= static_cast<uint32_t>(problem.sequences)) {
      if (lane_index() == 0) totals_[threadIdx.x / 32] = {};
      named_barrier_arrive(kTotalsBarrier, kKeptSequences);
      named_barrier_arrive(kKeysBarrier, kKeptSequences);
      return;
    }
    const bool exists = threadIdx.x < static_cast<uint32_t>(problem.sequences);
    uint32_t page = threadIdx.x;
    load_if(exists && probe.first != nullptr, probe.first + threadIdx.x * probe.stride, page);
    const Sequence sequence =
        exists ? share.of(resolve_after_plan(problem, static_cast<int32_t>(threadIdx.x)), group.divisor()) : Sequence{};
    const Load load = load_of(problem, sequence, group.divisor(), kTileRows, kTileKeys);
    const uint32_t chunk_cost = chunks_of(problem, sequence, group.divisor(), kTileKeys, kMostChunkKeys).first_tile(1);
    const uint32_t warps_cost = __reduce_add_sync(kAllLanes, load.units * load.cost);
    const bool is_prefill = sequence.q_len * group.divisor() > kTileRows;
    const bool shares = page == __shfl_xor_sync(kAllLanes, page, 1) && sequence.k_len > PageProbe::kKey;
    const uint32_t warps_signs =
        __reduce_or_sync(kAllLanes, (sequence.fault != Fault::kNone ? kBadLength : 0) | (is_prefill ? kPrefill : 0) |
                                        (shares ? kSharedPage : 0) | (sequence.q_len > 0 ? kQueries : 0));
    if (lane_index() == 0) totals_[threadIdx.x / 32] = {warps_cost, warps_signs};
    named_barrier_wait(kTotalsBarrier, kKeptSequences);

    const bool splits = is_too_long(load.cost, cost(kDecodeQueue), gridDim.x);
    const uint32_t item_cost = splits ? smaller(chunk_cost, load.cost) : load.cost;
    // Sequences with the same pages must run together, to find them in L2.
    const uint32_t key = saw_shared_page() ? order_key(cost_class(item_cost), page % 4093, threadIdx.x)
                                           : order_key(item_cost, load.cost, threadIdx.x);
    keys_[threadIdx.x] = exists ? key : 0;
    named_barrier_wait(kKeysBarrier, kKeptSequences);
    if (exists) sequences_[count_larger(key, problem.sequences)] = sequence;
  }

  HARKEN_DEVICE uint32_t classes(int /*queue*/) const {
    return __any_sync(kAllLanes, lanes_totals().signs & kQueries) ? 1 : 0;
  }
  HARKEN_DEVICE uint32_t cost(int /*queue*/) const { return __reduce_add_sync(kAllLanes, lanes_totals().cost); }
  HARKEN_DEVICE bool saw_bad_length() const { return __any_sync(kAllLanes, lanes_totals().signs & kBadLength); }
  HARKEN_DEVICE bool saw_only_sound_decodes() const {
    return !__any_sync(kAllLanes, lanes_totals().signs & (kBadLength | kPrefill));
  }
  HARKEN_DEVICE bool saw_shared_page() const { return __any_sync(kAllLanes, lanes_totals().signs & kSharedPage); }
  HARKEN_DEVICE Sequence sequence(const Problem& /*problem*/, uint32_t place) const { return sequences_[place]; }

 private:
  static constexpr int kTotalsBarrier = 14, kKeysBarrier = 15;  // The last two names, clear of a kernel's own.
  static constexpr uint32_t kBadLength = 1, kPrefill = 2, kSharedPage = 4, kQueries = 8;

  struct alignas(8) Totals {
    uint32_t cost;
    uint32_t signs;
  };

  HARKEN_DEVICE Totals lanes_totals() const { return lane_index() < kWarps ? totals_[lane_index()] : Totals{}; }

  HARKEN_DEVICE uint32_t count_larger(uint32_t key, int32_t sequences) const {
    uint32_t count = 0;
#pragma unroll 1
    for (int32_t first = 0; first < sequences; first += 16) {
#pragma unroll
      for (int i = 0; i < 16; i += 4) {
        const uint4 four = *reinterpret_cast<const uint4*>(keys_ + first + i);
        count += (four.x > key) + (four.y > key) + (four.z > key) + (four.w > key);
      }
    }
    return count;
  }

  alignas(16) Sequence sequences_[kKeptSequences];
  alignas(16) uint32_t keys_[kKeptSequences];
  Totals totals_[kWarps];
};

}  // namespace harken::tensor_core
