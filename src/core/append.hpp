// What a call on a KV cache does before it attends: it stores new keys and values, and applies RoPE.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"

namespace harken {

// Cosines or sines, [positions, pairs], of any float type.
struct RotaryTable {
  const void* data = nullptr;
  int64_t position_stride = 0;
  int64_t pair_stride = 0;
  harken_dtype dtype = HARKEN_ABSENT;

  HARKEN_HOST_DEVICE int64_t offset(int64_t position, int64_t pair) const {
    return position * position_stride + pair * pair_stride;
  }
};

// A column's part in a rotation, which takes a pair (x, y) to (x cos - y sin, y cos + x sin).
struct PairMember {
  int32_t pair;
  int32_t partner;  // The pair's other column.
  bool second;
};

struct Rotary {
  RotaryTable cos, sin;
  int32_t pairs = 0;  // The first 2 * pairs columns rotate. Zero means no rotation.
  bool interleaved = false;
  bool queries_advance = false;  // Query i rotates by the cache's length plus i, rather than by the length alone.

  // For a column that rotates.
  HARKEN_HOST_DEVICE PairMember member(int32_t column) const {
    if (interleaved) return {column / 2, column ^ 1, column % 2 == 1};
    return column < pairs ? PairMember{column, column + pairs, false}
                          : PairMember{column - pairs, column - pairs, true};
  }
};

// Goes with a Problem whose `cache` is given, and whose k and v are the cache.
struct Append {
  Rows k, v;  // A page of problem.cache.appended rows for each sequence. v is all zeros if only keys are stored.
  Rows q;     // The caller's queries, to be rotated into problem.q, which is workspace. No pages without RoPE.
  Rotary rotary;
  harken_dtype dtype = HARKEN_ABSENT;  // Of k and v. If it is not the caches', those are FP8, and it is wider.

  bool empty() const { return k.empty() && q.empty(); }
};

inline constexpr int32_t kNoPosition = -1;

// The position of a sequence's first new key, or kNoPosition for a padding request or one with a fault.
HARKEN_HOST_DEVICE int32_t first_new_position(const Problem& problem, const Sequence& sequence) {
  const Cache& cache = problem.cache;
  const int64_t length = cache.lengths.given ? cache.lengths.at(sequence.index) : cache.length;
  return length < 0 || sequence.fault != Fault::kNone ? kNoPosition : static_cast<int32_t>(length);
}

// A row of a cache. Its page may be kBadPage.
struct Slot {
  int32_t page;
  int32_t row;
};

// Where `pool`, which is the problem's k or v, holds a position of a sequence that has no fault.
HARKEN_HOST_DEVICE Slot slot_at(const Rows& pool, const Indices& table, const Sequence& sequence, int32_t position) {
  if (!table.given) return {sequence.k_page, position};
  return {resolve_page(table, pool, sequence.index, position / pool.rows), position % pool.rows};
}

// Rows of keys and values that go to numbered slots of a cache, with no attention.
struct Scatter {
  Device device;
  harken_dtype dtype = HARKEN_ABSENT;  // Of k and v, as in Append.
  Rows k, v;                           // One page, cut to a row for each entry of `slots`.
  Rows k_cache, v_cache;               // v and v_cache are all zeros if only keys are stored.
  Indices slots;
  harken_dtype cache_dtype = HARKEN_ABSENT;
  Descale k_descale = {}, v_descale = {};  // Of one sequence.

  // kBadPage for a negative slot, and for one past the pool.
  HARKEN_HOST_DEVICE Slot slot_of(int32_t row) const {
    const int64_t slot = slots.at(row);
    if (slot < 0 || slot >= int64_t{k_cache.pages} * k_cache.rows) return {kBadPage, 0};
    return {static_cast<int32_t>(slot / k_cache.rows), static_cast<int32_t>(slot % k_cache.rows)};
  }
};

}  // namespace harken
