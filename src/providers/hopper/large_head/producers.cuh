// The producer warps. All copy row by row with cp.async, which serves any page size and any list of keys alike.
#pragma once

#include "core/key_list.hpp"
#include "gpu/tensor_core/gather.cuh"
#include "providers/hopper/large_head/block.cuh"

namespace harken::tensor_core::hopper::large_head {

// By a warp: copies 32 rows, whose addresses its lanes hold, into slabs of 64 rows. A null row, and the columns that
// `rows` lacks, become zeros. Eight lanes copy a slab's 128 bytes of a row.
//
// FP8 rows fill half of their kWideSlabs: the first half of those that each consumer will widen them to.
template <int kWideSlabs, bool kFp8 = false>
HARKEN_DEVICE void copy_rows(const Rows& rows, bool aligned, uint64_t lanes_row, uint32_t to) {
  constexpr int kElementBytes = kFp8 ? 1 : 2, kSlabs = divide_up(kWideSlabs * kElementBytes, 2);
  constexpr int kRun = kFp8 ? larger(kSlabs / 2, 1) : kSlabs;
  const int lane = lane_index(), first_byte = lane % 8 * kWideBytes, bytes = rows.columns * kElementBytes - first_byte;
  const auto place = [=](int row, int slab) {
    return to + ((slab + slab / kRun * kRun) * 64 + row) * kSlabRowBytes + (lane % 8 ^ row % 8) * kWideBytes;
  };
  const auto source = [=](int row) { return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, lanes_row, row)); };
  if (!aligned) {
#pragma unroll 1
    for (int i = lane / 8; i < 32 * kSlabs; i += 4) {
      const char* from = source(i % 32);
      const int column = (first_byte + i / 32 * kSlabRowBytes) / kElementBytes;
      if constexpr (kFp8) {
        copy_bytes(place(i % 32, i / 32), from, rows, column);
      } else {
        copy_elements(place(i % 32, i / 32), reinterpret_cast<const uint16_t*>(from) + column * rows.column_stride,
                      rows.column_stride, from == nullptr ? 0 : rows.columns - column);
      }
    }
    return;
  }
#pragma unroll 1
  for (int first = 0; first < 32; first += 16) {
    const char* from[4];  // Found in one batch: a shuffle issued behind copies waits for them.
#pragma unroll
    for (int i = 0; i < 4; ++i) from[i] = source(first + 4 * i + lane / 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        copy_async_16(place(4 * i + lane / 8, slab) + first * kSlabRowBytes,
                      from[i] + first_byte + slab * kSlabRowBytes, from[i] != nullptr && slab * kSlabRowBytes < bytes);
      }
    }
  }
}

// Null for a spare row.
HARKEN_DEVICE uint64_t query_address(const Rows& q, const Divider& group, const Item& item, uint32_t row) {
  const uint32_t token = group.quotient(item.first_row + row);
  const uint32_t head = item.kv_head * group.divisor() + group.remainder(item.first_row + row);
  const bool live = token < static_cast<uint32_t>(item.sequence.q_len);
  return live ? row_address(q, item.sequence.q_page, item.sequence.q_begin + token, head) : 0;
}

template <typename Config>
HARKEN_DEVICE void produce_queries(const Params& params, Shared<Config>& shared) {
  Cursor<1> at;
  for (Cursor<Config::kItemStages> item_at;; item_at.advance(), at.advance()) {
    shared.item_ring.wait_full(item_at);
    const Item& item = shared.items[item_at.stage()];
    if (uniform(item.tiles.empty())) return wait_for_copies();
    shared.q_ring.wait_empty(at);
#pragma unroll 1
    for (int first = keeps_queries<Config>(item) ? Config::kRows : 0; first < Config::kRows; first += 32) {
      copy_rows<Config::kSlabs>(params.q, params.aligned,
                                query_address(params.q, params.halves[0].group, item, first + lane_index()),
                                shared_address(shared.q) + first * kSlabRowBytes);
    }
    shared.q_ring.full[0].arrive_after_copies();
    shared.item_ring.release(item_at);
  }
}

// Each of two warps loads 32 keys of every tile, with a key for each lane. Finding one takes a read of the list and
// then one of the page tables, so those are two tiles and one tile ahead of the copies.
template <typename Config>
class KeyProducer {
 public:
  HARKEN_DEVICE KeyProducer(const Params& params, Shared<Config>& shared, int index)
      : params_(params), shared_(shared), index_(index) {}

  HARKEN_DEVICE void run() {
    for (;; item_at_.advance()) {
      shared_.item_ring.wait_full(item_at_);
      const int32_t begin = uniform(item().tiles.begin), end = uniform(item().tiles.end);
      if (end <= begin) return wait_for_copies();
      Indices::Entry listed;
      Key next = {kNoKey};
#pragma unroll 1
      for (int32_t tile = begin - 2; tile < end; ++tile) {
        if (index_ == 0 && tile > begin && tile + kLeadTiles == end) shared_.item_nearly_loaded.arrive();
        const Key key = next;
        if (tile + 1 >= begin && tile + 1 < end) next = look_up(listed, tile + 1);
        if (problem().indexed() && tile + 2 < end) listed = read_list(tile + 2);
        if (tile >= begin) load_tile(key);
      }
      shared_.item_ring.release(item_at_);
    }
  }

 private:
  struct Key {
    int32_t key;
    Indices::Entry pages[2];  // In the tables of K and of V.
  };

  HARKEN_DEVICE uint32_t place(int32_t tile) const { return tile * Config::kKeys + index_ * 32 + lane_index(); }

  HARKEN_DEVICE Indices::Entry read_list(int32_t tile) const {
    const bool exists = place(tile) < static_cast<uint32_t>(problem().key_indices.places());
    return exists ? item().list.read(0, place(tile)) : Indices::Entry{kNoCount, 0};
  }

  HARKEN_DEVICE Key look_up(Indices::Entry listed, int32_t tile) const {
    const auto key = static_cast<int32_t>(problem().indexed() ? as_count(listed) : place(tile));
    if (!item().keys.contains(key)) return {kNoKey};
    const uint32_t sequence = item().sequence.index, column = params_.page_size.quotient(key);
    return {key, {problem().k_table.read(sequence, column), problem().v_table.read(sequence, column)}};
  }

  // A bad page's sequence runs on without that page, and ends as NaN.
  HARKEN_DEVICE uint64_t address(const Part& part, const Key& key) const {
    const Sequence& sequence = item().sequence;
    const int32_t page =
        problem().paged() ? page_of(part.is_of_v ? key.pages[1] : key.pages[0], part.rows) : sequence.k_page;
    const uint32_t row = problem().paged() ? params_.page_size.remainder(key.key) : sequence.k_begin + key.key;
    if (key.key != kNoKey && page == kBadPage) shared_.saw_bad_page = true;
    return key.key != kNoKey && page != kBadPage ? row_address(part.rows, page, row, item().pool_head, Config::kFp8)
                                                 : 0;
  }

  HARKEN_DEVICE void load_tile(const Key& key) {
    const uint32_t skipped = index_ * 32 * kSlabRowBytes;
#pragma unroll 1
    for (int is_v = 0; is_v < (params_.values_are_keys ? 1 : 2); ++is_v, at_.advance()) {
      const Part& part = is_v ? params_.values : params_.keys;
      const uint64_t row = address(part, key);
      shared_.tile_ring.wait_empty(at_);
      if (!is_v)
        reinterpret_cast<int32_t*>(shared_.listed_keys[tile_at_.stage()])[index_ * 32 + lane_index()] = key.key;
      copy_rows<Config::kSlabs, Config::kFp8>(part.rows, params_.aligned, row,
                                              shared_address(shared_.tiles[at_.stage()]) + skipped);
      shared_.tile_ring.full[at_.stage()].arrive_after_copies();
      if (Config::kHasTail && !is_v) {
        const uint64_t tail = address(params_.tail, key);
        shared_.tail_ring.wait_empty(tail_at_);
        copy_rows<1, Config::kFp8>(params_.tail.rows, params_.aligned, tail, shared_address(shared_.tail) + skipped);
        shared_.tail_ring.full[0].arrive_after_copies();
        tail_at_.advance();
      }
    }
    tile_at_.advance();
  }

  HARKEN_DEVICE const Problem& problem() const { return params_.problem; }
  HARKEN_DEVICE const Item& item() const { return shared_.items[item_at_.stage()]; }

  const Params& params_;
  Shared<Config>& shared_;
  const int index_;
  Cursor<Config::kItemStages> item_at_;
  Cursor<Config::kStages> at_, tile_at_;  // The first counts V's tiles too.
  Cursor<1> tail_at_;
};

}  // namespace harken::tensor_core::hopper::large_head
