// The reader of key_indices for single keys, which every provider uses, on the host or on a device.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"

namespace harken {

inline constexpr int32_t kNoKey = -1;

// The keys of one query in one head, place by place. A key counts from its sequence's first, as everywhere.
class KeyList {
 public:
  HARKEN_HOST_DEVICE KeyList(const Problem& problem, const Sequence& sequence, int32_t query, int32_t head)
      : indices_(problem.key_indices),
        offset_(indices_.lists.offset(sequence.q_page, sequence.q_begin + query, head / indices_.heads_of_a_list)),
        visible_(problem.window.visible(sequence.position(query), sequence.k_len)) {}

  // The same for every list of a problem.
  HARKEN_HOST_DEVICE int32_t places() const { return indices_.places(); }

  // As the caller wrote it.
  HARKEN_HOST_DEVICE int64_t entry(int32_t place) const {
    const int64_t offset = offset_ + place * indices_.lists.column_stride;
    const void* data = indices_.lists.data;
    return indices_.wide ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
  }

  // kNoKey past the list's end, and for an entry that is outside the sequence or that another rule hides. Only the
  // other keys, and their pages' table entries, may be read.
  HARKEN_HOST_DEVICE int32_t key(int32_t place) const {
    const int64_t named = place < places() ? entry(place) : kNoKey;
    return visible_.begin <= named && named < visible_.end ? static_cast<int32_t>(named) : kNoKey;
  }

 private:
  const KeyIndices& indices_;
  int64_t offset_;
  Range visible_;
};

// A KV head's rows are numbered query by query, and within a query head by head. They come in runs of this many that
// can share one walk over keys: those of a list, or without lists all of the sequence's.
HARKEN_HOST_DEVICE int64_t rows_of_a_run(const Problem& problem, const Sequence& sequence) {
  const int32_t group = problem.group_size();
  return problem.indexed() ? smaller(problem.key_indices.heads_of_a_list, group) : int64_t{sequence.q_len} * group;
}

// What the walks of a sequence's runs cover: the places of a list, or without lists the keys in use.
HARKEN_HOST_DEVICE Range places_in_use(const Problem& problem, const Sequence& sequence) {
  return problem.indexed() ? Range{0, problem.key_indices.places()} : sequence.keys_in_use(problem.window);
}

}  // namespace harken
