// The readers of key_ranges, attn_mask and lists of blocks, which every provider uses, on the host or on a device.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"

namespace harken {

// The keys that the window and key_ranges leave a query. Range{} if there are none.
HARKEN_HOST_DEVICE Range visible_keys(const Problem& problem, const Sequence& sequence, int32_t query) {
  Range keys = problem.window.visible(sequence.position(query), sequence.k_len);
  if (const KeyRanges& ranges = problem.key_ranges; ranges.given && !keys.empty()) {
    const auto bound = [&](int side) {
      const int64_t given = ranges.at(sequence.q_page, sequence.q_begin + query, side);
      return static_cast<int32_t>(clamped<int64_t>(given, keys.begin, keys.end));
    };
    keys = {bound(0), bound(1)};
  }
  return keys.empty() ? Range{} : keys;
}

// The least range that holds both.
HARKEN_HOST_DEVICE Range hull(Range a, Range b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {smaller(a.begin, b.begin), larger(a.end, b.end)};
}

// From the first key that one of these queries sees to the last. No other key, or its table entry, may be read.
HARKEN_HOST_DEVICE Range keys_seen_by(const Problem& problem, const Sequence& sequence, Range queries) {
  Range keys;
  for (int32_t query = queries.begin; query < queries.end; ++query) {
    keys = hull(keys, visible_keys(problem, sequence, query));
  }
  return keys;
}

// Where one row's values lie in attn_mask, or in its gradient.
class AttnMaskRow {
 public:
  HARKEN_HOST_DEVICE AttnMaskRow(const Problem& problem, const Rows& tensor, const Sequence& sequence, int32_t query,
                                 int32_t head)
      : first_(tensor.offset(sequence.q_page, sequence.q_begin + query, head)),
        stride_(tensor.column_stride),
        keys_{problem.attn_mask.ends_at_last_key ? sequence.k_len - tensor.columns : 0, sequence.k_len} {}

  // The mask leaves the other keys as they are.
  HARKEN_HOST_DEVICE bool covers(int64_t key) const { return keys_.begin <= key && key < keys_.end; }
  // In elements, for a key that it covers.
  HARKEN_HOST_DEVICE int64_t offset(int64_t key) const { return first_ + (key - keys_.begin) * stride_; }
  HARKEN_HOST_DEVICE int64_t stride() const { return stride_; }
  // Those that it covers. The first is negative if the mask has more columns than the sequence has keys.
  HARKEN_HOST_DEVICE Range keys() const { return keys_; }

 private:
  int64_t first_;
  int64_t stride_;
  Range keys_;
};

// The list of one query in one head, for any index_block_size.
class BlockList {
 public:
  HARKEN_HOST_DEVICE BlockList(const Problem& problem, const Sequence& sequence, int32_t query, int32_t head)
      : indices_(problem.key_indices),
        offset_(indices_.lists.offset(sequence.q_page, sequence.q_begin + query / problem.index_block.queries,
                                      head / indices_.heads_of_a_list)),
        block_keys_(problem.index_block.keys) {}

  HARKEN_HOST_DEVICE int32_t places() const { return indices_.places(); }

  // As the caller wrote it.
  HARKEN_HOST_DEVICE int64_t entry(int32_t place) const {
    const int64_t offset = offset_ + place * indices_.lists.column_stride;
    const void* data = indices_.lists.data;
    return indices_.wide ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
  }

  // Those of an entry's keys that are among `visible`.
  HARKEN_HOST_DEVICE Range keys(int32_t place, Range visible) const {
    const int64_t first = clamped<int64_t>(entry(place), -1, INT32_MAX) * block_keys_;
    const auto clip = [=](int64_t key) {
      return static_cast<int32_t>(clamped<int64_t>(key, visible.begin, visible.end));
    };
    return {clip(first), clip(first + block_keys_)};
  }

 private:
  const KeyIndices& indices_;
  int64_t offset_;
  int32_t block_keys_;
};

}  // namespace harken
