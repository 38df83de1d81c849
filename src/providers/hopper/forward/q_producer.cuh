// The producer warp of Q. For each item it fills every consumer's next stage of q_rings, with the rows of all heads of
// the GQA group packed together: by TMA where the group divides 64, and otherwise by a gather.
#pragma once

#include "providers/hopper/forward/gather.cuh"
#include "providers/hopper/forward/transpose.cuh"

namespace harken::tensor_core::hopper {

template <typename Config>
HARKEN_DEVICE void load_query_tile(const Params& params, const typename Config::Item& item, uint32_t first_row,
                                   uint32_t to, uint64_t* list, Barrier& full) {
  const Source& source = params.q;
  const Sequence& sequence = item.sequence;
  const int32_t first_head = item.kv_head * static_cast<int32_t>(params.group.divisor());
  if (!Config::kRunsJobs && source.box_rows > 0) {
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
      const QueryRow query = item.query_row(token);
      list[list_index(index)] = token < static_cast<uint32_t>(sequence.q_len)
                                    ? row_address(source.rows, query.page, query.row, head, is_bytewise<Config>(source))
                                    : 0;
    }
    gather_rows<Config, kConsumerRows, Config::kQuerySlabs>(source, list, to);
    full.arrive_after_copies();
  }
}

template <typename Config>
class QueryProducer {
 public:
  HARKEN_DEVICE QueryProducer(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {
    zero_unloaded_slabs(params.q, Config::kQuerySlabs, shared.q, sizeof shared.q);
  }

  HARKEN_DEVICE void load(const typename Config::Item& item) {
#pragma unroll 1
    for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
      auto& ring = shared_.q_rings[consumer];
      ring.wait_empty(at_);
      if (uniform(item.spans[consumer].tiles.empty())) {
        ring.full[at_.stage()].skip_copies();
        ring.full[at_.stage()].arrive();
      } else {
        load_query_tile<Config>(params_, item, item.first_row + consumer * kConsumerRows,
                                shared_address(shared_.q[at_.stage()][consumer]), shared_.q_list,
                                ring.full[at_.stage()]);
      }
    }
    at_.advance();
  }

  HARKEN_DEVICE void run() {
    ValueTransposer<Config> transposer(shared_);
    for (Cursor<Config::kItemStages> item_at;; item_at.advance()) {
      shared_.item_ring.wait_full(item_at);
      const auto& item = shared_.items[item_at.stage()];
      if (uniform(item.tiles.empty())) return;
      load(item);
      int32_t tiles = Config::kFp8Products ? uniform(item.tiles.size()) : 0;
      shared_.item_ring.release(item_at);
#pragma unroll 1
      for (; tiles > 0; --tiles) transposer.transpose_next(0, 2);
    }
  }

 private:
  const Params& params_;
  Shared<Config>& shared_;
  Cursor<Config::kQueryStages> at_;
};

}  // namespace harken::tensor_core::hopper
