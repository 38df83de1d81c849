// The loaders of K and of V. Each warp copies a quarter of a tile's keys by cp.async, so neither the page size nor a
// window's edge matters. Keys outside those in use become zeros. The loaders of V, which is needed later, also copy Q.
#pragma once

#include "gpu/tensor_core/gather.cuh"
#include "providers/hopper/small_decode/block.cuh"

namespace harken::tensor_core::hopper::small_decode {

// The lengths will say only which parts of the table count, so L2 is asked for it at the same time.
HARKEN_DEVICE void prefetch_table(const Params& params, uint32_t thread) {
  constexpr uint32_t kSectorEntries = 8;
  const uint32_t number = thread * gridDim.x + blockIdx.x, column = params.sequences.quotient(number) * kSectorEntries;
  const Pool& keys = params.pools[0];
  if (keys.table != nullptr && column < static_cast<uint32_t>(params.problem.table_width))
    prefetch_line(keys.table + params.sequences.remainder(number) * keys.table_stride + column);
}

// Eight lanes copy a slab's 128 bytes of a row, so a warp copies four rows at a time. Of a tile's keys, a lane finds
// one of those that its eight will copy.
template <typename Config>
class Loader {
 public:
  HARKEN_DEVICE Loader(const Params& params, Shared<Config>& shared, int operand, int warp)
      : params_(params), shared_(shared), operand_(operand), warp_(warp), pool_(params.pools[operand]) {
    const int lane = lane_index(), first_row = warp * Config::kWarpKeys + lane / 8;
    const KeyTile& first = shared.kv[operand][0];
    lanes_key_ = first_row + 4 * (lane % kCopies);
    places_[0] = first.address(first_row, lane % 8), places_[1] = first.address(first_row + 4, lane % 8);
    // Columns past a small head's last are never loaded, and must add nothing to Q K.
    if (operand == 1 || pool_.columns == Config::kHeadDim) return;
#pragma unroll 1
    for (int slab = 0; slab < Config::kStages * KeyTile::kSlabs; ++slab) {
      const uint32_t own = first.address(warp * Config::kWarpKeys, 0) + slab * KeyTile::kSlabBytes;
      zero_shared(own, own + Config::kWarpKeys * kSlabRowBytes);
    }
    __syncwarp();
  }

  HARKEN_DEVICE void run() {
    for_each_item(shared_, [&](Item& item) {
      if (operand_ == 1) load_queries(item);
      load_keys(item);
      if (operand_ == 0 && warp_ == 0 && uniform(item.draws_next)) shared_.item_loaded.arrive();
    });
    wait_for_copies();
  }

 private:
  using KeyTile = typename Config::KeyTile;
  static constexpr int kCopies = Config::kWarpKeys / 4;  // Of a lane, for a slab.
  static constexpr int kTilesFound = 4;                  // By one trip to the table.
  static constexpr uint32_t kNoKey = UINT32_MAX;

  HARKEN_DEVICE void load_keys(Item& item) {
    const int32_t end = uniform(item.tiles.end);
    int32_t tile = uniform(item.tiles.begin);
    uint32_t pages[kTilesFound];
    read_table(item.sequence, tile, pages);

    const int piece = lane_index() % 8;
    const auto head = reinterpret_cast<uint64_t>(pool_.data + item.kv_head * pool_.head_stride + piece);
    const Range warps = operand_ == 0 ? Range{0, kTeamWarps} : item.warps;
    const Range columns = {warps.begin * Config::kWarpColumns - 8 * piece,
                           smaller(warps.end * Config::kWarpColumns, pool_.columns) - 8 * piece};
    const uint64_t policy = l2_policy(uniform(item.is_read_once));
    const bool waits = uniform(item.waits_for_each_tile);
#pragma unroll 1
    while (tile < end) {
      uint32_t offsets[kTilesFound];
      if (!find_keys(item.sequence, tile, pages, offsets)) item.is_bad = true;
#pragma unroll 1
      for (int found = 0; found < kTilesFound && tile < end; ++found, ++tile) {
        // Early, but not ahead of the first tile.
        if (found == 1 && tile - 1 + kTilesFound < end) read_table(item.sequence, tile - 1 + kTilesFound, pages);
        load_tile(head, offsets[0], columns, policy, waits);
#pragma unroll
        for (int i = 1; i < kTilesFound; ++i) offsets[i - 1] = offsets[i];
      }
    }
  }

  // `body` gets the key's column of the table, and its row of the page. Without a table a sequence has one page.
  template <typename Body>
  HARKEN_DEVICE void for_each_key(Sequence sequence, int32_t first_tile, Body body) const {
    const Range in_use = sequence.keys_in_use(params_.problem.window);
    uint32_t key = first_tile * Config::kKeys + lanes_key_;
#pragma unroll
    for (int i = 0; i < kTilesFound; ++i, key += Config::kKeys) {
      const uint32_t place = key + sequence.k_begin, column = params_.page_size.short_quotient(place);
      body(i, column, place - column * params_.page_size.divisor(),
           key - in_use.begin < static_cast<uint32_t>(in_use.size()));
    }
  }

  HARKEN_DEVICE void read_table(Sequence sequence, int32_t first_tile, uint32_t (&pages)[kTilesFound]) const {
    const uint32_t* table = pool_.table + sequence.index * pool_.table_stride;
    for_each_key(sequence, first_tile, [&](int i, uint32_t column, uint32_t /*row*/, bool is_used) {
      pages[i] = sequence.k_page;
      load_if(is_used && pool_.table != nullptr, table + column, pages[i]);
    });
  }

  // In pieces of 16 bytes from the pool's start. False if a page is bad.
  HARKEN_DEVICE bool find_keys(Sequence sequence, int32_t first_tile, const uint32_t (&pages)[kTilesFound],
                               uint32_t (&offsets)[kTilesFound]) const {
    uint32_t highest = 0;
    for_each_key(sequence, first_tile, [&](int i, uint32_t /*column*/, uint32_t row, bool is_used) {
      offsets[i] = is_used & (pages[i] < pool_.pages) ? row * pool_.row_stride + pages[i] * pool_.page_stride : kNoKey;
      highest = larger(highest, pages[i]);
    });
    return highest < pool_.pages;
  }

  // `columns` are those wanted, counted from this lane's first.
  HARKEN_DEVICE void load_tile(uint64_t head, uint32_t lanes_offset, Range columns, uint64_t policy, bool waits) {
    uint32_t offsets[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) offsets[i] = __shfl_sync(kAllLanes, lanes_offset, i, 8);
    auto& ring = shared_.kv_rings[operand_];
    ring.wait_empty(at_);
    if (waits) wait_for_copy_groups<0>();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
#pragma unroll
      for (int slab = 0; slab < KeyTile::kSlabs; ++slab) {
        copy_async_16_if(columns.contains(slab * kSlabColumns),
                         places_[i % 2] + i / 2 * 8 * kSlabRowBytes + slab * KeyTile::kSlabBytes,
                         piece_at(head, offsets[i]) + 8 * slab, offsets[i] != kNoKey, policy);
      }
    }
    commit_copies();
    ring.full[at_.stage()].arrive_after_copies();
    at_.advance();
    // Adding the stage to each address instead would make ptxas 13.0 write an illegal instruction: it cannot encode a
    // copy that has both a uniform offset and a policy.
    constexpr int kBytes = sizeof(KeyTile);
    for (uint32_t& place : places_) place += at_.stage() == 0 ? -(Config::kStages - 1) * kBytes : kBytes;
  }

  HARKEN_DEVICE void load_queries(const Item& item) {
    const Rows& q = params_.problem.q;
    const int lane = lane_index(), row = 4 * warp_ + lane / 8;
    const uint32_t token = params_.group.quotient(item.first_row + row);
    const uint32_t head = item.kv_head * params_.group.divisor() + params_.group.remainder(item.first_row + row);
    const uint4* from = piece_at(row_address(q, item.sequence.q_page, item.sequence.q_begin + token, head), lane % 8);
    const int columns = token < static_cast<uint32_t>(item.sequence.q_len) ? q.columns - lane % 8 * 8 : 0;
    const uint32_t to = shared_.q[q_at_.stage()].address(row, lane % 8);
    shared_.q_ring.wait_empty(q_at_);
#pragma unroll
    for (int slab = 0; slab < KeyTile::kSlabs; ++slab) {
      copy_async_16(Config::QueryTile::moved(to, 0, 4 * slab), from + 8 * slab, slab * kSlabColumns < columns);
    }
    shared_.q_ring.full[q_at_.stage()].arrive_after_copies();
    q_at_.advance();
  }

  const Params& params_;
  Shared<Config>& shared_;
  const int operand_, warp_;
  const Pool pool_;
  uint32_t lanes_key_;
  uint32_t places_[2];  // Of this lane's even and odd copies, in the next stage.
  Cursor<Config::kStages> at_;
  Cursor<kQueryStages> q_at_;
};

}  // namespace harken::tensor_core::hopper::small_decode
