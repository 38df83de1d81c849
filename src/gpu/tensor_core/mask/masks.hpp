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

// A mask that the whole batch shares stays in L2 if the sequences go by for one head after another. A small one stays
// there anyway, and memory gives a token's heads faster together.
inline bool suits_order_by_heads(const AttnMask& mask) {
  constexpr int64_t kMostSmallBytes = 16 << 20;
  const Rows& values = mask.values;
  if (!mask.given() || values.page_stride != 0 || values.head_stride == 0 || values.row_stride == 0) return false;
  return int64_t{values.heads} * values.rows > kMostSmallBytes / dtype_bytes(mask.dtype) / larger(values.columns, 1);
}

struct Masks {
  struct Unit {
    uint32_t sequence, kv_head;
  };

  Masks(const Problem& problem, const MaskCells& cells, int tile_keys, int units_of_a_group = 1)
      : cells(cells), goes_by_heads(suits_order_by_heads(problem.attn_mask)) {
    if (goes_by_heads) sequences = Divider(larger(problem.sequences, 1));
    if (units_of_a_group > 1) units_of_a_kv_head = Divider(units_of_a_group);
    if (!problem.indexed()) return;
    block_queries = Divider(problem.index_block.queries);
    block_tiles = Divider(divide_up(problem.index_block.keys, tile_keys));
    units_of_a_kv_head = Divider(tensor_core::units_of_a_kv_head(problem));
  }

  template <bool kMayHaveTensor>
  HARKEN_HOST_DEVICE Unit unit_at(const EvenBatch& even, uint32_t number) const {
    const bool by_heads = kMayHaveTensor && goes_by_heads;
    const Divider& fastest = by_heads ? sequences : even.heads;
    const uint32_t slow = fastest.quotient(number), fast = fastest.remainder(number);
    return {by_heads ? fast : slow, by_heads ? slow : fast};
  }

  MaskCells cells;
  bool goes_by_heads;  // The order of an even batch's units.
  Divider sequences, block_queries, block_tiles, units_of_a_kv_head;
};

}  // namespace harken::tensor_core
