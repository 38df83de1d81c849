// The one reader of lengths and page tables, which every provider uses, on the host or on a device.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace harken {

// The argument whose values put a sequence outside its tensors.
enum class Fault : int32_t {
  kNone,
  kCuSeqlensQ,
  kCuSeqlensK,
  kSequsedK,
  kCacheSeqlens,
  kCacheBatchIdx,
  kCacheLeftpad,
  kSequsedQ
};

struct Sequence {
  int32_t index = 0;
  int32_t q_page = 0;  // Its queries are rows q_begin to q_begin + q_len of this page of q, out and lse.
  int32_t q_begin = 0;
  int32_t q_len = 0;
  int32_t k_page = 0;  // Likewise for keys that are not paged.
  int32_t k_begin = 0;
  int32_t k_len = 0;
  Fault fault = Fault::kNone;  // With a fault it has no keys, and its queries are cut to those inside q.

  HARKEN_HOST_DEVICE int32_t position(int32_t query) const { return query + (k_len - q_len); }

  // The keys that some query sees. No other key, and no table entry of another key, may reach the result.
  HARKEN_HOST_DEVICE Range keys_in_use(const Window& window) const {
    return q_len == 0 ? Range{} : Range{window.visible(position(0), k_len).begin, k_len};
  }
};

// Anything that is not a length, a row or a page becomes this, which is larger than all of them.
inline constexpr uint32_t kNoCount = UINT32_MAX;

HARKEN_HOST_DEVICE uint32_t as_count(Indices::Entry entry) {
  return entry.high == 0 && entry.low <= INT32_MAX ? entry.low : kNoCount;
}

// A whole page of q and k, which is the sequence itself unless the problem is ragged.
HARKEN_HOST_DEVICE Sequence dense_sequence(const Problem& problem, int32_t index) {
  return {index, index, 0, problem.q.rows, index, 0, problem.k.rows};
}

// A dense sequence, cut to its seqused_k.
HARKEN_HOST_DEVICE Sequence padded_sequence(const Problem& problem, int32_t index) {
  Sequence sequence = dense_sequence(problem, index);
  const uint32_t k_len = problem.seqused_k.given ? as_count(problem.seqused_k.read(index)) : problem.k.rows;
  if (k_len > static_cast<uint32_t>(problem.k.rows)) sequence.fault = Fault::kSequsedK;
  sequence.k_len = sequence.fault == Fault::kNone ? static_cast<int32_t>(k_len) : 0;
  return sequence;
}

HARKEN_HOST_DEVICE Sequence packed_sequence(const Problem& problem, int32_t index) {
  const auto next = static_cast<uint32_t>(index) + 1;
  const Indices::Entry entries[] = {problem.cu_seqlens_q.read(index), problem.cu_seqlens_q.read(next),
                                    problem.cu_seqlens_k.read(index), problem.cu_seqlens_k.read(next),
                                    problem.seqused_k.read(index)};
  Sequence sequence{index};
  const int64_t q_begin = problem.cu_seqlens_q.value(entries[0]);
  const int64_t q_end = problem.cu_seqlens_q.value(entries[1]);
  sequence.q_begin = static_cast<int32_t>(clamped<int64_t>(q_begin, 0, problem.q.rows));
  sequence.q_len = static_cast<int32_t>(clamped<int64_t>(q_end, sequence.q_begin, problem.q.rows)) - sequence.q_begin;

  // The starts of paged keys address nothing, so they may pass 2^31.
  const int64_t k_begin = problem.cu_seqlens_k.value(entries[2]);
  const int64_t k_end = problem.cu_seqlens_k.value(entries[3]);
  const bool has_starts = !problem.paged() || !problem.seqused_k.given;
  const bool ordered = 0 <= k_begin && k_begin <= k_end;
  const auto room = has_starts ? static_cast<uint32_t>(k_end) - static_cast<uint32_t>(k_begin) : problem.capacity();
  const uint32_t k_len = problem.seqused_k.given ? as_count(entries[4]) : room;

  if (k_len > room) sequence.fault = Fault::kSequsedK;
  if (has_starts && !(ordered && k_end - (problem.paged() ? k_begin : 0) <= problem.capacity())) {
    sequence.fault = Fault::kCuSeqlensK;
  }
  if (q_begin < 0 || q_end < q_begin || q_end > problem.q.rows) sequence.fault = Fault::kCuSeqlensQ;
  if (sequence.fault == Fault::kNone) {
    sequence.k_begin = problem.paged() ? 0 : static_cast<int32_t>(k_begin);
    sequence.k_len = static_cast<int32_t>(k_len);
  }
  return sequence;
}

// Its keys include those that the call appends, which are its last. A padding request has none.
HARKEN_HOST_DEVICE Sequence cached_sequence(const Problem& problem, int32_t index) {
  const Cache& cache = problem.cache;
  const Indices::Entry entries[] = {cache.lengths.read(index), cache.rows.read(index), cache.left_pads.read(index)};
  const int64_t length = cache.lengths.given ? cache.lengths.value(entries[0]) : cache.length;
  const uint32_t row = cache.rows.given ? as_count(entries[1]) : index;
  const uint32_t left_pad = as_count(entries[2]);

  Sequence sequence{index, index, 0, problem.q.rows};
  if (length < 0) return sequence;
  if (left_pad > length) sequence.fault = Fault::kCacheLeftpad;
  if (!problem.paged() && row >= static_cast<uint32_t>(problem.k.pages)) sequence.fault = Fault::kCacheBatchIdx;
  if (length > cache.most_cached) sequence.fault = Fault::kCacheSeqlens;
  if (sequence.fault == Fault::kNone) {
    sequence.k_page = problem.paged() ? 0 : static_cast<int32_t>(row);
    sequence.k_begin = static_cast<int32_t>(left_pad);
    sequence.k_len = static_cast<int32_t>(length - left_pad) + cache.appended;
  }
  return sequence;
}

// Leaves a sequence only its real queries. With a bad count it keeps them all, so that they all come back NaN.
HARKEN_HOST_DEVICE void cut_queries(const Problem& problem, Sequence& sequence) {
  const uint32_t used = as_count(problem.seqused_q.read(sequence.index));
  if (used <= static_cast<uint32_t>(sequence.q_len)) {
    sequence.q_len = static_cast<int32_t>(used);
  } else {
    sequence.fault = Fault::kSequsedQ;
    sequence.k_begin = sequence.k_len = 0;
  }
}

// A kernel may have to `wait` for another that writes seqused_q.
template <typename... Wait>
HARKEN_HOST_DEVICE Sequence resolve_sequence(const Problem& problem, int32_t index, Wait... wait) {
  Sequence sequence = problem.packed()      ? packed_sequence(problem, index)
                      : problem.cache.given ? cached_sequence(problem, index)
                                            : padded_sequence(problem, index);
  // Read after the other lengths, as hopper's scheduler warp has no registers for one more at a time.
  if (!problem.seqused_q.given) return sequence;
  (wait(), ...);
  if (sequence.fault != Fault::kCuSeqlensQ) cut_queries(problem, sequence);
  return sequence;
}

// The rows of a packed q that lie between the first sequence's start and the last one's end. The others are padding.
HARKEN_HOST_DEVICE Range rows_in_sequences(const Problem& problem) {
  const auto begin = clamped<int64_t>(problem.cu_seqlens_q.at(0), 0, problem.q.rows);
  const auto end = clamped<int64_t>(problem.cu_seqlens_q.at(problem.sequences), begin, problem.q.rows);
  return {static_cast<int32_t>(begin), static_cast<int32_t>(end)};
}

// The rows of a sequence's page of q that follow its real queries and precede the next sequence. They are padding too.
HARKEN_HOST_DEVICE Range padding_rows(const Problem& problem, const Sequence& sequence) {
  const int32_t begin = sequence.q_begin + sequence.q_len;
  if (!problem.seqused_q.given) return {begin, begin};
  const int64_t end = problem.packed() ? problem.cu_seqlens_q.at(sequence.index + 1U) : problem.q.rows;
  return {begin, static_cast<int32_t>(clamped<int64_t>(end, begin, problem.q.rows))};
}

// The last of some sequences that starts at or before a row, or else the first.
HARKEN_HOST_DEVICE int32_t sequence_at(const Indices& starts, int32_t sequences, int32_t row) {
  int32_t first = 0;
  for (int32_t count = sequences; count > 1; count -= count / 2) {
    if (starts.at(first + count / 2) <= row) first += count / 2;
  }
  return first;
}

// Whether a row of q is among the padding_rows of its sequence.
HARKEN_HOST_DEVICE bool is_unused_query(const Problem& problem, int32_t page, int32_t row) {
  if (!problem.seqused_q.given || problem.sequences == 0) return false;
  const int32_t index = problem.packed() ? sequence_at(problem.cu_seqlens_q, problem.sequences, row) : page;
  return padding_rows(problem, resolve_sequence(problem, index)).contains(row);
}

// The rows that come back NaN from a GPU if the sequence is bad. Those that a decreasing cu_seqlens_q steps back over
// are among them, being also a later sequence's, or padding.
HARKEN_HOST_DEVICE Range rows_to_poison(const Problem& problem, const Sequence& sequence) {
  Range rows = {sequence.q_begin, sequence.q_begin + sequence.q_len};
  if (sequence.fault == Fault::kCuSeqlensQ) {
    rows.begin = static_cast<int32_t>(clamped<int64_t>(problem.cu_seqlens_q.at(sequence.index + 1U), 0, rows.begin));
  }
  return rows;
}

inline constexpr int32_t kBadPage = -1;

// The page of `pool` that a table entry names, or kBadPage.
HARKEN_HOST_DEVICE int32_t page_of(Indices::Entry entry, const Rows& pool) {
  return entry.high == 0 && entry.low < static_cast<uint32_t>(pool.pages) ? static_cast<int32_t>(entry.low) : kBadPage;
}

HARKEN_HOST_DEVICE int32_t resolve_page(const Indices& table, const Rows& pool, int32_t sequence, int32_t column) {
  return page_of(table.read(sequence, column), pool);
}

// Of a page table.
HARKEN_HOST_DEVICE Range columns_holding(const Problem& problem, Range keys) {
  return keys.empty() ? Range{} : Range{keys.begin / problem.k.rows, divide_up(keys.end, problem.k.rows)};
}

HARKEN_HOST_DEVICE Range columns_in_use(const Problem& problem, const Sequence& sequence) {
  return columns_holding(problem, sequence.keys_in_use(problem.window));
}

}  // namespace harken
