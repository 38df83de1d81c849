// The producer warp of Q. For each item it fills every consumer's next stage of q_rings, with the rows of all heads of
// the GQA group packed together: by TMA where the group divides 64, and otherwise by a gather.
#pragma once

#include "providers/hopper/forward/gather.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
HARKEN_DEVICE void load_query_tile(const Params& params, const typename Config::Item& item, uint32_t first_row,
                                   uint32_t to, uint64_t* list, Barrier& full) {
  const Source& source = params.q;
  const Sequence& sequence = item.sequence;
  const int32_t first_head = item.kv_head * static_cast<int32_t>(params.group.divisor());
  if (source.box_rows > 0) {
    const auto token = static_cast<int32_t>(params.group.quotient(first_row));
    full.skip_copies();
    full.arrive_expecting(source.slabs * Config::kQuerySlabBytes);
    if (const int slab = lane_index(); slab < source.slabs) {
      Box(source.map, source.box_rows, sequence.q_page, sequence.q_begin + token,
          smaller(sequence.q_len - token, source.box_rows), first_head)
          .load(slab * kSlabColumns, to + slab * Config::kQuerySlabBytes, full);
    }
  } else {
#pragma unroll 1
    for (int index = lane_index(); index < kConsumerRows; index += 32) {
      const uint32_t token = params.group.quotient(first_row + index);
      const uint32_t head = first_head + params.group.remainder(first_row + index);
      list[list_index(index)] =
          token < static_cast<uint32_t>(sequence.q_len)
              ? row_address(source.rows, sequence.q_page, sequence.q_begin + token, head, is_bytewise<Config>(source))
              : 0;
    }
    gather_rows<Config, kConsumerRows, Config::kQuerySlabs>(source, list, to);
    full.arrive_after_copies();
  }
}

template <typename Config>
HARKEN_DEVICE void produce_queries(const Params& params, Shared<Config>& shared) {
  zero_unloaded_slabs(params.q, Config::kQuerySlabs, shared.q, sizeof shared.q);
  Cursor<Config::kQueryStages> at;
  for (Cursor<Config::kItemStages> item_at;; item_at.advance(), at.advance()) {
    shared.item_ring.wait_full(item_at);
    const auto& item = shared.items[item_at.stage()];
    if (uniform(item.tiles.empty())) return;
#pragma unroll 1
    for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
      auto& ring = shared.q_rings[consumer];
      ring.wait_empty(at);
      if (uniform(item.spans[consumer].tiles.empty())) {
        ring.full[at.stage()].skip_copies();
        ring.full[at.stage()].arrive();
      } else {
        load_query_tile<Config>(params, item, item.first_row + consumer * kConsumerRows,
                                shared_address(shared.q[at.stage()][consumer]), shared.q_list, ring.full[at.stage()]);
      }
    }
    shared.item_ring.release(item_at);
  }
}

}  // namespace harken::tensor_core::hopper
