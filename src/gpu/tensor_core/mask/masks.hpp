// What the host works out for a forward kernel that lists its steps: see masked_item.cuh.
#pragma once

#include "gpu/tensor_core/mask/cells.hpp"
#include "gpu/tensor_core/schedule/work.hpp"

namespace harken::tensor_core {

// Whether key_indices has blocks large enough for the ordinary forward kernel. The kernel for large heads takes other
// lists, query by query. That gives other bits, so the choice depends on the options alone.
inline bool has_large_blocks(const Problem& problem) {
  constexpr int32_t kLeastSize = 16;
  return smaller(problem.index_block.queries, problem.index_block.keys) >= kLeastSize &&
         problem.invariance != HARKEN_INVARIANCE_TOKEN;
}

// A unit's rows share their steps, so query heads that have lists of their own are not packed.
inline int32_t units_of_a_kv_head(const Problem& problem) {
  return has_large_blocks(problem) && problem.key_indices.heads_of_a_list == 1 ? problem.group_size() : 1;
}

struct Masks {
  Masks(const Problem& problem, const MaskCells& cells, int tile_keys, int units_of_a_group = 1)
      : cells(cells),
        goes_by_heads(problem.attn_mask.values.page_stride == 0 && problem.attn_mask.values.head_stride != 0) {
    if (goes_by_heads) sequences = Divider(larger(problem.sequences, 1));
    if (units_of_a_group > 1) units_of_a_kv_head = Divider(units_of_a_group);
    if (!problem.indexed()) return;
    block_queries = Divider(problem.index_block.queries);
    block_tiles = Divider(divide_up(problem.index_block.keys, tile_keys));
    units_of_a_kv_head = Divider(tensor_core::units_of_a_kv_head(problem));
  }

  MaskCells cells;
  bool goes_by_heads;  // The order of an even batch's units.
  Divider sequences, block_queries, block_tiles, units_of_a_kv_head;
};

}  // namespace harken::tensor_core
