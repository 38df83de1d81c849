// A work item, as one warp writes it into shared memory for the rest of its block.
#pragma once

#include "gpu/tensor_core/launch.hpp"
#include "gpu/tensor_core/schedule/tile_scheduler.cuh"

namespace harken::tensor_core {

// Where a query is in q.
struct QueryRow {
  uint32_t page, row;
};

// One chunk of a tile of rows. In writing it, lane b works for subtile b, and the last lane for the whole.
//
// A weight of zero does not cancel a NaN in V, so every kernel that can serve a call must walk the same tiles for a
// row. A subtile therefore walks those of the kRowsOfWalk rows around it: the most that any of those kernels takes at
// once.
template <int kSubtiles, int kTileKeys, int kRowsOfSubtile = kSubtileRows, int kRowsOfWalk = kRowsOfSubtile>
struct Item {
  static_assert(kSubtiles < 31, "The last lane is not a subtile's.");

  static constexpr bool kListsSteps = false;  // See MaskedItem.

  Sequence sequence;
  Range tiles;  // Empty when no work is left.
  int32_t kv_head;
  uint32_t first_row;
  Span spans[kSubtiles];    // Each within `tiles`; empty for a subtile that has no rows or keys here.
  Range chunks[kSubtiles];  // All that each subtile's rows see. The rest matters only for two or more.
  int32_t chunk;
  Split split;

  HARKEN_DEVICE int32_t head_of_keys() const { return kv_head; }
  HARKEN_DEVICE QueryRow query_row(uint32_t token) const {
    return {static_cast<uint32_t>(sequence.q_page), sequence.q_begin + token};
  }
  static HARKEN_DEVICE int32_t first_key(int32_t tile) { return tile * kTileKeys; }
  static HARKEN_DEVICE bool is_unmasked(const Range& unmasked, int32_t tile) { return unmasked.contains(tile); }

  struct Written {
    int32_t tiles;  // None, or fewer, if only other rows of a split sequence see the chunk.
    bool another_follows;
  };

  // Returns its number of tiles.
  HARKEN_DEVICE int32_t write_of_even_batch(const Launch& launch, uint32_t number) {
    const EvenBatch& even = launch.even_batch;
    const Place place = place_item(number, even.units, even.row_tiles, even.tail_units);
    return write_dense(launch, even.heads.quotient(place.unit), even.heads.remainder(place.unit), place.row_tile);
  }

  HARKEN_DEVICE int32_t write_dense(const Launch& launch, uint32_t index, uint32_t head, uint32_t row_tile) {
    const Sequence dense = dense_sequence(launch.problem, index);
    return write(dense, head, row_tile, lanes_span(launch, dense, row_tile), {0, 1});
  }

  HARKEN_DEVICE Written write_chunk(const Launch& launch, const SequencePlan& plan, const Assignment& assignment,
                                    int32_t chunks_before) {
    return write_chunk(plan, assignment, chunks_before, lanes_span(launch, plan.sequence, assignment.row_tile));
  }

 protected:
  HARKEN_DEVICE Written write_chunk(const SequencePlan& plan, const Assignment& assignment, int32_t chunks_before,
                                    Span span) {
    Range seen = {0, 1};
    bool another_follows = false;
    if (uniform(plan.split.chunks.size()) > 1) {
      seen = plan.chunks.covering(span.tiles);
      // The last chunks of a split unit go first, as they may be the widest.
      const bool is_split = plan.split.is_split();
      const int32_t own = of_whole(is_split ? plan.split.chunks.end - 1 - static_cast<int32_t>(assignment.chunks_after)
                                            : seen.begin + chunks_before);
      another_follows = of_whole(!is_split && own + 1 < seen.end);
      span.tiles = plan.chunks.cut(span.tiles, own);
      if (lane_index() == 31) {
        chunk = own;
        split = plan.split;
      }
    }
    return {write(plan.sequence, assignment.kv_head, assignment.row_tile, span, seen), another_follows};
  }

  static HARKEN_DEVICE int32_t of_whole(int32_t value) { return __shfl_sync(kAllLanes, value, 31); }

  static HARKEN_DEVICE Span lanes_span(const Launch& launch, const Sequence& sequence, uint32_t row_tile) {
    const int lane = lane_index();
    const bool whole = lane >= kSubtiles;
    const auto span_of = [&](uint32_t first_row, uint32_t rows) {
      return span_of_rows(sequence, launch.problem.window, launch.group, first_row, rows, kTileKeys);
    };
    const uint32_t first_row = (row_tile * kSubtiles + (whole ? 0 : lane)) * kRowsOfSubtile;
    Span span = span_of(first_row, whole ? kSubtiles * kRowsOfSubtile : kRowsOfSubtile);
    if constexpr (kRowsOfWalk > kRowsOfSubtile) {
      static_assert(kRowsOfWalk % (kSubtiles * kRowsOfSubtile) == 0);
      if (!span.tiles.empty()) span.tiles = span_of(first_row / kRowsOfWalk * kRowsOfWalk, kRowsOfWalk).tiles;
    }
    return span;
  }

  HARKEN_DEVICE int32_t write(const Sequence& own, uint32_t head, uint32_t row_tile, const Span& span, Range seen) {
    const int lane = lane_index();
    if (lane < kSubtiles) {
      spans[lane] = span;
      chunks[lane] = seen;
    }
    if (lane == 31) {
      sequence = own;
      tiles = span.tiles;
      kv_head = static_cast<int32_t>(head);
      first_row = row_tile * kSubtiles * kRowsOfSubtile;
    }
    return of_whole(span.tiles.size());
  }
};

}  // namespace harken::tensor_core
