// A work item of a kernel for large heads, and how the scheduler's warp completes it. With key_indices the scheduler
// has numbered only queries, so here each gets its own sequence and list.
#pragma once

#include "gpu/tensor_core/gather.cuh"
#include "gpu/tensor_core/large_head/launch.hpp"
#include "gpu/tensor_core/mask/sight.cuh"
#include "gpu/tensor_core/schedule/item.cuh"

namespace harken::tensor_core {

template <int kTileKeys, int kRows = kSubtileRows, int kRowsOfWalk = kRows>
struct LargeHeadItem : Item<1, kTileKeys, kRows, kRowsOfWalk> {
  Range keys;  // Those that may be read.
  int32_t pool_head;
  int32_t position;  // Of the query that has the list.
  const void* list;
  int32_t query, k_len;  // In the sequence that it really belongs to.

  HARKEN_DEVICE int32_t head_of_keys() const { return pool_head; }
};

// Null for a spare row.
template <typename Item>
HARKEN_DEVICE uint64_t query_address(const Rows& q, const Divider& group, const Item& item, uint32_t row) {
  const uint32_t token = group.quotient(item.first_row + row);
  const uint32_t head = item.kv_head * group.divisor() + group.remainder(item.first_row + row);
  const bool live = token < static_cast<uint32_t>(item.sequence.q_len);
  const QueryRow query = item.query_row(token);
  return live ? row_address(q, query.page, query.row, head) : 0;
}

HARKEN_DEVICE bool has_row(const Sequence& sequence, int32_t row) {
  return static_cast<uint32_t>(row - sequence.q_begin) < static_cast<uint32_t>(sequence.q_len);
}

// By a warp. For starts that step back, where a binary search can miss. It gives any sequence for a row of padding.
HARKEN_DEVICE int32_t search_all_sequences(const Problem& problem, int32_t row) {
  int32_t found = 0;
#pragma unroll 1
  for (int32_t index = lane_index(); index < problem.sequences; index += 32) {
    if (problem.cu_seqlens_q.at(index) <= row && row < problem.cu_seqlens_q.at(index + 1U)) found = index;
  }
  return __reduce_max_sync(kAllLanes, found);
}

// By a warp. A chunk outside its rows' ranges keeps one tile, as every chunk must leave a partial.
template <typename Config>
HARKEN_DEVICE void cut_to_ranges(const Launch& launch, typename Config::Item& item) {
  const Range queries = queries_of_rows(item.sequence, launch.group, item.first_row, Config::kRows);
  const Sight sight = sight_of(launch.problem, item.sequence, {uniform(queries.begin), uniform(queries.end)});
  if (lane_index() == 0) {
    const Range seen = intersection(item.tiles, tiles_holding(sight.any, Config::kKeys));
    item.keys = sight.any;
    item.tiles = seen.empty() ? Range{item.tiles.begin, item.tiles.begin + 1} : seen;
    item.spans[0] = {item.tiles, {divide_up(sight.all.begin, Config::kKeys), sight.all.end / Config::kKeys}};
  }
  __syncwarp();
}

// By a warp, for the query that the scheduler has given this number. Any sequence for a row of padding.
HARKEN_DEVICE Sequence sequence_of_query(const Problem& problem, int32_t number) {
  int32_t index = number / problem.q.rows;
  if (problem.packed()) {
    index = sequence_at(problem.cu_seqlens_q, problem.sequences, number);
    if (uniform(problem.cu_seqlens_q.at(index + 1U) <= number || problem.cu_seqlens_q.at(index) > number))
      index = search_all_sequences(problem, number);
  }
  return resolve_sequence(problem, index);
}

// By a warp.
template <typename Config>
HARKEN_DEVICE void complete_without_list(const LargeHeadLaunch& params, typename Config::Item& item) {
  __syncwarp();
  if (lane_index() == 0) {
    item.keys = item.sequence.keys_in_use(params.problem.window);
    item.pool_head = item.kv_head;
  }
  if (Config::kHasRanges && params.problem.key_ranges.given) cut_to_ranges<Config>(params.halves[0], item);
}

// By a warp, given the sequence_of_query. False for a row of padding, which is no item.
template <typename Config>
HARKEN_DEVICE bool complete_with_list(const LargeHeadLaunch& params, typename Config::Item& item, const Sequence& own) {
  const Problem& problem = params.problem;
  __syncwarp();
  const int32_t row = uniform(item.sequence.index) % problem.q.rows;
  if (!uniform(has_row(own, row))) return false;
  if (lane_index() == 0) {
    const KeyIndices& indices = problem.key_indices;
    const int32_t head = item.kv_head * static_cast<int32_t>(params.halves[0].group.divisor());
    const int32_t list_row = Config::kHasRanges ? row / problem.index_block.queries : row;
    const int64_t first = indices.lists.offset(own.q_page, list_row, head / indices.heads_of_a_list);
    item.list = static_cast<const int32_t*>(indices.lists.data) + first * (indices.wide ? 2 : 1);
    item.query = row - own.q_begin;
    item.k_len = own.k_len;
    item.position = own.position(item.query);
    item.keys =
        Config::kHasRanges ? visible_keys(problem, own, item.query) : problem.window.visible(item.position, own.k_len);
    item.pool_head = head / problem.group_size();
    item.sequence = {own.index, own.q_page, row, 1, own.k_page, own.k_begin, problem.listed_keys()};
  }
  return true;
}

// Whichever of the two the call needs.
template <typename Config>
HARKEN_DEVICE bool complete_item(const LargeHeadLaunch& params, typename Config::Item& item) {
  if (!params.problem.indexed()) return complete_without_list<Config>(params, item), true;
  if (params.problem.sequences == 0) return false;
  __syncwarp();
  return complete_with_list<Config>(params, item, sequence_of_query(params.problem, uniform(item.sequence.index)));
}

// By `threads` threads, in whole warps. With key_indices the scheduler has not read the lengths.
HARKEN_DEVICE void check_lengths(const LargeHeadLaunch& params, uint32_t thread, uint32_t threads) {
#pragma unroll 1
  for (int64_t index = thread; index < params.problem.sequences; index += threads) {
    if (resolve_sequence(params.problem, static_cast<int32_t>(index)).fault != Fault::kNone)
      params.halves[0].control->saw_bad_sequence = 1;
  }
  __syncwarp();
}

}  // namespace harken::tensor_core
