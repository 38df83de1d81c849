// Copies an item's tiles into shared memory by cp.async. Each warp takes four of every 16 rows: a lane finds one row,
// and eight lanes copy each slab of it. Keys outside those in use become zeros, as a weight of zero would not cancel a
// NaN in V. FP8 rows land in the first half of their slabs, for the same warp to widen in place.
#pragma once

#include "gpu/tensor_core/gather.cuh"
#include "providers/ampere/forward/block.cuh"

namespace harken::tensor_core::ampere {

template <typename Config>
class Loader {
 public:
  HARKEN_DEVICE Loader(const Params& params, Shared<Config>& shared) : params_(params), shared_(shared) {}

  // By the thread that wrote the item's sequence. The general instance, which finds every row by itself, needs none of
  // it.
  HARKEN_DEVICE void prepare() const {
    const Problem& problem = params_.problem;
    const Sequence& sequence = shared_.item.sequence;
    const Range keys = shared_.keys_in_use = sequence.keys_in_use(problem.window);
    const Range whole = {divide_up(keys.begin, Config::kKeys), keys.end / Config::kKeys};
    shared_.whole_tiles = problem.paged() && !params_.compact ? Range{} : whole;
    shared_.origins[0] = origin_in(problem.k, problem.k_table);
    shared_.origins[1] = origin_in(problem.v, problem.v_table);
  }

  HARKEN_DEVICE void queries() const {
    const Sequence& sequence = shared_.item.sequence;
    const uint32_t row = shared_.item.first_row + lanes_row(threadIdx.x);
    const uint32_t token = params_.group.quotient(row);
    const uint32_t head = shared_.item.kv_head * params_.group.divisor() + params_.group.remainder(row);
    const QueryRow query = shared_.item.query_row(token);
    const uint64_t address =
        row_address(params_.problem.q, query.page, query.row, head, is_bytewise(params_.bytewise.q));
    copy<Shared<Config>::Q::kSlabs>(shared_.q(), params_.problem.q, params_.q_aligned, is_bytewise(params_.bytewise.q),
                                    token < static_cast<uint32_t>(sequence.q_len) ? address : 0);
  }

  HARKEN_DEVICE void keys(int32_t tile) const {
    load(shared_.k(), params_.problem.k, params_.problem.k_table, params_.k_aligned, is_bytewise(params_.bytewise.k),
         shared_.origins[0], tile);
  }

  HARKEN_DEVICE void values(int32_t tile) const {
    load(shared_.v(), params_.problem.v, params_.problem.v_table, params_.v_aligned, is_bytewise(params_.bytewise.v),
         shared_.origins[1], tile);
  }

 private:
  // This thread's 16 bytes of a row's first slab.
  struct Piece {
    const uint16_t* from;
    bool exists = true;
  };

  static HARKEN_DEVICE bool is_bytewise(bool flag) { return Config::kFp8 && Config::kAnyStrides && flag; }

  // Callers pass threadIdx.x, which may hold a register throughout, or thread_index() where that would spill.
  static HARKEN_DEVICE uint32_t lanes_row(uint32_t thread) {
    const int lane = lane_index();
    return lane / 4 * 16 + thread / 32 * 4 + lane % 4;
  }

  HARKEN_DEVICE Origin origin_in(const Rows& rows, const Indices& table) const {
    const Sequence& sequence = shared_.item.sequence;
    return {row_address(rows, sequence.k_page, sequence.k_begin, shared_.item.kv_head),
            static_cast<const uint32_t*>(table.data) + sequence.index * table.sequence_stride};
  }

  template <typename AnyTile>
  HARKEN_DEVICE void load(AnyTile& to, const Rows& rows, const Indices& table, bool aligned, bool bytewise,
                          const Origin& origin, int32_t tile) const {
    constexpr int kSlabs = Config::kFp8 ? fp8_slabs(AnyTile::kColumns) : AnyTile::kSlabs;
    if (Config::kAnyStrides || !shared_.whole_tiles.contains(tile)) {
      copy<kSlabs>(to, rows, aligned, bytewise, find(rows, table, bytewise, tile));
    } else if (Config::kEven || !params_.compact) {
      const uint32_t row = tile * Config::kKeys + threadIdx.x / 8;
      const uint16_t* first = reinterpret_cast<const uint16_t*>(origin.first_row) + row * rows.row_stride;
      copy_aligned<kSlabs>(to, threadIdx.x, rows, [&](int group) {
        return Piece{first + 16 * group * rows.row_stride + column(threadIdx.x, 0)};
      });
    } else {
      const uint32_t offset = find_compact(rows, origin, tile);
      const int lane = lane_index();
      const uint64_t first = origin.first_row + lane % 8 * 16;
      copy_aligned<kSlabs>(to, threadIdx.x, rows, [=](int group) {
        const uint32_t pieces = __shfl_sync(kAllLanes, offset, 4 * group + lane / 8);
        return Piece{reinterpret_cast<const uint16_t*>(piece_at(first, pieces))};
      });
    }
  }

  // Like `find` for a whole tile, with 32-bit offsets: a decode's one live warp pays for every instruction here.
  HARKEN_DEVICE uint32_t find_compact(const Rows& rows, const Origin& origin, int32_t tile) const {
    const uint32_t key = tile * Config::kKeys + smaller<uint32_t>(lanes_row(threadIdx.x), Config::kKeys - 1);
    const uint32_t page = __ldg(origin.pages + params_.page_size.quotient(key)), ahead = key + 2 * Config::kKeys;
    copy_through_l1_if(ahead < static_cast<uint32_t>(shared_.keys_in_use.end),
                       shared_address(&shared_.unread[thread_index()]),
                       origin.pages + params_.page_size.quotient(ahead));
    if (page >= static_cast<uint32_t>(rows.pages)) shared_.saw_bad_page = true;
    return compact_offset(rows, page, params_.page_size.remainder(key));
  }

  // Never inverted.
  HARKEN_DEVICE Range keys_in_use(int32_t tile) const {
    if constexpr (Config::kHasRanges) {
      const auto& item = shared_.item;
      const Range keys = params_.problem.indexed() ? item.listed_keys(tile) : item.keys;
      return keys.empty() ? Range{} : keys;
    } else {
      return shared_.keys_in_use;
    }
  }

  // Null for a key that is not in use. Lanes past the tile's end find keys of the next, which they may.
  // A bad page's sequence runs on without that page, and is overwritten with NaN in the end.
  HARKEN_DEVICE uint64_t find(const Rows& rows, const Indices& table, bool bytewise, int32_t tile) const {
    const Sequence& sequence = shared_.item.sequence;
    const uint32_t key = shared_.item.first_key(tile) + lanes_row(Config::kEven ? threadIdx.x : thread_index());
    const Range in_use = keys_in_use(tile);
    const bool live = key - in_use.begin < static_cast<uint32_t>(in_use.size());
    if (Config::kEven || !table.given) {
      return live ? row_address(rows, sequence.k_page, sequence.k_begin + key, shared_.item.head_of_keys(), bytewise)
                  : 0;
    }
    const int32_t page = live ? resolve_page(table, rows, sequence.index, params_.page_size.quotient(key)) : kBadPage;
    const uint32_t ahead = key + 2 * Config::kKeys;
    warm_table_if(ahead < static_cast<uint32_t>(in_use.end), table, sequence.index, params_.page_size.quotient(ahead),
                  shared_.unread[thread_index()]);
    if (live && page == kBadPage) shared_.saw_bad_page = true;
    return page == kBadPage
               ? 0
               : row_address(rows, page, params_.page_size.remainder(key), shared_.item.head_of_keys(), bytewise);
  }

  // Where this thread's piece of a slab of a group of 16 rows goes.
  template <typename AnyTile>
  static HARKEN_DEVICE uint32_t place(AnyTile& tile, uint32_t thread, int group, int slab) {
    return tile.address(thread / 8, thread % 8) + group * 16 * kSlabRowBytes + slab * AnyTile::kSlabBytes;
  }
  static HARKEN_DEVICE int column(uint32_t thread, int slab) { return slab * kSlabColumns + thread % 8 * 8; }

  template <int kSlabs, typename AnyTile>
  static HARKEN_DEVICE void copy(AnyTile& tile, const Rows& rows, bool aligned, bool bytewise, uint64_t lanes_address) {
    const int lane = lane_index();
    const uint32_t thread = Config::kAnyStrides ? thread_index() : threadIdx.x;
    const auto row_of = [=](int group) {
      return reinterpret_cast<const uint16_t*>(__shfl_sync(kAllLanes, lanes_address, 4 * group + lane / 8));
    };
    if (Config::kAnyStrides && !aligned) {
#pragma unroll 1
      for (int i = 0; i < AnyTile::kRows / 16 * kSlabs; ++i) {
        const int group = i / kSlabs, slab = i % kSlabs;
        const uint16_t* from = row_of(group);
        if (bytewise) {
          copy_bytes(place(tile, thread, group, slab), from, rows, 2 * column(thread, slab));
        } else {
          copy_elements(place(tile, thread, group, slab), from + column(thread, slab) * rows.column_stride,
                        rows.column_stride, from == nullptr ? 0 : rows.columns - column(thread, slab));
        }
      }
    } else {
      copy_aligned<kSlabs>(tile, thread, rows, [=](int group) {
        const uint16_t* row = row_of(group);
        return Piece{row + column(thread, 0), row != nullptr};
      });
    }
  }

  template <int kSlabs, typename AnyTile, typename PieceOf>
  static HARKEN_DEVICE void copy_aligned(AnyTile& tile, uint32_t thread, const Rows& rows, PieceOf piece_of) {
#pragma unroll
    for (int group = 0; group < AnyTile::kRows / 16; ++group) {
      const Piece piece = piece_of(group);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        copy_async_16(place(tile, thread, group, slab), piece.from + slab * kSlabColumns,
                      piece.exists && column(thread, slab) < rows.columns);
      }
    }
  }

  const Params& params_;
  Shared<Config>& shared_;
};

}  // namespace harken::tensor_core::ampere
