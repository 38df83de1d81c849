// What a forward kernel does about sequences whose lengths or pages are bad: it overwrites their rows with NaN.
#pragma once

#include "core/key_list.hpp"
#include "gpu/ops/fill_rows.cuh"
#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/mask/sight.cuh"

namespace harken::tensor_core {

// A warp among those that fill rows. There are under 2^32 rows: see kMaxQueryRows.
struct Warp {
  static constexpr int kLanes = 32;
  using Index = uint32_t;
  static HARKEN_DEVICE int lane() { return lane_index(); }

  int64_t number;
  int64_t count;
};

// By the same `warps` warps of every block.
HARKEN_DEVICE void zero_padding(const Problem& problem, uint32_t warp, uint32_t warps) {
  if (problem.packed()) gpu::zero_padding<uint16_t>(problem, Warp{blockIdx.x * warps + warp, gridDim.x * warps});
}

// By one thread of each block, after the block's writes. True in one of the blocks with bad news, once all others are
// done. The count wraps to zero by itself.
HARKEN_DEVICE bool sign_off(Control& control, bool bad_news) {
  const bool reports = bad_news && atomicExch(&control.has_reporter, 1) == 0;
  if (reports) {
    while (load_acquire(&control.blocks_done) != gridDim.x - 1) __nanosleep(1000);
    control.has_reporter = 0;
  }
  count_release(&control.blocks_done, gridDim.x);
  return reports;
}

HARKEN_DEVICE bool has_bad_page(const Problem& problem, int32_t sequence, int32_t column) {
  return resolve_page(problem.k_table, problem.k, sequence, column) == kBadPage ||
         resolve_page(problem.v_table, problem.v, sequence, column) == kBadPage;
}

// The lanes of a warp share the search.
HARKEN_DEVICE bool lists_a_bad_page(const Problem& problem, const Sequence& sequence) {
  bool bad = false;
#pragma unroll 1
  for (int32_t query = 0; query < sequence.q_len; ++query) {
#pragma unroll 1
    for (int32_t head = 0; head < problem.q.heads; head += problem.key_indices.heads_of_a_list) {
      const KeyList list(problem, sequence, query, head);
#pragma unroll 1
      for (int64_t place = lane_index(); place < list.places() && !bad; place += 32) {
        const int32_t key = list.key(static_cast<int32_t>(place));
        bad = key != kNoKey && has_bad_page(problem, sequence.index, key / problem.k.rows);
      }
    }
  }
  return bad;
}

// Run after every other write, so that a sound call pays for no search through its tables.
template <bool kMayHaveMasks>
HARKEN_DEVICE void poison_bad_sequences(const Problem& problem, Warp warp) {
  constexpr uint16_t kNanInBothTypes = 0x7fff;
#pragma unroll 1
  for (int64_t index = warp.number; index < problem.sequences; index += warp.count) {
    const Sequence sequence = resolve_sequence(problem, static_cast<int32_t>(index));
    bool bad = sequence.fault != Fault::kNone;
    const bool has_lists = kMayHaveMasks && problem.indexed();
    if (has_lists && problem.paged()) bad |= lists_a_bad_page(problem, sequence);
    Range columns;
    if (problem.paged() && !has_lists) {
      columns = kMayHaveMasks ? columns_holding(problem, sight_of(problem, sequence, {0, sequence.q_len}).any)
                              : columns_in_use(problem, sequence);
    }
#pragma unroll 1
    for (int64_t column = int64_t{columns.begin} + lane_index(); column < columns.end; column += 32) {
      bad |= has_bad_page(problem, sequence.index, static_cast<int32_t>(column));
    }
    if (__any_sync(kAllLanes, bad)) {
      gpu::fill_rows(problem, sequence.q_page, rows_to_poison(problem, sequence), kNanInBothTypes, __builtin_nanf(""),
                     Warp{0, 1});
    }
  }
}

// By the warps of each block that write rows, at their end. A block that met a bad length or page must overwrite rows
// that other blocks write. So every block signs off, which costs a sound call no round trip, and the first with such
// news waits for the rest. They wait for nobody.
template <bool kMayHaveMasks>
HARKEN_DEVICE void report_bad_sequences(const Problem& problem, Control& control, bool bad_length, const bool& bad_page,
                                        int barrier, Warp warp) {
  if (!bad_length && !problem.paged()) return;
  const int threads = 32 * static_cast<int>(warp.count);
  named_barrier_wait(barrier, threads);
  const bool reports = warp.number == 0 && lane_index() == 0 && sign_off(control, bad_length || bad_page);
  if (named_barrier_any(barrier, threads, reports)) poison_bad_sequences<kMayHaveMasks>(problem, warp);
}

}  // namespace harken::tensor_core
