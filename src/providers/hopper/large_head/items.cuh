// How the scheduler's warp completes an item. With key_indices the scheduler has numbered only queries, so here each
// gets its own sequence and list.
#pragma once

#include "providers/hopper/large_head/block.cuh"

namespace harken::tensor_core::hopper::large_head {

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

// By a warp. False for a row of padding, which is no item.
HARKEN_DEVICE bool complete_item(const Params& params, Item& item) {
  const Problem& problem = params.problem;
  __syncwarp();
  if (!problem.indexed()) {
    if (lane_index() == 0) {
      item.keys = item.sequence.keys_in_use(problem.window);
      item.pool_head = item.kv_head;
    }
    return true;
  }

  if (problem.sequences == 0) return false;
  const int32_t number = uniform(item.sequence.index), row = number % problem.q.rows;
  int32_t index = number / problem.q.rows;
  if (problem.packed()) {
    index = sequence_at(problem.cu_seqlens_q, problem.sequences, row);
    if (uniform(problem.cu_seqlens_q.at(index + 1U) <= row || problem.cu_seqlens_q.at(index) > row))
      index = search_all_sequences(problem, row);
  }
  const Sequence own = resolve_sequence(problem, index);
  if (!uniform(has_row(own, row))) return false;
  if (lane_index() == 0) {
    const KeyIndices& indices = problem.key_indices;
    const int32_t head = item.kv_head * static_cast<int32_t>(params.halves[0].group.divisor());
    const int64_t first = indices.lists.offset(own.q_page, row, head / indices.heads_of_a_list);
    item.list = {static_cast<const int32_t*>(indices.lists.data) + first * (indices.wide ? 2 : 1), 0,
                 indices.lists.column_stride, true, indices.wide};
    item.position = own.position(row - own.q_begin);
    item.keys = problem.window.visible(item.position, own.k_len);
    item.pool_head = head / problem.group_size();
    item.sequence = {own.index, own.q_page, row, 1, own.k_page, own.k_begin, indices.places()};
  }
  return true;
}

}  // namespace harken::tensor_core::hopper::large_head
