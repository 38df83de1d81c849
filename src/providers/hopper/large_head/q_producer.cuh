// The producer warp of Q. During its first item it also zeroes its share of the padding, and checks some lengths.
#pragma once

#include "gpu/tensor_core/large_head/combine.cuh"
#include "providers/hopper/large_head/copy_rows.cuh"

namespace harken::tensor_core::hopper::large_head {

// Into L2, for an aligned row of 16-bit elements, which may be null.
HARKEN_DEVICE void prefetch_row(const Rows& rows, uint64_t row) {
#pragma unroll 1
  for (int column = 0; column < rows.columns; column += kSlabColumns) {
    if (row != 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column * sizeof(uint16_t)));
  }
}

template <typename Config>
HARKEN_DEVICE void load_queries(const Params& params, Shared<Config>& shared, const typename Config::Item& item,
                                Cursor<1> at, bool is_first) {
  const auto for_each_row = [&](const Rows& q, auto action) {
#pragma unroll 1
    for (int first = keeps_queries<Config>(params, item) ? Config::kRows : 0; first < Config::kRows; first += 32)
      action(q, query_address(q, params.halves[0].group, item, first + lane_index()), first);
  };
  // There is one buffer, so the time between two items is short only if Q comes from L2.
  const auto prefetch = [](const Rows& q, uint64_t row, int /*first*/) { prefetch_row(q, row); };
  if (reads_aligned<Config>(params)) {
    if (Config::kHasTail) for_each_row(params.q_tail, prefetch);
    if (!is_first) for_each_row(params.q, prefetch);
  }
  shared.q_ring.wait_empty(at);
  for_each_row(params.q, [&](const Rows& q, uint64_t row, int first) {
    RowCopier<Config::kSlabs>(row).copy(q, reads_aligned<Config>(params),
                                        shared_address(shared.q) + first * kSlabRowBytes);
  });
  shared.q_ring.full[0].arrive_after_copies();
}

template <typename Config>
HARKEN_DEVICE void produce_queries(const Params& params, Shared<Config>& shared) {
  Cursor<1> at;
  bool is_first = true;
#pragma unroll 1
  for (Cursor<Config::kItemStages> item_at;; item_at.advance(), at.advance(), is_first = false) {
    shared.item_ring.wait_full(item_at);
    const typename Config::Item& item = shared.items[item_at.stage()];
    const bool exists = uniform(!item.tiles.empty());
    if (exists) {
      load_queries(params, shared, item, at, is_first);
      if constexpr (!Config::kRunsJobs) list_if_split<Config>(params, item);
      shared.item_ring.release(item_at);
    }
    const bool tidies = is_first && !Config::kRunsJobs;
    if (tidies) zero_padding(params.problem, 0, 1);
    if (tidies && params.problem.ragged()) check_lengths(params, blockIdx.x * 32 + lane_index(), gridDim.x * 32);
    if (!exists) return wait_for_copies();
  }
}

}  // namespace harken::tensor_core::hopper::large_head
