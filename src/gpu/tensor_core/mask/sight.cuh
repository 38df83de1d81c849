// Which keys some queries see, by the window and key_ranges. A whole warp calls these, and shares the queries.
#pragma once

#include "core/visibility.hpp"
#include "gpu/tensor_core/ptx.cuh"
#include "gpu/tensor_core/schedule/work.hpp"

namespace harken::tensor_core {

struct Sight {
  Range any;  // From the first key that one of them sees to the last. Range{} if there is none.
  Range all;  // Those that every one sees. Where this is inverted, `any` may have holes.
};

HARKEN_DEVICE int32_t saturated(int32_t value) { return value; }
HARKEN_DEVICE int32_t saturated(int64_t value) {
  const auto low = static_cast<int32_t>(value), high = static_cast<int32_t>(value >> 32);
  return high == low >> 31 ? low : high >> 31 ^ INT32_MAX;
}

// Each lane adds the keys of some queries, and then all take the total.
class SightSum {
 public:
  HARKEN_DEVICE void add(Range keys) {
    if (!keys.empty()) any_ = {smaller(any_.begin, keys.begin), larger(any_.end, keys.end)};
    all_ = intersection(all_, keys);
  }

  HARKEN_DEVICE Sight total() const {
    const Range any = {__reduce_min_sync(kAllLanes, any_.begin), __reduce_max_sync(kAllLanes, any_.end)};
    return {any.empty() ? Range{} : any,
            {__reduce_max_sync(kAllLanes, all_.begin), __reduce_min_sync(kAllLanes, all_.end)}};
  }

 private:
  Range any_ = {INT32_MAX, 0}, all_ = {0, INT32_MAX};
};

HARKEN_DEVICE Sight sight_of(const Problem& problem, const Sequence& sequence, Range queries) {
  SightSum sum;
#pragma unroll 1
  for (int32_t left = queries.size(); left > 0; left -= 32)
    sum.add(visible_keys(problem, sequence, queries.begin + larger(left - 1 - lane_index(), 0)));
  return sum.total();
}

// The visible_keys of this lane's row of a unit from `first_row` on, and of every 32nd after it, in one trip to memory.
// A spare row has the last query's.
template <int kCount>
HARKEN_DEVICE void read_row_keys(const Problem& problem, const Sequence& sequence, const Divider& group,
                                 uint32_t first_row, Range (&keys)[kCount]) {
  const uint32_t lanes_row = first_row + lane_index();
  const auto query = [&](int i) { return smaller<uint32_t>(group.quotient(lanes_row + 32 * i), sequence.q_len - 1); };
  const KeyRanges& ranges = problem.key_ranges;
  const auto read = [&](const auto* data) {
    const auto* first = data + sequence.q_page * ranges.page_stride + sequence.q_begin * ranges.row_stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto* own = first + query(i) * ranges.row_stride;
      keys[i] = {saturated(__ldg(own)), saturated(__ldg(own + ranges.side_stride))};
    }
  };
#pragma unroll
  for (Range& own : keys) own = {0, INT32_MAX};
  if (ranges.given)
    ranges.wide ? read(static_cast<const int64_t*>(ranges.data)) : read(static_cast<const int32_t*>(ranges.data));
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    keys[i] = intersection(keys[i], problem.window.visible(sequence.position(query(i)), sequence.k_len));
    if (keys[i].empty()) keys[i] = {};
  }
}

// The lowest `count`, which may be any number.
HARKEN_DEVICE uint32_t bits_below(int32_t count) { return __funnelshift_lc(~0U, 0, larger(count, 0)); }

// Bit i says whether tile first + i holds one of the keys.
HARKEN_DEVICE uint32_t bits_of_tiles(Range keys, int32_t first, uint32_t tile_keys) {
  const Range tiles = tiles_holding(keys, tile_keys);
  return keys.empty() ? 0 : bits_below(tiles.end - first) & ~bits_below(tiles.begin - first);
}

// Those that have some of these rows of a unit.
HARKEN_DEVICE Range queries_of_rows(const Sequence& sequence, const Divider& group, uint32_t first_row, uint32_t rows) {
  const auto cut = [&](uint32_t query) { return static_cast<int32_t>(smaller<uint32_t>(query, sequence.q_len)); };
  return {cut(group.quotient(first_row)), cut(group.quotient(first_row + rows - 1) + 1)};
}

}  // namespace harken::tensor_core
