// The producer warps of K and of V, where the KeySource policy acts. For each key tile of an item, a warp waits for the
// next stage of its ring to be empty, and fills it: with TMA boxes where the layout allows, and otherwise by a
// gather.
#pragma once

#include "providers/hopper/forward/gather.cuh"
#include "providers/hopper/forward/transpose.cuh"

namespace harken::tensor_core::hopper {

// Loads K (operand 0) or V. Keys outside those in use become zeros: a weight of zero would not cancel a NaN in V.
template <typename Config, int kStages = Config::kLoadStages>
class KvProducer {
 public:
  HARKEN_DEVICE KvProducer(const Params& params, Shared<Config>& shared, int operand)
      : params_(params), shared_(shared), operand_(operand), transposer_(shared) {}

  HARKEN_DEVICE void run() {
    if (!Config::kWidens && operand_ == 0) zero_unloaded_slabs(source(), Config::kSlabs, shared_.k, sizeof shared_.k);
    for (;; item_at_.advance()) {
      shared_.item_ring.wait_full(item_at_);
      const int32_t begin = uniform(item().tiles.begin);
      const int32_t end = uniform(item().tiles.end);
      if (end <= begin) return wait_for_copies();
      if constexpr (Config::kHasRanges) {
        use_keys(item().keys);
      } else {
        use_keys(item().sequence.keys_in_use(params_.problem.window));
      }
      sequence_ = uniform(item().sequence.index);
      uint32_t found_end = 0;
      for (int32_t tile = begin; tile < end; ++tile, at_.advance()) {
        if (Config::kFp8Products && tile >= begin + kTransposeLag) transpose();
        if (!Config::kDecodes && operand_ == 0 && tile > begin && tile + kLeadTilesOf<Config> == end)
          shared_.item_nearly_loaded.arrive();
        uint32_t first_key = item().first_key(tile);
        if constexpr (Config::kHasRanges) {
          first_key = uniform(first_key);
          if (params_.problem.indexed()) use_keys(item().listed_keys(tile)), found_end = 0;
        }
        if (Config::kGathersKeys && (source().box_rows == 0 || first_key < static_cast<uint32_t>(in_use_.begin))) {
          const bool is_whole = first_key >= static_cast<uint32_t>(in_use_.begin) &&
                                first_key + Config::kKeys <= static_cast<uint32_t>(in_use_.end);
          if (is_whole && source().compact) {
            gather_whole(first_key);
          } else {
            gather(first_key);
          }
          continue;
        }
        // Each lane finds one box, so one read of the table serves several tiles.
        if (first_key + Config::kKeys > found_end) {
          lanes_key_ = first_key + lane_index() * source().box_rows;
          find_keys(lanes_key_, lanes_slot_);
          found_end = first_key + 32 * source().box_rows;
          if constexpr (Config::kIsNarrow) warm_table(lanes_key_ + 32 * source().box_rows);
        }
        load_boxes(first_key);
      }
      if (Config::kDecodes && operand_ == 0 && end - begin > kLeadTiles) shared_.item_nearly_loaded.arrive();
      shared_.item_ring.release(item_at_);
#pragma unroll 1
      for (int left = Config::kFp8Products ? smaller(end - begin, kTransposeLag) : 0; left > 0; --left) transpose();
    }
  }

 private:
  static constexpr int kMostSlabs = larger(Config::kLoadSlabs, Config::kLoadSlabsV);
  static constexpr int kTransposeLag = 2;  // Tiles behind the loads, so that V has landed.

  struct DividerByOne {
    static HARKEN_DEVICE size_t quotient(size_t n) { return n; }
    static HARKEN_DEVICE uint32_t remainder(uint32_t /*n*/) { return 0; }
  };

  struct Slot {
    int32_t page;
    uint32_t row;
  };

  HARKEN_DEVICE void use_keys(Range keys) { in_use_ = {uniform(keys.begin), uniform(keys.end)}; }
  HARKEN_DEVICE void transpose() { transposer_.transpose_next(2 + operand_, 1); }

  // Keys that no other item reads should be the first to leave L2. So should those of jobs, whose other readers run
  // at the same time, or they would push out the partials.
  HARKEN_DEVICE bool is_read_once() const {
    if constexpr (Config::kDecodes) {
      return !shared_.scheduler.summary.saw_shared_page();
    } else {
      return Config::kRunsJobs || uniform(item().sequence.q_len) * params_.group.divisor() <= kMostDecodeRows;
    }
  }

  HARKEN_DEVICE void load_boxes(uint32_t first_key) {
    const Source& from = source();
    const int keys = clamped<int32_t>(in_use_.end - first_key, 0, Config::kKeys);
    const uint32_t lanes_key = lanes_key_ - first_key;
    const bool loads = lanes_key < static_cast<uint32_t>(keys);
    const int boxes = __popc(__ballot_sync(kAllLanes, loads));
    const Box box(from.map, from.box_rows, larger(lanes_slot_[0].page, 0), lanes_slot_[0].row,
                  smaller<int32_t>(keys - lanes_key, from.box_rows), uniform(item().head_of_keys()));
    const auto for_each_slab = [&](auto action) {
      if (!loads) return;
#pragma unroll
      for (int slab = 0; slab < kMostSlabs; ++slab) {
        if (slab == 0 || slab < from.slabs) action(slab * kSlabColumns, slab_address(slab) + lanes_key * kSlabRowBytes);
      }
    };
    const bool read_once = is_read_once();

    ring().wait_empty(at_);
    const int loaded_bytes = boxes * from.box_rows * kSlabRowBytes;
    if (operand_ == 1 && loaded_bytes < Config::kKeySlabBytes) {  // What is stale in K is masked.
#pragma unroll 1
      for (int slab = 0; slab < from.slabs; ++slab) {
        zero_shared(slab_address(slab) + loaded_bytes, slab_address(slab + 1));
      }
      fence_async_proxy();
    }
    if (Config::kGathersKeys) full().skip_copies();
    full().arrive_expecting(from.slabs * loaded_bytes);
    if (read_once) {
      for_each_slab([&](int column, uint32_t to) { box.load(column, to, full(), l2_policy(true)); });
    } else {
      for_each_slab([&](int column, uint32_t to) { box.load(column, to, full()); });
    }
  }

  HARKEN_DEVICE void gather(uint32_t first_key) {
    const uint32_t lanes_key = first_key + lane_index();
    Slot slots[Config::kKeys / 32];
    find_keys(lanes_key, slots);
    warm_table(first_key + Config::kKeys + lane_index() * 8);
    uint64_t* list = shared_.kv_lists[operand_];
    const int32_t kv_head = uniform(item().head_of_keys());
#pragma unroll
    for (int i = 0; i < Config::kKeys / 32; ++i) {
      const uint64_t address =
          row_address(source().rows, slots[i].page, slots[i].row, kv_head, is_bytewise<Config>(source()));
      const bool live = in_use_.contains(lanes_key + 32 * i) && slots[i].page != kBadPage;
      list[list_index(lane_index()) + 32 * i] = live ? address : 0;
    }
    ring().wait_empty(at_);
    gather_rows<Config, Config::kKeys, kMostSlabs>(source(), list, slab_address(0));
    full().arrive_after_copies();
  }

  // One warp's instructions limit a gather, and with 32-bit offsets and no dead rows it needs a third as many.
  HARKEN_DEVICE void gather_whole(uint32_t first_key) {
    const Source& from = source();
    const int lane = lane_index();
    const uint32_t* table = static_cast<const uint32_t*>(from.table.data) + sequence_ * from.table.sequence_stride;
    const uint32_t list = shared_address(shared_.kv_lists[operand_]), last_page = from.rows.pages - 1;
    uint32_t highest = 0;
    const auto list_rows = [&](const auto& page_size) {
      uint32_t pages[Config::kKeys / 32];
#pragma unroll
      for (int i = 0; i < Config::kKeys / 32; ++i)
        pages[i] = table[page_size.quotient(size_t{first_key + lane} + 32 * i)];
      const uint32_t ahead = first_key + Config::kKeys + 8 * lane;
      copy_through_l1_if(ahead < static_cast<uint32_t>(in_use_.end), shared_address(&shared_.unread[operand_][lane]),
                         table + page_size.quotient(ahead));
#pragma unroll
      for (int i = 0; i < Config::kKeys / 32; ++i) {
        highest = larger(highest, pages[i]);
        store_shared(list + 4 * (list_index(lane) + 32 * i),
                     compact_offset(from.rows, pages[i], page_size.remainder(first_key + lane + 32 * i)));
      }
    };
    // This warp is what a prefill waits for, and pages of one token, as SGLang has, need no division.
    params_.page_size.divisor() == 1 ? list_rows(DividerByOne{}) : list_rows(params_.page_size);
    if (__any_sync(kAllLanes, highest > last_page)) note_bad_page();

    const uint64_t head = row_address(from.rows, 0, 0, uniform(item().head_of_keys())) + lane % 8 * 16;
    const int columns = from.rows.columns - lane % 8 * 8;
    const auto place = [&](int row) { return slab_address(0) + row * kSlabRowBytes + (lane % 8 ^ row) * 16; };
    const uint32_t to[2] = {place(lane / 8), place(lane / 8 + 4)};
    __syncwarp();
#pragma unroll
    for (int first = 0; first < Config::kKeys; first += 16) {
      const uint4 four = load_shared_16(list + 4 * (first / 32 * 32 + lane / 8 * 8 + first % 32 / 4));
      const uint32_t offsets[] = {four.x, four.y, four.z, four.w};
      if (first == 0) ring().wait_empty(at_);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4* row = piece_at(head, offsets[i]);
#pragma unroll
        for (int slab = 0; slab < kMostSlabs; ++slab) {
          if (slab >= Config::kLoadSlabsV && operand_ == 1) continue;
          copy_async_16(to[i % 2] + (first + i / 2 * 8) * kSlabRowBytes + slab * Config::kKeySlabBytes, row + 8 * slab,
                        slab * kSlabColumns < columns);
        }
      }
    }
    full().arrive_after_copies();
  }

  // Finds `key` and every 32nd after it. For one that is not in use, it finds some key that is.
  // A bad page's sequence runs on without that page, and ends as NaN.
  template <int kCount>
  HARKEN_DEVICE void find_keys(uint32_t key, Slot (&slots)[kCount]) const {
    if (!source().table.given || in_use_.empty()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) slots[i] = {item().sequence.k_page, item().sequence.k_begin + key + 32 * i};
      return;
    }
    const auto used = [&](uint32_t any_key) { return clamped<uint32_t>(any_key, in_use_.begin, in_use_.end - 1); };
    Indices::Entry entries[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      entries[i] = source().table.read(sequence_, params_.page_size.quotient(used(key + 32 * i)));
    bool bad = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      slots[i] = {page_of(entries[i], source().rows), params_.page_size.remainder(key + 32 * i)};
      bad |= slots[i].page == kBadPage;
    }
    if (__any_sync(kAllLanes, bad)) note_bad_page();
  }

  HARKEN_DEVICE void note_bad_page() const {
    shared_.saw_bad_page = true;
    if constexpr (Config::kDecodes) shared_.bad_sequences[item_at_.stage()] = static_cast<int32_t>(sequence_);
  }

  HARKEN_DEVICE void warm_table(uint32_t key) const {
    if (!source().table.given) return;
    warm_table_if(key < static_cast<uint32_t>(in_use_.end), source().table, sequence_, params_.page_size.quotient(key),
                  shared_.unread[operand_][lane_index()]);
  }

  HARKEN_DEVICE uint32_t slab_address(int slab) const {
    return shared_address(shared_.load_buffer(operand_, at_.stage())) + slab * Config::kKeySlabBytes;
  }

  HARKEN_DEVICE const Source& source() const { return params_.kv[operand_]; }
  HARKEN_DEVICE const typename Config::Item& item() const { return shared_.items[item_at_.stage()]; }
  HARKEN_DEVICE auto& ring() const { return shared_.load_ring(operand_); }
  HARKEN_DEVICE Barrier& full() const { return ring().full[at_.stage()]; }

  const Params& params_;
  Shared<Config>& shared_;
  const int operand_;
  ValueTransposer<Config> transposer_;
  Cursor<Config::kItemStages> item_at_;
  Cursor<kStages> at_;
  uint32_t sequence_;
  Range in_use_;
  uint32_t lanes_key_;
  Slot lanes_slot_[1];
};

}  // namespace harken::tensor_core::hopper
